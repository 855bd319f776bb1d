"""Estimates, in bytes, by which the planner compares its options. They never affect a result."""

import math

from dtensor._layout import split
from dtensor._layout.layout import Layout, Splits
from dtensor._layout.placement import REPLICATE, Partial, Placement, Shard
from dtensor._layout.sizes import estimate
from dtensor._layout.strides import expanded_dims

LATENCY = 65536
"""What starting a collective costs."""


def share_bytes(layout: Layout, mesh_dim: int) -> float:
    """The bytes that the ranks along `mesh_dim` hold between them."""
    ways = math.prod(layout.mesh.shape[m] for m, _ in layout.splits if m != mesh_dim)
    return math.prod(map(estimate, layout.shape)) * layout.dtype.itemsize / ways


def without_repeats(layout: Layout) -> Layout:
    """What is left to reduce of an expanded tensor, such as the gradient of a mean."""
    repeats = set(expanded_dims(layout.shape, layout.stride)) - {s.dim for _, s in layout.splits}
    shape = tuple(1 if dim in repeats else size for dim, size in enumerate(layout.shape))
    return layout.resized(shape, layout.stride, layout.offset) if repeats else layout


def move_cost(
    operand: Layout, mesh_dim: int, target: Placement, splits: Splits, may_guard: bool = True
) -> float:
    """What it costs to place `operand` as `target` along `mesh_dim`, as one of `splits`."""
    source, ways = operand.placements[mesh_dim], operand.mesh.shape[mesh_dim]
    if source.is_replicate() or ways == 1:
        return 0
    if isinstance(source, Shard) and isinstance(target, Shard):
        if (outer := _outer(operand.splits, mesh_dim)) == _outer(splits, mesh_dim):
            length = operand.shape[source.dim]
            if outer and source == target:
                return 0
            if not outer and split.coincide(source, target, length, ways, may_guard):
                return 0
        if all(split.on_first_rank(s, operand.shape[s.dim], ways) for s in (source, target)):
            return 0
    elif source == target:
        return 0
    moved = share_bytes(operand, mesh_dim) * (ways - 1) / ways
    if moved == 0:
        return 0
    if isinstance(source, Partial):
        if (distinct := without_repeats(operand)) is not operand:
            return move_cost(distinct, mesh_dim, REPLICATE, ())
        return LATENCY + (moved if isinstance(target, Shard) else 2 * moved)
    return LATENCY + (moved / ways if isinstance(target, Shard) else moved)


def ring_cost(tensors: list[Layout], mesh_dim: int) -> float:
    """What it costs to pass each rank's parts to all others. Work hides all starts but one."""
    ways = tensors[0].mesh.shape[mesh_dim]
    moved = sum(share_bytes(tensor, mesh_dim) for tensor in tensors) * (ways - 1) / ways
    return moved and LATENCY + moved


def return_cost(operand: Layout, mesh_dim: int, target: Placement) -> float:
    """What it costs to bring a write, made as `target`, back to where `operand` lies."""
    stays = target == operand.placements[mesh_dim] or operand.mesh.shape[mesh_dim] == 1
    return 0 if stays or target.is_replicate() else 2 * LATENCY + share_bytes(operand, mesh_dim)


def later_cost(result: Layout, mesh_dim: int, placement: Placement) -> float:
    """What a result placed so is likely to cost whoever uses it."""
    ways = result.mesh.shape[mesh_dim]
    if ways == 1 or placement.is_replicate():
        return 0
    if isinstance(placement, Shard):
        return LATENCY / 2  # So small tensors end up replicated, and large ones stay sharded.
    return LATENCY + 2 * share_bytes(result, mesh_dim) * (ways - 1) / ways


def _outer(splits: Splits, mesh_dim: int) -> list[tuple[int, Shard]]:
    """The splits that the one along `mesh_dim` is nested in."""
    place = [m for m, _ in splits].index(mesh_dim)
    return [pair for pair in splits[:place] if pair[1].dim == splits[place][1].dim]
