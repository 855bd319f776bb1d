"""The order of a tensor's dimensions in memory."""

from collections.abc import Sequence

from dtensor._layout.sizes import is_static, larger
from dtensor._torch.symbols import size_hint


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of a new row-major tensor."""
    return strides_in_order(shape, range(len(shape)))


def memory_order(stride: Sequence[int], shape: Sequence[int] | None = None) -> list[int]:
    """The dimensions from the outermost in memory to the innermost.

    Expanded ones keep their place, and so do those of size 1 if `shape` is given.
    """
    if is_static(*stride) and list(stride) == sorted(stride, reverse=True):
        return list(range(len(stride)))
    places = [
        dim
        for dim, step in enumerate(stride)
        if size_hint(step) != 0 and (shape is None or size_hint(shape[dim]) != 1)
    ]
    order = list(range(len(stride)))
    for place, dim in zip(places, sorted(places, key=lambda d: -size_hint(stride[d])), strict=True):
        order[place] = dim
    return order


def strides_in_order(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """The strides that lay `shape` out densely, with the dimensions of `order` outermost first."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = step
        size = shape[dim]
        step = step * ((size or 1) if type(size) is int else larger(size, 1))
    return tuple(strides)


def dense_strides(shape: Sequence[int], stride: Sequence[int]) -> tuple[int, ...]:
    """Strides for `shape` in the memory order of `stride`, with no gap or overlap."""
    return strides_in_order(shape, memory_order(stride))


def span(shape: Sequence[int], stride: Sequence[int]) -> int:
    """How many elements of storage lie from a tensor's first element to its last."""
    if any(size_hint(size) == 0 for size in shape):
        return 0
    return 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))


def expanded_dims(shape: Sequence[int], stride: Sequence[int]) -> list[int]:
    """The dimensions that repeat one element."""
    pairs = enumerate(zip(shape, stride, strict=True))
    return [dim for dim, (size, step) in pairs if size_hint(step) == 0 and size_hint(size) > 1]


def may_overlap(shape: Sequence[int], stride: Sequence[int]) -> bool:
    """Whether two elements could lie at one address, as those of `expand` and `unfold` do."""
    reach = 0
    for step, size in sorted(zip(map(size_hint, stride), map(size_hint, shape), strict=True)):
        if size > 1:
            if step <= reach:
                return True
            reach += (size - 1) * step
    return False
