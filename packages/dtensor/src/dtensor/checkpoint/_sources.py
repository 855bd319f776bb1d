"""Finding a model's safetensors files: one file or an indexed set, in a folder or on the hub."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dtensor.checkpoint._errors import CheckpointError, MissingFileError, listed
from dtensor.checkpoint._folder import as_path, inside
from dtensor.checkpoint._safetensors import Stored, read_header

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.safetensors)(?<!\.json)(?<!\.bin)")


def find(source: Any, revision: str | None) -> tuple[Path, dict[str, Stored]]:
    """The file that lists the tensors of `source`, and those tensors."""
    path = as_path(source, "source")
    if path.is_dir():
        path = _listing_in(path)
    elif not path.exists():
        if not isinstance(source, str) or not _HUB_NAME.fullmatch(source):
            raise MissingFileError(f"There is no file or folder {path}.")
        return _from_hub(source, revision)
    return path, _indexed(path, lambda name: None) if path.suffix == ".json" else read_header(path)


def _listing_in(folder: Path) -> Path:
    for pattern in (SINGLE, INDEX, "*.safetensors.index.json", "*.safetensors"):
        found = sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
        if len(found) == 1:
            return found[0]
        if found:
            raise MissingFileError(
                f"{folder / INDEX} is missing, and there are {listed([f.name for f in found])}. "
                "Restore the index, or name the one file to load."
            )
    hint = " It holds a checkpoint, which is for load." if (folder / ".metadata").exists() else ""
    raise MissingFileError(f"{folder} has neither {SINGLE} nor {INDEX}.{hint}")


def _indexed(index: Path, fetch: Callable[[str], Any]) -> dict[str, Stored]:
    try:
        places = dict(json.loads(index.read_bytes())["weight_map"])
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(
            f"{index} is truncated, or is not an index with a weight_map: {error!r}"
        ) from error
    files = {name: inside(index.parent, place, index, name) for name, place in places.items()}
    headers: dict[Path, dict[str, Stored]] = {}
    for name, file in files.items():
        if file not in headers:
            fetch(places[name])
            if not file.is_file():
                held = listed([other for other in files if files[other] == file])
                raise MissingFileError(f"{file} is missing, and {index.name} puts {held} in it.")
            headers[file] = read_header(file)
        if name not in headers[file]:
            raise CheckpointError(f"{file} has no {name!r}, although {index.name} puts it there.")
    return {name: headers[file][name] for name, file in files.items()}


def _from_hub(repository: str, revision: str | None) -> tuple[Path, dict[str, Stored]]:
    absent = f"There is no file or folder {repository}"
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError as error:
        raise MissingFileError(
            f"{absent}. To load from the hub, install 'shardwise-dtensor[hub]'."
        ) from error

    def download(name: str) -> Path:
        return Path(hf_hub_download(repository, name, revision=revision))

    try:
        try:
            listing = download(SINGLE)
        except EntryNotFoundError:
            listing = download(INDEX)
    except Exception as error:
        raise MissingFileError(
            f"{absent}, and the hub gave neither {SINGLE} nor {INDEX} for that name: {error}"
        ) from error
    if listing.name == SINGLE:
        return listing, read_header(listing)
    revision = listing.parent.name  # The commit, so that all files are of one version.
    return listing, _indexed(listing, download)
