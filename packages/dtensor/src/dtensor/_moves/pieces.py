"""Cutting parts out of local tensors, and putting them in."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from dtensor._layout.layout import Layout
from dtensor._layout.positions import Positions, as_range, indices
from dtensor._layout.sizes import known
from dtensor._layout.strides import dense_strides
from dtensor._torch import without_autocast


def take(tensor: Tensor, positions: Mapping[int, Positions]) -> Tensor:
    """The part of `tensor` at `positions`, by dimension. It is a view where it can be."""
    tensor, scattered = _narrowed(tensor, positions)
    for dim in scattered:
        tensor = tensor.index_select(dim, indices(positions[dim], tensor.device))
    return tensor


def put(tensor: Tensor, positions: Mapping[int, Positions], part: Tensor) -> None:
    """Write `part` where `take` would read it."""
    tensor, scattered = _narrowed(tensor, positions)
    if not scattered:
        tensor.copy_(part)
        return
    front = tuple(range(len(scattered)))
    grid = torch.meshgrid(*(indices(positions[d], tensor.device) for d in scattered), indexing="ij")
    _as_bits(tensor).movedim(scattered, front)[grid] = _as_bits(part).movedim(scattered, front)


def _narrowed(tensor: Tensor, positions: Mapping[int, Positions]) -> tuple[Tensor, tuple[int, ...]]:
    """`tensor` cut along the dimensions that have one range, and the other dimensions."""
    scattered = []
    for dim, runs in positions.items():
        if (bounds := as_range(runs)) is None:
            scattered.append(dim)
        else:
            tensor = tensor.narrow(dim, bounds[0], bounds[1] - bounds[0])
    return tensor, tuple(scattered)


def _as_bits(tensor: Tensor) -> Tensor:
    # Indexed writes are missing for the wide unsigned types.
    signed = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
    return tensor.view(signed[tensor.dtype]) if tensor.dtype in signed else tensor


def end_to_end(vectors: list[Tensor]) -> Tensor:
    """`cat`, which under autocast would refuse every narrow dtype but autocast's own."""
    with without_autocast():
        return torch.cat(vectors)


def copy_into(target: Tensor, values: Tensor) -> None:
    """`copy_`, which here also writes to an expanded tensor, from the first of each repetition."""
    for dim, step in enumerate(target.stride()):
        if known(step == 0) and target.size(dim) > 1:
            target, values = target.narrow(dim, 0, 1), values.narrow(dim, 0, 1)
    target.copy_(values)


def blank(
    like: Tensor, shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype | None = None
) -> Tensor:
    """An uninitialised local tensor, in the memory order of the global strides `stride`."""
    return like.new_empty_strided(shape, dense_strides(shape, stride), dtype=dtype)


def blank_part(like: Tensor, layout: Layout) -> Tensor:
    """The caller's uninitialised part under `layout`: outside the mesh, an empty vector."""
    if (coordinate := layout.mesh.get_coordinate()) is None:
        return like.new_empty(0, dtype=layout.dtype)
    return blank(like, layout.local_shape(coordinate), layout.stride, layout.dtype)


def fill_with_identity(tensor: Tensor, reduction: str) -> Tensor:
    """Make `tensor` a term that leaves the result of `reduction` as it is."""
    dtype = tensor.dtype
    if reduction not in ("min", "max"):
        ones = True if dtype == torch.bool else -1 if dtype.is_signed else None
        identity = {"product": 1, "band": ones}.get(reduction, 0)
        return tensor.fill_(torch.iinfo(dtype).max if identity is None else identity)
    if dtype == torch.bool:
        return tensor.fill_(reduction == "min")
    if dtype.is_floating_point:
        return tensor.fill_(float("inf") if reduction == "min" else float("-inf"))
    return tensor.fill_(torch.iinfo(dtype).max if reduction == "min" else torch.iinfo(dtype).min)
