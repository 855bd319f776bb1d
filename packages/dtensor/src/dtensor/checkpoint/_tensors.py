"""Making a tensor ready for its local part to be read from, or written to, directly."""

from typing import Any

import torch
from torch import Tensor, nn

from dtensor._conversion.boxes import Region, boxes, cut, local_part, region_at
from dtensor._moves.packed import unpacked
from dtensor._moves.pieces import blank_part
from dtensor._tensor import DTensor


def split_state(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The state dict's tensors themselves, so that tied ones are one object, and the rest of it."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not a {type(model).__name__}.")
    state = model.state_dict(keep_vars=True)
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    return tensors, {name: value for name, value in state.items() if name not in tensors}


def allocated(like: Tensor, dtype: torch.dtype | None = None, device: str = "cpu") -> Tensor:
    """An uninitialised tensor that is split as `like` is. `device` is for a plain meta tensor."""
    if not isinstance(like, DTensor):
        device = device if like.is_meta else str(like.device)
        return torch.empty_like(unpacked(like), dtype=dtype, device=device)
    layout, local = like._layout.reduced().dense(dtype), unpacked(like._local_tensor)
    if local.is_meta:
        local = torch.empty(0, device=layout.mesh.device_type)
    return DTensor._wrap(blank_part(local, layout), layout)


def parts(tensor: Tensor) -> list[tuple[Region, Tensor]]:
    """The regions of `tensor` that this rank holds, each with its memory. None is empty."""
    if isinstance(tensor, DTensor) or not hasattr(tensor, "__create_chunk_list__"):
        held = (box for box in boxes(tensor).values() if all(box.region))
        return [(box.region, cut(local_part(tensor), box.local)) for box in held]
    # Another library's sharded tensor describes its own chunks.
    from torch.distributed.checkpoint.metadata import MetadataIndex

    foreign: Any = tensor
    return [
        (
            region_at(chunk.offsets, chunk.sizes),
            foreign.__get_tensor_shard__(MetadataIndex("", chunk.offsets, number)).detach(),
        )
        for number, chunk in enumerate(foreign.__create_chunk_list__())
        if 0 not in chunk.sizes
    ]
