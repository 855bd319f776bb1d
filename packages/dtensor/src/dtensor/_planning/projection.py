"""From the splits of factors to the splits of a tensor's dimensions, and back.

Only `project` must be right. `lift` makes guesses, which the planner projects and compares.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

from dtensor._layout import split
from dtensor._layout.layout import Layout, Splits, canonical_splits, lengths_left
from dtensor._layout.placement import Sections, Shard
from dtensor._layout.sizes import is_static, larger, simplest
from dtensor._planning.factors import Axis, Factors
from dtensor._planning.signature import Factor, Window

FactorSplits = Mapping[Factor, Splits]
"""How each divided factor is split, as dimension 0 of a vector."""

# Repeated concatenation would otherwise grow a placement without bound.
_MOST_SECTIONS = 16


def project(
    axes: Sequence[Axis],
    shape: Sequence[int],
    splits: FactorSplits,
    sizes: Mapping[Factor, int],
    mesh_shape: Sequence[int],
) -> Splits | None:
    """The splits that give each rank its part of every factor; None if no placement can."""
    found: list[tuple[int, Shard]] = []
    for dim, axis in enumerate(axes):
        if isinstance(axis, Window):
            chain = _of_window(axis, splits.get(axis.factor, ()), sizes[axis.factor], mesh_shape)
        elif len(axis) == 1:
            chain = splits.get(axis[0], ())
        else:
            chain = _of_compound(axis, splits, sizes, mesh_shape)
        if chain is None:
            return None
        found += [(mesh_dim, shard.along(dim)) for mesh_dim, shard in chain]
    return canonical_splits(found, shape, mesh_shape)


def _of_compound(
    compound: tuple[Factor, ...],
    splits: FactorSplits,
    sizes: Mapping[Factor, int],
    mesh_shape: Sequence[int],
) -> Splits | None:
    # Outer factors split first, so the factors inside them are still whole on every rank.
    chain = []
    for index, factor in enumerate(compound):
        for depth, (mesh_dim, shard) in enumerate(splits.get(factor, ())):
            inner = math.prod(sizes[other] for other in compound[index + 1 :])
            outermost = all(sizes[other] == 1 for other in compound[:index])
            if outermost and shard.period is None:
                assert not isinstance(shard.unit, tuple), "a split with no period has one unit"
                chain.append((mesh_dim, Shard(0, unit=shard.unit * inner)))
                continue
            lengths = lengths_left(splits[factor][:depth], 0, sizes[factor], mesh_shape)
            sections = shard.sections(lengths[0])
            uneven = shard.period is None and any(length != lengths[0] for length in lengths[1:])
            if not outermost and (uneven or any(n % _period(sections) != 0 for n in lengths)):
                return None
            scaled = tuple((period * inner, unit * inner) for period, unit in sections)
            chain.append((mesh_dim, Shard.of_sections(0, scaled)))
    return tuple(chain)


def _of_window(
    window: Window, chain: Splits, size: int, mesh_shape: Sequence[int]
) -> Splits | None:
    length = window.stop - window.start
    if not chain or length == size:
        return chain
    if len(chain) > 1:
        return None
    ((mesh_dim, shard),) = chain
    if length == 0 or split.on_first_rank(shard, size, mesh_shape[mesh_dim]):
        return ((mesh_dim, Shard(0, unit=larger(length, 1))),)
    sections = shard.sections(size)
    starts = [_period(sections[:count]) for count in range(len(sections))]
    if (offset := window.start % _period(sections)) not in starts:
        return None
    sections = sections[starts.index(offset) :] + sections[: starts.index(offset)]
    if length % _period(sections) != 0:
        repeated = sections * _MOST_SECTIONS
        prefixes = (repeated[:count] for count in range(1, _MOST_SECTIONS + 1))
        sections = next((prefix for prefix in prefixes if _period(prefix) == length), ())
    return ((mesh_dim, Shard.of_sections(0, sections)),) if sections else None


def lift(
    factors: Factors, operands: Sequence[Layout], index: int, mesh_dim: int
) -> Iterator[tuple[Factor, Shard]]:
    """Splits of a factor that may leave operand `index` as it lies along `mesh_dim`."""
    operand, axes = operands[index], factors.inputs[index]
    shard, ways = operand.placements[mesh_dim], operand.mesh.shape[mesh_dim]
    assert isinstance(shard, Shard), "only a split can be lifted"
    axis = axes[shard.dim]
    if isinstance(axis, Window):
        yield from _joined(factors, operands, axis.factor, mesh_dim)
    elif len(axis) == 1:
        yield axis[0], shard.along(0)
    else:
        outer = operand.splits[: operand.splits.index((mesh_dim, shard))]
        length = lengths_left(outer, shard.dim, operand.shape[shard.dim], operand.mesh.shape)[0]
        for position, factor in enumerate(axis):
            inner = math.prod(factors.sizes[other] for other in axis[position + 1 :])
            if (divided := _divided(shard, length, inner, ways)) is not None and (
                divided.period is None or _period(divided.sections(0)) <= factors.sizes[factor]
            ):
                yield factor, divided
    if split.on_first_rank(shard, operand.shape[shard.dim], ways):
        # Which dimension is said to be split does not matter when one rank holds everything.
        for other in axes:
            for factor in (other.factor,) if isinstance(other, Window) else other:
                yield factor, Shard(0, unit=larger(factors.sizes[factor], 1))


def _divided(shard: Shard, length: int, inner: int, ways: int) -> Shard | None:
    """The split that `shard` makes of blocks of `inner` elements, if it cuts none of them."""
    sections = []
    for period, unit in shard.sections(length):
        if inner == 0 or period % inner != 0:
            return None
        if unit % inner == 0:
            blocks: int | None = unit // inner
        else:
            size = split.chunk(period, unit, ways)
            fits = size % inner == 0
            blocks = split.unit_for(period // inner, size // inner, ways) if fits else None
        if blocks is None:
            return None
        sections.append((period // inner, blocks))
    if shard.period is None:
        return Shard(0, unit=sections[0][1])
    return Shard.of_sections(0, tuple(sections))


def _joined(
    factors: Factors, operands: Sequence[Layout], factor: Factor, mesh_dim: int
) -> Iterator[tuple[Factor, Shard]]:
    """The split of `factor` whose sections are those of the operands that are windows of it."""
    sections: Sections = ()
    position = 0
    windows = [
        (axis, dim, operand.placements[mesh_dim])
        for operand, axes in zip(operands, factors.inputs, strict=True)
        for dim, axis in enumerate(axes)
        if isinstance(axis, Window) and axis.factor == factor and axis.start != axis.stop
    ]
    for window, dim, placement in windows:
        if window.start > position:
            sections += ((window.start - position, 1),)
        length = window.stop - window.start
        kept = isinstance(placement, Shard) and placement.dim == dim
        own = (placement if kept and isinstance(placement, Shard) else Shard(0)).sections(length)
        if not is_static(repeats := simplest(length // _period(own))):
            return
        sections += own * min(repeats, _MOST_SECTIONS + 1)
        position = window.stop
    if factors.sizes[factor] > position:
        sections += ((factors.sizes[factor] - position, 1),)
    if sections and _period(sections) == factors.sizes[factor]:
        shard = Shard.of_sections(0, sections)
        if len(shard.sections(0)) <= _MOST_SECTIONS:
            yield factor, shard


def _period(sections: Sections) -> int:
    return sum(period for period, _ in sections)
