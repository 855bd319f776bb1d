"""What `torch.distributed.checkpoint` asks of a tensor. That package is slow to import."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from dtensor._conversion import boundary
from dtensor._conversion.boxes import boxes, cut, is_held_packed, local_part
from dtensor._errors import CheckpointError
from dtensor._layout.placement import Partial
from dtensor._moves.pieces import fill_with_identity
from dtensor._runtime.claims import confirm_read
from dtensor._runtime.labels import born
from dtensor._runtime.sharded import Sharded
from dtensor._torch.frames import STAGING, stager_has_own_thread
from subclass_core import Transient


class CheckpointHooks(Sharded):
    """A base of `DTensor`."""

    _reduced: Transient[tuple[int, Tensor | None] | None] = None
    """For saving: the `id` of the tensor that was settled, and a `Partial` one's local value."""

    def data_ptr(self) -> int:
        """Always 0. The memory is that of the local tensor: see `to_local`."""
        if not is_dynamo_compiling() and STAGING.find(1):
            self._settle()
        return 0

    def _settle(self) -> None:
        """Do all the communication that saving takes. Later only a chunk's writer asks for it."""
        is_stale = self._mirror is not None and self._mirror.is_stale
        if (is_partial(self) or is_stale) and stager_has_own_thread():
            raise CheckpointError(
                "A stager with use_async_staging=True would have to communicate in its own thread, "
                "to save a Partial tensor or a view that took communication. Pass "
                "use_async_staging=False, or save its redistribute() or clone()."
            )
        values = settled(self)
        if not stager_has_own_thread():
            confirm_read(self)
        self._reduced = id(self), None if values is self else local_part(values)

    def __create_write_items__(self, fqn: str, tensor: Any) -> list[Any]:
        if self._layout.mesh.size() > 1 and not dist.is_initialized():
            raise CheckpointError(
                "torch.distributed.checkpoint.save sees no process group, and would take this "
                "rank's part for the whole. Under funcol.simulate, use dtensor.checkpoint.save."
            )
        require_values(fqn, self)
        # A copy that `async_save` staged is in another thread, and its original was settled.
        if self._reduced is None or self._reduced[0] == id(self):
            self._settle()
        return write_items(fqn, self)

    def __create_chunk_list__(self) -> list[Any]:
        """There is no hook after the reads, so the write is recorded before them."""
        if self.is_meta:
            raise CheckpointError(
                "torch.distributed.checkpoint.load cannot fill a DTensor on the meta device. Use "
                "dtensor.checkpoint.load, or call to_empty() first."
            )
        if self._mirror is not None:
            raise CheckpointError(
                "torch.distributed.checkpoint.load cannot write through a view that took "
                "communication. Use dtensor.checkpoint.load, or load into a clone() and copy_() it."
            )
        if is_held_packed(self):
            raise CheckpointError(
                "torch.distributed.checkpoint.load cannot write to a quantized part. Use "
                "dtensor.checkpoint.load."
            )
        self._reduced = None
        born(self)._note_write()
        torch.autograd.graph.increment_version(self)
        coordinate = self._layout.mesh.get_coordinate()
        # One term holds the value and the others leave it as it is. An average takes copies.
        for index, placement in zip(coordinate or (), self._layout.placements, strict=False):
            if index and isinstance(placement, Partial) and placement.reduce_op != "avg":
                fill_with_identity(local_part(self), placement.reduce_op)
                return []
        return chunks(self)

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        """The memory of the chunk at the `MetadataIndex`, to be read or written."""
        _, reduced = self._reduced or (0, None)
        local = local_part(self) if reduced is None else reduced
        region = boxes(self)[tuple(index.offset or ())].local
        return cut(local, region) if all(region) else local.new_empty(list(map(len, region)))


def require_values(name: str, value: Any) -> None:
    if isinstance(value, Tensor) and value.is_meta:
        raise CheckpointError(f"{name!r} is on the meta device, and has no values to save.")


def is_partial(tensor: Sharded) -> bool:
    return any(placement.is_partial() for placement in tensor._layout.placements)


def settled(tensor: Tensor) -> Tensor:
    """`tensor`, up to date; or its value, if a reduction is pending. All ranks must call."""
    if not isinstance(tensor, Sharded):
        return tensor
    tensor._current()
    if not is_partial(tensor):
        return tensor
    with torch.no_grad():
        return boundary.redistribute(tensor, tensor._layout.reduced())  # type: ignore[no-any-return]


def chunks(tensor: Tensor) -> list[Any]:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    return [
        ChunkStorageMetadata(torch.Size(offsets), torch.Size(map(len, box.region)))
        for offsets, box in boxes(tensor).items()
    ]


def write_items(name: str, tensor: Sharded) -> list[Any]:
    from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    # On torch 2.11 a staged copy has the right fields, but itself no dimensions.
    shape = torch.Size(tensor._layout.shape)
    properties = TensorProperties(dtype=tensor.dtype, requires_grad=tensor.requires_grad)
    return [
        WriteItem(
            index=MetadataIndex(name, chunk.offsets),
            type=WriteItemType.SHARD,
            tensor_data=TensorWriteData(chunk, properties, shape),
        )
        for chunk in chunks(tensor)
    ]
