"""Taking a placement with a symbolic unit or period out of a graph.

AOTAutograd stores an output's metadata once, for all calls, and computes only its inner tensors.
So such numbers leave the graph as the sizes of one more inner tensor, which has no elements.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import SymInt, Tensor

from dtensor._layout.layout import Layout
from dtensor._layout.placement import Placement, Shard
from dtensor._layout.sizes import is_static
from dtensor._moves.pieces import blank
from dtensor._runtime.sharded import Sharded
from dtensor._torch import usable
from dtensor._torch.dynamo import is_dynamo_active, keep_as_graph_input
from dtensor._torch.symbols import size_tracker


class OpenShard(NamedTuple):
    """A `Shard` without its numbers."""

    dim: int
    periods: int


def _numbers(placement: Placement) -> list[int]:
    """The unit, or each period and its unit; nothing unless one of them is symbolic."""
    if not isinstance(placement, Shard):
        return []
    numbers = [number for section in placement.sections(0) for number in section]
    return [] if is_static(*numbers) else numbers[placement.period is None :]


def is_open(layout: Layout) -> bool:
    return type(layout) is not Layout and any(map(_numbers, layout.placements))


def opened(placements: Sequence[Placement]) -> tuple[Placement | OpenShard, ...]:
    return tuple(
        OpenShard(p.dim, len(numbers) // 2)
        if isinstance(p, Shard) and (numbers := _numbers(p))
        else p
        for p in placements
    )


def carrier(tensor: Sharded) -> Tensor:
    """The inner tensor whose sizes are the numbers that `opened` leaves out."""
    return carrying(tensor, [n for p in tensor._layout.placements for n in _numbers(p)])


def carrying(tensor: Sharded, numbers: Sequence[int]) -> Tensor:
    """An inner tensor for `tensor` with no elements, whose other sizes are `numbers`."""
    shape = [0, *numbers]
    return usable(tensor._local_tensor).new_empty_strided(shape, [0] * len(shape))


def closed(placements: Sequence[Placement | OpenShard], numbers: Tensor) -> list[Placement]:
    """The inverse of `opened`, given the `carrier`."""
    sizes = iter(numbers.shape[1:])

    def close(shard: OpenShard) -> Shard:
        if not shard.periods:
            return Shard(shard.dim, unit=next(sizes))
        sections = tuple((next(sizes), next(sizes)) for _ in range(shard.periods))
        return Shard.of_sections(shard.dim, sections)

    return [close(p) if isinstance(p, OpenShard) else p for p in placements]


def tracked(sizes: Sequence[int]) -> list[int]:
    """Sizes that the graph can return. PyTorch cannot work out a square, such as a stride."""
    return list(map(size_tracker([n for n in sizes if isinstance(n, SymInt)]), sizes))


def pin_fixed_sizes(local: Tensor, layout: Layout) -> None:
    """Fix each symbolic local size that can only be a fixed global one.

    Dynamo makes such a symbol after a change of placement. If the backward pass were the first to
    fix it, AOTAutograd would already have counted it among the graph's outputs.
    """
    if layout.mesh.get_coordinate() is not None:
        for dim, (own, size) in enumerate(zip(local.shape, layout.shape, strict=False)):
            if isinstance(own, SymInt) and type(size) is int and not layout.splits_of(dim):
                bool(own == size)  # This adds the guard.


def keep_local_sizes(local: Tensor) -> None:
    """Pass the graph each symbol of an input's local tensor, as Dynamo does a plain tensor's.

    The backward pass may get only a flattened tensor, from whose size Inductor cannot tell them.
    """
    if is_dynamo_active():
        for size in local.shape:
            if isinstance(size, SymInt):
                keep_as_graph_input(size)


def with_plain_shards(tensor: Sharded) -> Sharded:
    """An uninitialised stand-in whose metadata holds no symbol, as that of an input must not."""
    layout = tensor._layout
    placements = [
        Shard(p.dim) if isinstance(p, OpenShard) else p for p in opened(layout.placements)
    ]
    layout = layout.placed(placements, layout.order)
    coordinate = layout.mesh.get_coordinate()
    if coordinate is None:
        return tensor._wrap(tensor._local_tensor, layout)
    local = blank(tensor._local_tensor, layout.local_shape(coordinate), layout.stride)
    return tensor._wrap(local, layout)
