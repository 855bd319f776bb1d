"""What `torch.distributed.checkpoint` asks of a tensor."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from dtensor._layout.placement import Partial
from dtensor._moves.pieces import fill_with_identity
from dtensor._tensor import DTensor
from dtensor._torch.frames import stager_has_own_thread
from dtensor.checkpoint._boxes import boxes, cut, local_part
from dtensor.checkpoint._errors import CheckpointError
from dtensor.checkpoint._tensors import communicates_to_settle, settled


def chunks(tensor: Tensor) -> list[ChunkStorageMetadata]:
    return [
        ChunkStorageMetadata(torch.Size(offsets), torch.Size(box.sizes))
        for offsets, box in boxes(tensor).items()
    ]


def is_whole(entry: object) -> bool:
    """Whether the chunks of a checkpoint's entry, which never overlap, leave no element out."""
    if not isinstance(entry, TensorStorageMetadata):
        return True
    return sum(chunk.sizes.numel() for chunk in entry.chunks) >= entry.size.numel()


def write_items(name: str, tensor: DTensor) -> list[WriteItem]:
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


def shard(tensor: Tensor, index: MetadataIndex) -> Tensor:
    """The memory of the chunk at `index`, to be read or written."""
    reduced = tensor._reduced if isinstance(tensor, DTensor) else None
    local = local_part(tensor) if reduced is None else reduced[1]
    box = boxes(tensor)[tuple(index.offset or ())]
    return (
        local.new_empty(box.sizes) if 0 in box.sizes else cut(local, box.local_offsets, box.sizes)
    )


def settle(tensor: DTensor) -> None:
    """Do all the communication that saving takes. Later only a chunk's writer asks for it."""
    if communicates_to_settle(tensor) and stager_has_own_thread():
        raise CheckpointError(
            "A stager with use_async_staging=True would have to communicate in its own thread, to "
            "save a Partial tensor or a view that took communication. Pass use_async_staging=False"
            ", or save its redistribute() or clone()."
        )
    values = settled(tensor)
    tensor._reduced = None if values is tensor else (id(tensor), local_part(values))


def begin_saving(tensor: DTensor, name: str) -> list[WriteItem]:
    _require_process_group(tensor, "save")
    if tensor.is_meta:
        raise CheckpointError(f"{name!r} is on the meta device, and has no values to save.")
    # A copy that `async_save` staged is in another thread, and has the original's reduced part.
    if tensor._reduced is None or tensor._reduced[0] == id(tensor):
        settle(tensor)
    return write_items(name, tensor)


def begin_loading(tensor: DTensor) -> list[ChunkStorageMetadata]:
    """There is no hook after the reads, so the write is recorded before them."""
    if tensor.is_meta:
        raise CheckpointError(
            "torch.distributed.checkpoint.load cannot fill a DTensor on the meta device. Use "
            "dtensor.checkpoint.load, or call to_empty() first."
        )
    if tensor._mirror is not None:
        raise CheckpointError(
            "torch.distributed.checkpoint.load cannot write through a view that took "
            "communication. Use dtensor.checkpoint.load, or load into a clone() and copy_() it."
        )
    tensor._reduced = None
    tensor._note_write()
    torch.autograd.graph.increment_version(tensor)
    coordinate = tensor.device_mesh.get_coordinate()
    # One term holds the value and the others leave it as it is. An average takes copies.
    for index, placement in zip(coordinate or (), tensor.placements, strict=False):
        if index and isinstance(placement, Partial) and placement.reduce_op != "avg":
            fill_with_identity(local_part(tensor), placement.reduce_op)
            return []
    return chunks(tensor)


def _require_process_group(tensor: DTensor, call: str) -> None:
    if tensor.device_mesh.size() > 1 and not dist.is_initialized():
        raise CheckpointError(
            f"torch.distributed.checkpoint.{call} sees no process group, and would take this "
            f"rank's part for the whole. Under funcol.simulate, use dtensor.checkpoint.{call}."
        )
