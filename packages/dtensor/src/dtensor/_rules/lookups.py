"""Reading and writing at global indices, on a rank that holds part of the indexed dimensions.

An index beyond the whole dimension is passed on as it is. It is beyond every part too, so the
operator's own kernel refuses it, on each rank that sees it.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from dtensor._moves.share import Share
from dtensor._planning.signature import Factor

_RARE = (torch.uint16, torch.uint32, torch.uint64, torch.complex32)


def can_mask(dtype: torch.dtype) -> bool:
    """Whether PyTorch can fill and add tensors of `dtype`."""
    return dtype not in _RARE and not (dtype.is_floating_point and dtype.itemsize == 1)


def nothing(dtype: torch.dtype) -> complex:
    """The term that changes no sum. A positive zero would turn a negative one positive."""
    return complex(-0.0, -0.0) if dtype.is_complex else -0.0 if dtype.is_floating_point else 0


def only(values: Tensor, held: Tensor) -> Tensor:
    """`values` as this rank's term of a sum, to which it adds only what is `held`."""
    return values.masked_fill_(~held, nothing(values.dtype))


def localized(
    share: Share, dim: Factor, index: Tensor, *, wraps: bool, spare: int = 0
) -> tuple[Tensor, Tensor]:
    """`Share.locate`, with `spare` for what other ranks hold. If it `wraps`, -1 is the last."""
    size = share.size(dim)
    position = torch.where(index < 0, index + size, index) if wraps else index
    local, held = share.locate(dim, position)
    local = local.masked_fill(~held, spare) if spare else local
    return torch.where((position >= 0) & (position < size), local, index), held


def localized_flat(share: Share, ndim: int, index: Tensor, spare: int = 0) -> tuple[Tensor, Tensor]:
    """`localized`, for positions in the flattened tensor."""
    rest, local, held = index, torch.zeros_like(index), torch.ones_like(index, dtype=torch.bool)
    step = size = 1
    for dim in reversed(range(ndim)):
        here, found = share.locate(dim, rest % share.size(dim))
        rest, local, held = rest // share.size(dim), local + here * step, held & found
        step, size = step * share.length(dim), size * share.size(dim)
    valid = (index >= -size) & (index < size)
    return torch.where(valid, local.masked_fill(~held, spare), index), held


def readable(tensor: Tensor, dims: Sequence[int]) -> Tensor:
    """`tensor`, with a position 0 to read along each of `dims` even if it is empty."""
    shape = [1 if dim in dims and size == 0 else size for dim, size in enumerate(tensor.shape)]
    return tensor if shape == list(tensor.shape) else tensor.new_zeros(shape)


def with_spare(tensor: Tensor, dim: int, size: int) -> Tensor:
    """A copy of a part of `size` positions, with one more to take other ranks' writes."""
    shape = list(tensor.shape)
    shape[dim] = 1 if shape[dim] < size else 0
    return torch.cat([tensor, tensor.new_zeros(shape)], dim)


def without_spares(result: Tensor, tensor: Tensor) -> Tensor:
    """The part of `result` that corresponds to `tensor`, laid out like it."""
    return torch.empty_like(tensor).copy_(result[tuple(map(slice, tensor.shape))])


@contextlib.contextmanager
def naming_sizes(share: Share, dims: Sequence[int]) -> Iterator[None]:
    """The kernel's message for a bad index has the size of the part, so add the real one."""
    try:
        yield
    except (IndexError, RuntimeError) as error:
        for dim in dims:
            error.add_note(f"Dimension {dim} is sharded. Its whole size is {share.size(dim)}.")
        raise
