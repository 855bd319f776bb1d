"""Replacing a checkpoint, so that a kill at any moment leaves the old one or the new one.

Everything is first written to a staging folder. Where there is no checkpoint folder yet, that is
renamed. Otherwise the data files move in beside the old ones, under names that those do not have,
and one rename replaces the file that lists them. Two folders cannot be exchanged in one step on
most network file systems, and this way leaves the user's other files alone.
"""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from dtensor._errors import CheckpointError
from dtensor.checkpoint._team import Team

_STAGING = ".dtensor-partial"


def as_path(path: Any, argument: str) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "://" in str(path):
        raise CheckpointError(f"{argument} must be a path on a file system, not {path!r}.")
    return Path(path).expanduser()


def inside(folder: Path, name: Any, listing: Path, tensor: str) -> Path:
    """The file that `listing` names for `tensor`. It may be a link, as in the hub's cache."""
    forms = (PurePosixPath(name), PureWindowsPath(name)) if isinstance(name, str) else ()
    if not forms or any(form.anchor or ".." in form.parts for form in forms):
        raise CheckpointError(
            f"{listing} puts {tensor!r} in {name!r}, which is not a file inside its folder. "
            "Such a checkpoint is not read."
        )
    return folder / str(name)


@contextmanager
def staging(
    folder: Path, team: Team, names: Callable[[str], Iterable[str]]
) -> Iterator[tuple[Path, str]]:
    """An empty staging folder, and a tag with which none of the files `names(tag)` is in `folder`.

    The first rank makes the staging folder, and removes it if the block fails.
    """
    paths, tags = team.gather(str(folder)), (f"v{n}" if n > 1 else "" for n in count(1))
    unused = (tag for tag in tags if not any((folder / name).exists() for name in names(tag)))
    made, tag = team.first(
        f"save to {folder}", lambda: (_make_staging(folder.resolve(), paths), next(unused))
    )
    try:
        yield made, tag
    except CheckpointError:
        if team.rank == 0:
            shutil.rmtree(made, ignore_errors=True)
        raise


def publish(
    staging: Path, folder: Path, listing: str, replaced: str, settings: Sequence[str] = ()
) -> None:
    """Move the files in, `listing` last. Then delete the older files that match `replaced`.

    `settings` are files that belong with the data, and without the first of which no reader opens
    the folder. No rename replaces them together with the listing. So if they change, that first
    one is set aside meanwhile, and new settings never meet old data.
    """
    folder = folder.resolve()
    names = sorted(os.listdir(staging), key=lambda name: name == listing)
    for name in (*names, "."):
        _sync(staging / name)
    if not folder.exists():
        staging.rename(folder)
        _sync(folder.parent)
        return
    aside = folder / f"{settings[0]}.replaced" if settings else None
    if aside and any(_differs(staging / name, folder / name) for name in settings):
        with suppress(FileNotFoundError):
            os.replace(folder / settings[0], aside)
    for name in names:
        if name == listing:
            _sync(folder)
        if name not in settings:
            os.replace(staging / name, folder / name)
    _sync(folder)
    # Shortest first: readers prefer an old model.safetensors to a new index.
    for name in sorted(os.listdir(folder), key=len):
        if name not in names and re.fullmatch(replaced, name):
            (folder / name).unlink()
    for name in reversed(settings):
        _sync(folder)
        os.replace(staging / name, folder / name)
    if aside:
        _sync(folder)
        aside.unlink(missing_ok=True)
    staging.rmdir()


def _differs(new: Path, old: Path) -> bool:
    return not old.is_file() or old.read_bytes() != new.read_bytes()


def _make_staging(folder: Path, paths: list[str]) -> Path:
    if len(set(paths)) > 1:
        raise CheckpointError(
            f"The ranks save to different folders: {', '.join(dict.fromkeys(paths))}. Give all "
            "the same path."
        )
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"{folder} is a file, but a checkpoint is a folder. Name another.")
    beside, within = folder.parent / f".{folder.name}{_STAGING}", folder / _STAGING
    for leftover in (beside, within):
        shutil.rmtree(leftover, ignore_errors=True)
    made = within if folder.exists() else beside
    made.mkdir(parents=True)
    return made


def _sync(path: Path) -> None:
    """Make a file, or a folder's entries, survive a power cut, where the file system can."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():
            raise
    finally:
        os.close(descriptor)
