"""Carrying out a route on one rank's local tensor."""

import itertools
from collections.abc import Callable
from operator import methodcaller

import torch
from torch import Tensor

import funcol
from dtensor._caches import cached
from dtensor._layout import split
from dtensor._layout.launch import get_rank
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import Coordinate
from dtensor._layout.placement import Partial, Shard
from dtensor._layout.positions import Formula, Positions, as_range, chained, total
from dtensor._layout.strides import memory_order
from dtensor._moves.events import CommEvent, announce
from dtensor._moves.exchange import bind_exchange
from dtensor._moves.packed import unpacked
from dtensor._moves.pieces import fill_with_identity, put, take
from dtensor._planning.route import Hop, Kind, communicates, route

Move = Callable[[Tensor], Tensor]


def move(
    local: Tensor,
    source: Layout,
    target: Layout,
    *,
    copy: bool = False,
    cause: object = None,
    is_last_resort: bool = False,
) -> Tensor:
    """The caller's part under `target`. Unless `copy` is set, it may alias `local`.

    A move that the user has not asked for has a `cause`, of which listeners hear if it sends.
    """
    if source is target and not copy:
        return local
    if cause is not None and communicates(source, target):
        announce(CommEvent(str(cause), [(source, target)], is_last_resort))
    return mover(source, target, get_rank(), copy)(unpacked(local))


@cached
def mover(source: Layout, target: Layout, rank: int, copy: bool = False) -> Move:
    """The function from the part that `rank` has under `source` to its part under `target`."""
    order = memory_order(source.stride, source.shape)
    if order != sorted(order) and (rank in source.mesh.ranks or rank in target.mesh.ranks):
        return _in_memory_order(source, target, rank, copy, order)
    hops = route(source, target)
    steps = [unpacked] * copy + [_bind(hop, rank) for hop in hops]
    if copy and all(hop.kind in (Kind.SLICE, Kind.SPLIT_INTO_TERMS) for hop in hops):
        steps.append(methodcaller("clone", memory_format=torch.contiguous_format))
    if len(steps) == 1:
        return steps[0]

    def run(local: Tensor) -> Tensor:
        for step in steps:
            local = step(local)
        return local

    return run


def _in_memory_order(
    source: Layout, target: Layout, rank: int, copy: bool, order: list[int]
) -> Move:
    """Collectives give row-major results, so they are shown the dimensions in memory order."""
    inverse = [order.index(dim) for dim in range(len(order))]

    def permuted(layout: Layout) -> Layout:
        placements = [
            p.along(inverse[p.dim]) if isinstance(p, Shard) else p for p in layout.placements
        ]
        shape = [layout.shape[dim] for dim in order]
        return Layout.of(layout.mesh, placements, shape, layout.dtype, order=layout.order)

    inner = mover(permuted(source), permuted(target), rank, copy)
    holds, will_hold = rank in source.mesh.ranks, rank in target.mesh.ranks

    def run(local: Tensor) -> Tensor:
        local = inner(local.permute(order) if holds else local)
        return local.permute(inverse) if will_hold else local

    return run


def _bind(hop: Hop, rank: int) -> Move:
    if hop.kind in (Kind.ALL_TO_ALL, Kind.REARRANGE):
        return bind_exchange(hop, rank)
    coordinate = hop.source.mesh.coordinate_of(rank)
    if coordinate is None:
        return lambda local: local
    return _BINDERS[hop.kind](hop, coordinate)


def _deal(hop: Hop, coordinate: Coordinate) -> tuple[int, list[Positions]]:
    """The dimension whose innermost split `hop` makes or undoes, and each peer's positions."""
    (mesh_dim,) = hop.mesh_dims
    makes = hop.kind in (Kind.SLICE, Kind.REDUCE_SCATTER)
    whole, divided = (hop.source, hop.target) if makes else (hop.target, hop.source)
    shard, ways = divided.placements[mesh_dim], divided.mesh.shape[mesh_dim]
    assert isinstance(shard, Shard), "such a hop makes or undoes a split"
    length = whole.local_shape(coordinate)[shard.dim]
    return shard.dim, [split.dealt(shard, length, ways, index) for index in range(ways)]


def _by_rank(dim: int, dealt: list[Positions]) -> dict[int, Positions]:
    """The positions in the order in which a collective has them; nothing if that is their own."""
    if any(isinstance(share, Formula) for share in dealt):
        return {dim: chained(dealt)}
    runs = tuple(run for share in dealt if isinstance(share, tuple) for run in share)
    return {} if all(a[1] == b[0] for a, b in itertools.pairwise(runs)) else {dim: runs}


def _slice(hop: Hop, coordinate: Coordinate) -> Move:
    dim, dealt = _deal(hop, coordinate)
    own = dealt[coordinate[hop.mesh_dims[0]]]
    if (bounds := as_range(own)) is not None:
        return methodcaller("narrow", dim, bounds[0], bounds[1] - bounds[0])
    return lambda local: take(local, {dim: own})


def _pad(hop: Hop, coordinate: Coordinate) -> Move:
    dim, dealt = _deal(hop, coordinate)
    own, shape = {dim: dealt[coordinate[hop.mesh_dims[0]]]}, hop.target.local_shape(coordinate)
    reduction = _reduction(hop.target, hop)

    def pad(local: Tensor) -> Tensor:
        result = fill_with_identity(local.new_empty(shape), reduction)
        put(result, own, local)
        return result

    return pad


def _split_into_terms(hop: Hop, coordinate: Coordinate) -> Move:
    reduction = _reduction(hop.target, hop)
    if coordinate[hop.mesh_dims[0]] == 0 or reduction not in ("sum", "product", "bxor"):
        return lambda local: local
    return lambda local: fill_with_identity(local.new_empty(local.shape), reduction)


def _all_gather(hop: Hop, coordinate: Coordinate) -> Move:
    dim, dealt = _deal(hop, coordinate)
    group = hop.source.mesh.ranks_along(coordinate, hop.mesh_dims)
    sizes, by_rank = [total(share) for share in dealt], _by_rank(dim, dealt)

    def all_gather(local: Tensor) -> Tensor:
        gathered = funcol.wait_tensor(funcol.all_gather_tensor(local, dim, group, sizes=sizes))
        if not by_rank:
            return gathered
        result = torch.empty_like(gathered)
        put(result, by_rank, gathered)
        return result

    return all_gather


def _all_reduce(hop: Hop, coordinate: Coordinate) -> Move:
    group = hop.source.mesh.ranks_along(coordinate, hop.mesh_dims)
    reduction = _reduction(hop.source, hop)
    return lambda local: funcol.wait_tensor(funcol.all_reduce(local, reduction, group))


def _reduce_scatter(hop: Hop, coordinate: Coordinate) -> Move:
    dim, dealt = _deal(hop, coordinate)
    group = hop.source.mesh.ranks_along(coordinate, hop.mesh_dims)
    sizes, by_rank = [total(share) for share in dealt], _by_rank(dim, dealt)
    reduction = _reduction(hop.source, hop)
    return lambda local: funcol.wait_tensor(
        funcol.reduce_scatter_tensor(take(local, by_rank), reduction, dim, group, sizes=sizes)
    )


def _reduction(layout: Layout, hop: Hop) -> str:
    placement = layout.placements[hop.mesh_dims[0]]
    assert isinstance(placement, Partial), "such a hop makes or carries out a pending reduction"
    return placement.reduce_op


_BINDERS = {
    Kind.SLICE: _slice,
    Kind.PAD: _pad,
    Kind.SPLIT_INTO_TERMS: _split_into_terms,
    Kind.ALL_GATHER: _all_gather,
    Kind.ALL_REDUCE: _all_reduce,
    Kind.REDUCE_SCATTER: _reduce_scatter,
}
