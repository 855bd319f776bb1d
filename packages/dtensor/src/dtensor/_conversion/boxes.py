"""A rank's part of a tensor as boxes, which is all that files can describe."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, product
from typing import NamedTuple

from torch import Tensor

from dtensor._layout.layout import Layout
from dtensor._layout.mesh import Coordinate
from dtensor._runtime.sharded import Sharded

Offsets = tuple[int, ...]


class Box(NamedTuple):
    """Elements that are neighbours both in the global tensor and in the local one."""

    sizes: Offsets
    local_offsets: Offsets


def boxes(tensor: Tensor) -> dict[Offsets, Box]:
    """The boxes that this rank holds, by their offsets in the global tensor."""
    if not isinstance(tensor, Sharded):
        origin = (0,) * tensor.ndim
        return {origin: Box(tuple(tensor.shape), origin)}
    coordinate = tensor._layout.mesh.get_coordinate()
    return {} if coordinate is None else _boxes(tensor._layout, tuple(coordinate))


def local_part(tensor: Tensor) -> Tensor:
    """The memory that the boxes of `tensor` lie in."""
    return (tensor._local_tensor if isinstance(tensor, Sharded) else tensor).detach()


def cut(tensor: Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """A view of one box of a plain tensor."""
    for dim, (offset, size) in enumerate(zip(offsets, sizes, strict=True)):
        tensor = tensor.narrow(dim, offset, size)
    return tensor


@lru_cache(maxsize=256)
def _boxes(layout: Layout, coordinate: Coordinate) -> dict[Offsets, Box]:
    if 0 in layout.shape:
        # A checkpoint knows a tensor only through its boxes, so an empty tensor needs one.
        origin = (0,) * layout.ndim
        return {origin: Box(layout.shape, origin)}
    edges = []
    for dim in range(layout.ndim):
        runs = layout.positions(dim, coordinate)
        assert isinstance(runs, tuple), "only symbolic sizes give other positions"
        lengths = [stop - start for start, stop in runs]
        places = zip(runs, lengths, accumulate(lengths, initial=0), strict=False)
        edges.append([(start, length, local) for (start, _), length, local in places if length])
    found = {}
    for sides in product(*edges):
        offsets, sizes, local_offsets = (tuple(side[i] for side in sides) for i in range(3))
        found[offsets] = Box(sizes, local_offsets)
    return found
