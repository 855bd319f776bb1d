"""The general move: each rank fetches the parts that it needs from ranks that hold them."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

import funcol
from dtensor._layout.layout import Layout
from dtensor._layout.positions import Positions, total
from dtensor._moves.pieces import end_to_end, put, take
from dtensor._planning.route import Hop

_Part = dict[int, Positions]


def bind_exchange(hop: Hop, rank: int) -> Callable[[Tensor], Tensor]:
    source, target = hop.source, hop.target
    there = target.mesh.coordinate_of(rank)
    shape = (0,) if there is None else target.local_shape(there)
    group = _group(hop, rank)
    if rank not in group or 0 in source.shape:
        return lambda local: local.new_empty(shape)
    sent = [_part(source, target, rank, peer, at_sender=True) for peer in group]
    received = [_part(source, target, peer, rank, at_sender=False) for peer in group]
    sent_sizes, received_sizes = ([_count(part) for part in parts] for parts in (sent, received))

    def exchange(local: Tensor) -> Tensor:
        parts = [take(local, part).reshape(-1) for part in sent if part is not None]
        buffer = end_to_end(parts) if parts else local.new_empty(0)
        if hop.communicates:
            buffer = funcol.all_to_all_single(buffer, received_sizes, sent_sizes, group)
        result = local.new_empty(shape)
        for part, values in zip(
            received, funcol.wait_tensor(buffer).split(received_sizes), strict=True
        ):
            if part is not None:
                put(result, part, values.view(_shape(part)))
        return result

    return exchange


def _group(hop: Hop, rank: int) -> Sequence[int]:
    if not hop.communicates:
        return (rank,)
    if not hop.mesh_dims:
        return tuple(sorted({*hop.source.mesh.ranks, *hop.target.mesh.ranks}))
    coordinate = hop.source.mesh.coordinate_of(rank)
    return () if coordinate is None else hop.source.mesh.ranks_along(coordinate, hop.mesh_dims)


def _part(
    source: Layout, target: Layout, sender: int, receiver: int, *, at_sender: bool
) -> _Part | None:
    """What `sender` gives `receiver`, as local positions on one of them; None if nothing."""
    here, there = source.mesh.coordinate_of(sender), target.mesh.coordinate_of(receiver)
    if here is None or there is None:
        return None
    # Of the replicas of a part, the one nearest to the receiver sends it.
    ranks = source.mesh.ranks
    near = source.mesh.coordinate_of(
        receiver if receiver in ranks else ranks[receiver % len(ranks)]
    )
    assert near is not None, "that rank was taken from the mesh"
    if any(p.is_replicate() and here[m] != near[m] for m, p in enumerate(source.placements)):
        return None
    part = {
        dim: source.common(dim, here, target, there)
        if at_sender
        else target.common(dim, there, source, here)
        for dim in range(source.ndim)
    }
    return part if all(part.values()) else None


def _shape(part: _Part) -> list[int]:
    return [total(runs) for runs in part.values()]


def _count(part: _Part | None) -> int:
    return 0 if part is None else math.prod(_shape(part))
