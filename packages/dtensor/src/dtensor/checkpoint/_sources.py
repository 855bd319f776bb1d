"""Finding a model's safetensors files: one file or an indexed set, in a folder or on the hub."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dtensor._errors import CheckpointError
from dtensor.checkpoint._errors import MissingFileError, listed
from dtensor.checkpoint._folder import as_path, inside
from dtensor.checkpoint._quantized import scale_names
from dtensor.checkpoint._safetensors import Header, Stored, read_header

SINGLE, INDEX, CONFIG = "model.safetensors", "model.safetensors.index.json", "config.json"
_LONGEST_JSON = 32 << 20  # Enough for an index of 300,000 tensors.
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.safetensors)(?<!\.json)(?<!\.bin)")


class Source(NamedTuple):
    listing: Path
    """The index, or the one file."""
    tensors: dict[str, Stored]
    headers: list[Header]
    fetch: Callable[[str], Any]
    """Puts the file of a name beside the listing, if the hub has it."""

    def config(self) -> Any:
        self.fetch(CONFIG)
        path = self.listing.with_name(CONFIG)
        return _read_json(path) if path.is_file() else {}

    def require_one_save(self) -> None:
        """Only numbered files count. An index may list others, such as a head added later."""
        shards = [h for h in self.headers if re.search(r"-\d+-of-\d+\.", h.file.path.name)]
        for other in shards:
            if other.save != shards[0].save:
                raise CheckpointError(
                    f"{shards[0].file} and {other.file} are not from the same save, or "
                    "another tool has rewritten only one of them. Restore the set from one copy, "
                    "or pass verify=False if the mix is meant."
                )


def find(source: Any, revision: str | None) -> Source:
    path = as_path(source, "source")
    if path.is_dir():
        path = _listing_in(path)
    elif not path.exists():
        if not isinstance(source, str) or not _HUB_NAME.fullmatch(source):
            raise MissingFileError(f"There is no file or folder {path}.")
        return _from_hub(source, revision)
    return opened(path)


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


def opened(listing: Path, fetch: Callable[[str], Any] = lambda name: None) -> Source:
    if listing.suffix != ".json":
        header = read_header(listing)
        return Source(listing, header.tensors, [header], fetch)
    index = _read_json(listing)
    places = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(places, dict):
        raise CheckpointError(f"{listing} is not an index: it has no weight_map.")
    headers: dict[str, Header] = {}
    tensors = {}
    for name, place in places.items():
        if not isinstance(place, str) or place not in headers:
            file = inside(listing.parent, place, listing, name)
            fetch(place)
            if not file.is_file():
                held = listed([other for other in places if places[other] == place])
                raise MissingFileError(f"{file} is missing, and {listing.name} puts {held} in it.")
            # An index may spell one file in many ways.
            same = (header for header in headers.values() if header.file.path == file)
            headers[place] = next(same, None) or read_header(file)
        if name not in headers[place].tensors:
            raise CheckpointError(
                f"{headers[place].file} has no {name!r}, although {listing.name} puts it "
                "there. Restore both from one save."
            )
        tensors[name] = headers[place].tensors[name]
    # Transformers reads a file's scales even if the index leaves them out.
    distinct = list(dict.fromkeys(headers.values()))
    unlisted = {n: t for h in distinct for n, t in h.tensors.items() if n not in places}
    scales = {s: unlisted[s] for name in tensors for s in scale_names(name) if s in unlisted}
    return Source(listing, tensors | scales, distinct, fetch)


def _read_json(path: Path) -> Any:
    with path.open("rb") as stream:
        text = stream.read(_LONGEST_JSON + 1)
    if len(text) > _LONGEST_JSON:
        raise CheckpointError(
            f"{path} is larger than the limit of {_LONGEST_JSON >> 20} MiB. Fetch it again."
        )
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is truncated, or is not JSON: {error}.") from error


def _from_hub(repository: str, revision: str | None) -> Source:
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
    revision = listing.parent.name  # The commit, so that all files are of one version.

    def fetch(name: str) -> None:
        with suppress(EntryNotFoundError):
            download(name)

    return opened(listing, fetch)
