"""Reading PyTorch's checkpoint format, one entry at a time so that an error can name it."""

import io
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
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from dtensor._tensor import DTensor
from dtensor.checkpoint import _hooks
from dtensor.checkpoint._errors import CheckpointError, MissingFileError
from dtensor.checkpoint._folder import inside


@final
class _Planner(DefaultLoadPlanner):
    def lookup_tensor(self, index: Any) -> Tensor:
        tensor = self.state_dict[index.fqn]
        return super().lookup_tensor(index) if _is_foreign(tensor) else _hooks.shard(tensor, index)

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        # PyTorch's own planner unpickles such values in the same way.
        place = None if torch.cuda.is_available() else "cpu"
        self.state_dict[read_item.dest_index.fqn] = torch.load(value, place, weights_only=False)


@final
class Checkpoint:
    """A folder in the format of `torch.distributed.checkpoint`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.listing = folder, folder / ".metadata"
        if not self.listing.is_file():
            raise MissingFileError(
                f"There is no checkpoint in {folder}: {self.listing} is missing. Name a folder "
                "that save wrote; safetensors files are for load_safetensors."
            )
        self._reader = FileSystemReader(folder)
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
        self.children: dict[str, dict[str | int, None]] = defaultdict(dict)
        for name, path in (self._metadata.planner_data or {}).items():
            for depth in range(1, len(path) if name in self.entries else 0):
                self.children[".".join(map(str, path[:depth]))][path[depth]] = None
        self.children = dict(self.children)

    def tensor(self, name: str) -> Tensor | None:
        """A meta tensor with the shape and dtype of the entry, if that is a tensor."""
        entry = self.entries.get(name)
        if not isinstance(entry, TensorStorageMetadata):
            return None
        return torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")

    def check(self, name: str) -> None:
        """Raise unless all the bytes of the entry are there."""
        if not _hooks.is_whole(self.entries[name]):
            raise CheckpointError(
                f"{self.listing} lists only a part of {name!r}: not all ranks took part in saving."
            )
        for place in self._places[name]:
            file = inside(self.folder, place.relative_path, self.listing, name)
            if not file.is_file():
                raise MissingFileError(
                    f"{file} is missing, and it holds a part of {name!r}. Every rank must see "
                    "all files of the checkpoint."
                )
            size, end = file.stat().st_size, place.offset + place.length
            if size < end:
                raise CheckpointError(
                    f"{file} is truncated: it has {size} bytes, but {name!r} ends at byte {end}. "
                    "Restore it from a copy."
                )

    def value(self, name: str) -> Any:
        """An entry that is not a tensor."""
        self.check(name)
        items = create_default_local_load_plan({name: None}, self._metadata).items
        return self._read(name, None, items)

    def fill(self, name: str, tensor: Tensor) -> None:
        """Read this rank's part of `tensor`."""
        entry = self.entries[name]
        assert isinstance(entry, TensorStorageMetadata), "the caller has compared the shapes"
        if _is_foreign(tensor):
            plan = create_default_local_load_plan({name: tensor}, self._metadata)
            self._read(name, tensor, plan.items)
        elif tensor.numel():
            items = create_read_items_for_chunk_list(name, entry, _hooks.chunks(tensor))
            self._read(name, tensor, items)

    def _read(self, name: str, target: Any, items: list[ReadItem]) -> Any:
        planner = _Planner()
        planner.state_dict = {name: target}
        for item in items:
            try:
                self._reader.read_data(LoadPlan([item]), planner).wait()
            except Exception as error:
                file = self.folder / self._metadata.storage_data[item.storage_index].relative_path
                raise CheckpointError(f"Cannot read {name!r} from {file}: {error}") from error
        return planner.state_dict[name]


def _is_foreign(tensor: Tensor) -> bool:
    """Whether this is another library's sharded tensor, which describes its own chunks."""
    return hasattr(tensor, "__create_chunk_list__") and not isinstance(tensor, DTensor)
