"""Reading PyTorch's checkpoint format, one entry at a time so that an error can name it."""

import io
import pickle
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any, final

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import (
    DefaultLoadPlanner,
    create_default_local_load_plan,
)
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from dtensor._conversion import checkpoint_hooks
from dtensor._errors import CheckpointError
from dtensor._tensor import DTensor
from dtensor.checkpoint._casts import may_lose, require_room
from dtensor.checkpoint._checksums import File, Span, read_at
from dtensor.checkpoint._errors import MissingFileError, require_few_dimensions
from dtensor.checkpoint._folder import inside
from dtensor.checkpoint._seal import KeyPath, Seal


@final
class _Planner(DefaultLoadPlanner):
    def __init__(self, state_dict: dict[str, Any]) -> None:
        super().__init__()
        self.state_dict = state_dict

    def lookup_tensor(self, index: Any) -> Tensor:
        tensor = self.state_dict[index.fqn]
        return (
            super().lookup_tensor(index)
            if _is_foreign(tensor)
            else checkpoint_hooks.shard(tensor, index)
        )

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        # PyTorch's own planner unpickles such values in the same way.
        place = None if torch.cuda.is_available() else "cpu"
        self.state_dict[read_item.dest_index.fqn] = torch.load(value, place, weights_only=False)


@final
class _Inspector(DefaultLoadPlanner):
    """Reads into scratch memory, to see whether `dtype` holds the values."""

    def __init__(self, saved: torch.dtype, dtype: torch.dtype, folder: Path) -> None:
        super().__init__()
        self._saved, self._dtype, self._folder = saved, dtype, folder

    def resolve_tensor(self, read_item: ReadItem) -> Tensor:
        return torch.empty(read_item.lengths, dtype=self._saved, device="cpu")

    def commit_tensor(self, read_item: ReadItem, tensor: Tensor) -> None:
        require_room(tensor, self._dtype, read_item.storage_index.fqn, self._folder)


@final
class Checkpoint:
    """A folder in the format of `torch.distributed.checkpoint`."""

    def __init__(self, folder: Path, verify: bool) -> None:
        self.folder, self.listing = folder, folder / ".metadata"
        if not self.listing.is_file():
            raise MissingFileError(
                f"There is no checkpoint in {folder}: {self.listing} is missing. Name a folder "
                "that save wrote; safetensors files are for load_safetensors."
            )
        self._verify, self._seal = verify, Seal.of(File.at(self.listing), verify)
        self._reader = FileSystemReader(folder)
        self._files: dict[str, File] = {}
        try:
            self._metadata = self._reader.read_metadata()
            self._reader.set_up_storage_reader(self._metadata, False)
            self.entries = self._metadata.state_dict_metadata
        except Exception as error:
            raise CheckpointError(
                f"{self.listing} is truncated or damaged ({error}). Restore it from a copy."
            ) from error
        self._places: dict[str, list[Any]] = defaultdict(list)
        for index, place in self._metadata.storage_data.items():
            self._places[index.fqn].append(place)
        # For each container, by its dotted name: the keys of a mapping, or the indices of a list.
        self.children: dict[str, dict[str | int, None]] = {}
        paths = [
            p for name, p in (self._metadata.planner_data or {}).items() if name in self.entries
        ]
        empty = self._seal.empty if self._seal else []
        for path in (*paths, *empty):
            for depth in range(1, len(path)):
                self.children.setdefault(_dotted(path[:depth]), {})[path[depth]] = None
        for path in empty:
            self.children.setdefault(_dotted(path), {})
        self._keys = {_dotted(p): key for p, key in self._seal.keys.items()} if self._seal else {}

    def key(self, name: str, text: str | int, may_be_number: bool = True) -> Any:
        """The key of the dict `name` that the format spells as `text`."""
        if self._seal is not None:
            pickled = self._keys.get(f"{name}.{text}")
            return text if pickled is None else pickle.loads(pickled)
        # With no record, digits are most often an index, as in a scheduler's milestones.
        is_number = may_be_number and str(text).isdecimal() and str(int(text)) == text
        return int(text) if is_number else text

    def tensor(self, name: str) -> Tensor | None:
        """A meta tensor with the shape and dtype of the entry, if that is a tensor."""
        entry = self.entries.get(name)
        if not isinstance(entry, TensorStorageMetadata):
            return None
        require_few_dimensions(len(entry.size), name, self.listing)
        return torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")

    def check(self, name: str) -> None:
        """Raise unless all the bytes of the entry are there."""
        if not is_whole(self.entries[name]):
            raise CheckpointError(
                f"{self.listing} lists only a part of {name!r}: not all ranks took part in saving."
            )
        for place in self._places[name]:
            if place.relative_path not in self._files:
                path = inside(self.folder, place.relative_path, self.listing, name)
                if not path.is_file():
                    raise MissingFileError(
                        f"{path} is missing, and it holds a part of {name!r}. Every rank must see "
                        "all files of the checkpoint."
                    )
                self._files[place.relative_path] = File.at(path)
            file, end = self._files[place.relative_path], place.offset + place.length
            if file.size < end:
                raise CheckpointError(
                    f"{file.path} is truncated, or from another save: it has {file.size} bytes, "
                    f"but {name!r} ends at byte {end}. Restore it from a copy."
                )

    def value(self, name: str) -> Any:
        """An entry that is not a tensor."""
        self.check(name)
        items = create_default_local_load_plan({name: None}, self._metadata).items
        for span, index in self._spans(items).items():
            self.verify(span, index)
        return self._read(items, _Planner({name: None})).state_dict[name]

    def spans(self, name: str, tensor: Tensor) -> dict[Span, MetadataIndex]:
        """The chunks to verify before `fill`."""
        return self._spans(self._items(name, tensor))

    def verify(self, span: Span, index: MetadataIndex) -> None:
        place = self._metadata.storage_data[index]
        if self._seal is not None:
            if span.checksum() == self._seal.checksums[place.relative_path, place.offset]:
                return
        elif getattr(place, "transform_descriptors", None) or _is_sound_archive(span):
            return
        cause = "is from another save" if _is_sound_archive(span) else "is damaged"
        raise CheckpointError(
            f"Cannot read {index.fqn!r} from {span.file.path}: it does not match its checksum, so "
            f"the file {cause}. Restore it from a copy, or pass verify=False to load it as it is."
        )

    def require_room(self, name: str, tensor: Tensor, dtype: torch.dtype) -> None:
        """Raise unless `dtype` holds the values of this rank's part of `tensor`."""
        saved = self._entry(name).properties.dtype
        if may_lose(saved, dtype):
            self._read(self._items(name, tensor), _Inspector(saved, dtype, self.folder))

    def fill(self, name: str, tensor: Tensor) -> None:
        """Read this rank's part of `tensor`."""
        self._read(self._items(name, tensor), _Planner({name: tensor}))

    def _entry(self, name: str) -> TensorStorageMetadata:
        entry = self.entries[name]
        assert isinstance(entry, TensorStorageMetadata), "the caller has compared the shapes"
        return entry

    def _items(self, name: str, tensor: Tensor) -> list[ReadItem]:
        if _is_foreign(tensor):
            return create_default_local_load_plan({name: tensor}, self._metadata).items
        chunks = checkpoint_hooks.chunks(tensor) if tensor.numel() else []
        return create_read_items_for_chunk_list(name, self._entry(name), chunks)

    def _spans(self, items: list[ReadItem]) -> dict[Span, MetadataIndex]:
        places = {i.storage_index: self._metadata.storage_data[i.storage_index] for i in items}
        return {
            Span(self._files[place.relative_path], place.offset, place.length): index
            for index, place in places.items()
            if self._verify
        }

    def _read(self, items: list[ReadItem], planner: DefaultLoadPlanner) -> DefaultLoadPlanner:
        for item in items:
            try:
                self._reader.read_data(LoadPlan([item]), planner).wait()
            except CheckpointError:
                raise
            except Exception as error:
                index = item.storage_index
                file = self.folder / self._metadata.storage_data[index].relative_path
                raise CheckpointError(f"Cannot read {index.fqn!r} from {file}: {error}") from error
        return planner


def _is_sound_archive(span: Span) -> bool:
    """Each chunk is a zip archive of `torch.save`, with checksums that `torch.load` skips."""
    data = io.BytesIO(bytes(span.length))
    with span.file.opened() as stream:
        read_at(stream, span.start, data.getbuffer())
    try:
        archive = zipfile.ZipFile(data)
        # They are all 0 after `torch.serialization.set_crc32_options(False)`.
        return not any(member.CRC for member in archive.infolist()) or archive.testzip() is None
    except Exception:
        return False


def _dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def _is_foreign(tensor: Tensor) -> bool:
    """Whether this is another library's sharded tensor, which describes its own chunks."""
    return hasattr(tensor, "__create_chunk_list__") and not isinstance(tensor, DTensor)


def is_whole(entry: object) -> bool:
    """Whether the chunks of a checkpoint's entry, which never overlap, leave no element out."""
    if not isinstance(entry, TensorStorageMetadata):
        return True
    return sum(chunk.sizes.numel() for chunk in entry.chunks) >= entry.size.numel()
