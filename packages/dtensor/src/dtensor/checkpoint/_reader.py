"""What a folder in PyTorch's checkpoint format holds, and in which chunks."""

import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, final

import torch
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from dtensor._conversion.boxes import cut, region_at
from dtensor._errors import CheckpointError
from dtensor.checkpoint._checksums import File, verify_all
from dtensor.checkpoint._chunks import Chunk
from dtensor.checkpoint._errors import MissingFileError, require_few_dimensions
from dtensor.checkpoint._filling import Read
from dtensor.checkpoint._folder import inside
from dtensor.checkpoint._seal import KeyPath, Seal
from dtensor.checkpoint._tensors import parts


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
        self._files: dict[str, File] = {}
        try:
            metadata = FileSystemReader(folder).read_metadata()
            self.entries, self._places = metadata.state_dict_metadata, metadata.storage_data
        except Exception as error:
            raise CheckpointError(
                f"{self.listing} is truncated or damaged ({error}). Restore it from a copy."
            ) from error
        # For each container, by its dotted name: the keys of a mapping, or the indices of a list.
        self.children: dict[str, dict[str | int, None]] = {}
        paths = [p for name, p in (metadata.planner_data or {}).items() if name in self.entries]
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

    def value(self, name: str) -> Any:
        """An entry that is not a tensor."""
        chunk = self._chunk(MetadataIndex(name))
        verify_all(dict.fromkeys(chunk.watch(()), chunk) if self._verify else {})
        # PyTorch's own planner unpickles such values in the same way.
        return chunk.load(None if torch.cuda.is_available() else "cpu", weights_only=False)

    def reads(self, name: str, tensor: Tensor) -> Iterator[Read]:
        """What fills this rank's part of `tensor`. All the bytes of the entry must be there."""
        entry, own = self.entries[name], parts(tensor)
        assert isinstance(entry, TensorStorageMetadata), "the caller has compared the shapes"
        if not is_whole(entry):
            raise CheckpointError(
                f"{self.listing} lists only a part of {name!r}: not all ranks took part in saving."
            )
        chunks = [
            self._chunk(MetadataIndex(name, chunk.offsets), chunk.sizes, entry.properties.dtype)
            for chunk in entry.chunks
        ]
        wanted = [ChunkStorageMetadata(torch.Size(s.start for s in r), m.shape) for r, m in own]
        for item in create_read_items_for_chunk_list(name, entry, wanted):
            _, memory = own[item.dest_index.index or 0]
            yield Read(
                cut(memory, region_at(item.dest_offsets, item.lengths)),
                chunks[item.storage_index.index or 0],
                region_at(item.storage_offsets, item.lengths),
            )

    def _chunk(
        self, index: MetadataIndex, shape: Sequence[int] = (), dtype: torch.dtype = torch.uint8
    ) -> Chunk:
        name, place = index.fqn, self._places[index]
        if place.relative_path not in self._files:
            path = inside(self.folder, place.relative_path, self.listing, name)
            if not path.is_file():
                raise MissingFileError(
                    f"{path} is missing, and it holds a part of {name!r}. Every rank must see all "
                    "files of the checkpoint."
                )
            self._files[place.relative_path] = File.at(path)
        file, end = self._files[place.relative_path], place.offset + place.length
        if file.size < end:
            raise CheckpointError(
                f"{file} is truncated, or from another save: it has {file.size} bytes, but "
                f"{name!r} ends at byte {end}. Restore it from a copy."
            )
        checksum = self._seal.checksums[place.relative_path, place.offset] if self._seal else None
        return Chunk(name, file, tuple(shape), dtype, place, checksum)


def _dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def is_whole(entry: object) -> bool:
    """Whether the chunks of a checkpoint's entry, which never overlap, leave no element out."""
    if not isinstance(entry, TensorStorageMetadata):
        return True
    return sum(chunk.sizes.numel() for chunk in entry.chunks) >= entry.size.numel()
