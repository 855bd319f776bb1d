"""A rank's part of a tensor as boxes, which is all that files can describe."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise, product
from typing import NamedTuple

from torch import Tensor

from dtensor._layout.layout import Layout
from dtensor._layout.mesh import Coordinate
from dtensor._moves.packed import is_packed, unpacked
from dtensor._runtime.sharded import Sharded

Region = tuple[range, ...]
"""The indices along each dimension, with a step of 1."""


class Box(NamedTuple):
    """Elements that are neighbours both in the global tensor and in the local one."""

    region: Region
    local: Region


def boxes(tensor: Tensor) -> dict[tuple[int, ...], Box]:
    """The boxes that this rank holds, by their offsets in the global tensor."""
    if not isinstance(tensor, Sharded):
        return {(0,) * tensor.ndim: Box(whole(tensor.shape), whole(tensor.shape))}
    coordinate = tensor._layout.mesh.get_coordinate()
    return {} if coordinate is None else _boxes(tensor._layout, tuple(coordinate))


def local_part(tensor: Tensor) -> Tensor:
    """The memory that the boxes of `tensor` lie in; or a copy of it, if it `is_held_packed`."""
    return unpacked(tensor._local_tensor if isinstance(tensor, Sharded) else tensor).detach()


def is_held_packed(tensor: Tensor) -> bool:
    return is_packed(tensor._local_tensor if isinstance(tensor, Sharded) else tensor)


def whole(shape: Sequence[int]) -> Region:
    return tuple(map(range, shape))


def region_at(offsets: Sequence[int], sizes: Sequence[int]) -> Region:
    return tuple(range(at, at + size) for at, size in zip(offsets, sizes, strict=True))


def cut(tensor: Tensor, region: Region) -> Tensor:
    """A view of one box of a plain tensor."""
    for dim, side in enumerate(region):
        tensor = tensor.narrow(dim, side.start, len(side))
    return tensor


@lru_cache(maxsize=256)
def _boxes(layout: Layout, coordinate: Coordinate) -> dict[tuple[int, ...], Box]:
    if 0 in layout.shape:
        # A checkpoint knows a tensor only through its boxes, so an empty tensor needs one.
        return {(0,) * layout.ndim: Box(whole(layout.shape), whole(layout.shape))}
    sides, local_sides = [], []
    for dim in range(layout.ndim):
        runs = layout.positions(dim, coordinate)
        assert isinstance(runs, tuple), "only symbolic sizes give other positions"
        sides.append([range(start, stop) for start, stop in runs if start < stop])
        ends = accumulate(map(len, sides[-1]), initial=0)
        local_sides.append([range(*pair) for pair in pairwise(ends)])
    found = map(Box, product(*sides), product(*local_sides))
    return {tuple(side.start for side in box.region): box for box in found}
