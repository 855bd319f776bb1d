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

from dtensor._errors import ShardingError
from dtensor._layout.placement import Partial
from dtensor._runtime.pieces import fill_with_identity
from dtensor._tensor import DTensor
from dtensor.checkpoint._boxes import boxes, cut, local_part
from dtensor.checkpoint._tensors import settled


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


def write_items(name: str, tensor: Tensor) -> list[WriteItem]:
    properties = TensorProperties(dtype=tensor.dtype, requires_grad=tensor.requires_grad)
    return [
        WriteItem(
            index=MetadataIndex(name, chunk.offsets),
            type=WriteItemType.SHARD,
            tensor_data=TensorWriteData(chunk, properties, tensor.shape),
        )
        for chunk in chunks(tensor)
    ]


def shard(tensor: Tensor, index: MetadataIndex) -> Tensor:
    """The memory of the chunk at `index`, to be read or written."""
    reduced = tensor._reduced if isinstance(tensor, DTensor) else None
    local = local_part(tensor) if reduced is None else reduced
    box = boxes(tensor)[tuple(index.offset or ())]
    if tensor.numel() == 0:
        return local.new_empty(box.sizes)
    return cut(local, box.local_offsets, box.sizes)


def begin_saving(tensor: DTensor, name: str) -> list[WriteItem]:
    """All ranks come here, so this may communicate. Only the writer of a chunk asks for it."""
    _require_process_group(tensor, "save")
    values = settled(tensor)
    tensor._reduced = None if values is tensor else local_part(values)
    return write_items(name, tensor)


def begin_loading(tensor: DTensor) -> list[ChunkStorageMetadata]:
    """There is no hook after the reads, so the write is recorded before them."""
    if tensor._mirror is not None:
        raise ShardingError(
            "torch.distributed.checkpoint.load cannot write through a view that took "
            "communication. Use dtensor.checkpoint.load, or load into a clone() and copy_() it."
        )
    tensor._reduced = None
    tensor._note_write()
    torch.autograd.graph.increment_version(tensor)
    coordinate = tensor.device_mesh.get_coordinate()
    # The terms of a sum start from one that holds the value. An average of copies is right as it is.
    for index, placement in zip(coordinate or (), tensor.placements, strict=False):
        if index and isinstance(placement, Partial) and placement.reduce_op != "avg":
            fill_with_identity(local_part(tensor), placement.reduce_op)
            return []
    return chunks(tensor)


def _require_process_group(tensor: DTensor, call: str) -> None:
    if tensor.device_mesh.size() > 1 and not dist.is_initialized():
        raise ShardingError(
            f"torch.distributed.checkpoint.{call} sees no process group, and would take this "
            f"rank's part for the whole. Under funcol.simulate, use dtensor.checkpoint.{call}."
        )
