"""The cheapest steps from one layout of a tensor to another."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from dtensor._caches import cached
from dtensor._layout.layout import Layout
from dtensor._layout.meshes import on_one_root
from dtensor._layout.placement import REPLICATE, Partial, Placement
from dtensor._layout.positions import total
from dtensor._layout.sizes import is_static, simplest


class Kind(enum.Enum):
    SLICE = "slice"
    PAD = "pad with the reduction's identity"
    SPLIT_INTO_TERMS = "split into terms"
    REARRANGE = "rearrange"
    ALL_GATHER = "all_gather"
    ALL_REDUCE = "all_reduce"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_TO_ALL = "all_to_all"


_COLLECTIVES = (Kind.ALL_GATHER, Kind.ALL_REDUCE, Kind.REDUCE_SCATTER, Kind.ALL_TO_ALL)


class Hop(NamedTuple):
    kind: Kind
    source: Layout
    target: Layout
    mesh_dims: tuple[int, ...]
    """The mesh dimensions that take part; none for a hop between two meshes."""

    @property
    def communicates(self) -> bool:
        return self.kind in _COLLECTIVES


@cached
def route(source: Layout, target: Layout) -> tuple[Hop, ...]:
    """The hops from `source` to `target`. With none, each rank already holds its part."""
    if source is target:
        return ()
    if source.mesh != target.mesh:
        source, target = on_one_root(source, target)
    if any(size == 0 for size in source.shape):
        return (Hop(Kind.REARRANGE, source, target, ()),)
    journey, target = _Journey(_essential(source)), _essential(target)
    if source.mesh == target.mesh:
        journey.slice_towards(target)
        if journey.at is target:
            return tuple(journey.hops)
        journey.reduce_towards(target)
        journey.reshard_towards(target)
    else:
        journey.reduce_towards(journey.at.reduced())
        journey.exchange(target.reduced(), ())
    for mesh_dim, placement in enumerate(target.placements):
        if journey.at.placements[mesh_dim] != placement:
            journey.go(Kind.SPLIT_INTO_TERMS, [mesh_dim], placement)
    return tuple(journey.hops)


def _essential(layout: Layout) -> Layout:
    """`layout`, replicated along the mesh dimensions that have one rank."""
    if 1 not in layout.mesh.shape:
        return layout
    pairs = zip(layout.mesh.shape, layout.placements, strict=True)
    return layout.placed([REPLICATE if ways == 1 else p for ways, p in pairs], layout.order)


class _Journey:
    def __init__(self, start: Layout) -> None:
        self.at = start
        self.hops: list[Hop] = []

    def go(self, kind: Kind, mesh_dims: Sequence[int], placement: Placement) -> None:
        """Change the placement along `mesh_dims`. A new split becomes the innermost."""
        placements = [placement if m in mesh_dims else p for m, p in enumerate(self.at.placements)]
        order = [m for m in self.at.order if m not in mesh_dims] + list(mesh_dims)
        target = self.at.placed(placements, order)
        self.hops.append(Hop(kind, self.at, target, tuple(mesh_dims)))
        self.at = target

    def reduce_towards(self, target: Layout) -> None:
        """Carry out the pending reductions that `target` does not keep, on as little as can be."""
        for mesh_dim, shard in target.splits:
            self.slice_towards(target)
            if isinstance(self.at.placements[mesh_dim], Partial):
                self.go(Kind.REDUCE_SCATTER, [mesh_dim], shard)
        self.slice_towards(target)
        changed = {
            m: placement
            for m, placement in enumerate(self.at.placements)
            if isinstance(placement, Partial) and placement != target.placements[m]
        }
        for partial in dict.fromkeys(changed.values()):
            self.go(Kind.ALL_REDUCE, [m for m in changed if changed[m] == partial], REPLICATE)

    def reshard_towards(self, target: Layout) -> None:
        """Reach the splits of `target`. Its new pending reductions may be left replicated."""
        self.slice_towards(target)
        for mesh_dim, shard in reversed(self.at.splits):
            wanted = target.placements[mesh_dim]
            innermost = self.at.splits_of(shard.dim)[-1][0] == mesh_dim
            if innermost and isinstance(wanted, Partial) and wanted.reduce_op != "avg":
                self.go(Kind.PAD, [mesh_dim], wanted)
        self.slice_towards(target)
        surplus, missing = _beyond_common(self.at, target), _beyond_common(target, self.at)
        if missing:
            pairs = zip(self.at.placements, target.placements, strict=True)
            goal = [REPLICATE if isinstance(p, Partial) and p != now else p for now, p in pairs]
            self.exchange(target.placed(goal, target.order), tuple(sorted({*surplus, *missing})))
        else:
            for mesh_dim in reversed(surplus):
                self.go(Kind.ALL_GATHER, [mesh_dim], REPLICATE)

    def exchange(self, target: Layout, mesh_dims: tuple[int, ...]) -> None:
        for mesh_dim, shard in reversed(self.at.splits):
            if not _can_intersect(self.at, target, shard.dim):
                self.go(Kind.ALL_GATHER, [mesh_dim], REPLICATE)
        local = all(_holds_its_part(self.at, target, rank) for rank in target.mesh.ranks)
        self.hops.append(
            Hop(Kind.REARRANGE if local else Kind.ALL_TO_ALL, self.at, target, mesh_dims)
        )
        self.at = target

    def slice_towards(self, target: Layout) -> None:
        for mesh_dim, shard in target.splits:
            held, wanted = self.at.splits_of(shard.dim), target.splits_of(shard.dim)
            if self.at.placements[mesh_dim].is_replicate() and (
                wanted[: len(held) + 1] == (*held, (mesh_dim, shard))
            ):
                self.go(Kind.SLICE, [mesh_dim], shard)


def _beyond_common(layout: Layout, other: Layout) -> list[int]:
    """The mesh dimensions of the splits of `layout` that `other` lacks, or nests differently."""
    found = []
    for mesh_dim, shard in layout.splits:
        chain = layout.splits_of(shard.dim)
        depth = [m for m, _ in chain].index(mesh_dim) + 1
        if chain[:depth] != other.splits_of(shard.dim)[:depth]:
            found.append(mesh_dim)
    return found


def _can_intersect(source: Layout, target: Layout, dim: int) -> bool:
    """No formula gives what two different periodic splits of a symbolic length have in common."""
    mine, theirs = source.splits_of(dim), target.splits_of(dim)
    return (
        is_static(simplest(source.shape[dim]))
        or not theirs
        or all(shard.period is None for _, shard in (*mine, *theirs))
        or (source.mesh == target.mesh and mine == theirs)
    )


def _holds_its_part(source: Layout, target: Layout, rank: int) -> bool:
    here, there = source.mesh.coordinate_of(rank), target.mesh.coordinate_of(rank)
    assert there is not None, "only the target's ranks have a part"
    shape = target.local_shape(there)
    if any(size == 0 for size in shape):
        return True
    return here is not None and all(
        total(source.common(dim, here, target, there)) == size for dim, size in enumerate(shape)
    )


def communicates(source: Layout, target: Layout) -> bool:
    return any(hop.communicates for hop in route(source, target))
