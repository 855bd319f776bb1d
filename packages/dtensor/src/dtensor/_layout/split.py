"""The arithmetic of one `Shard` on one dimension of `length` elements and `ways` ranks.

An inner split of a nested layout meets lengths that its period and unit do not divide, so these
functions accept a ragged last unit or run.
"""

from collections.abc import Sequence
from math import gcd, isqrt

import torch

from dtensor._layout.placement import Sections, Shard, shortest_pattern

Runs = tuple[tuple[int, int], ...]
"""Ascending, disjoint (start, stop) ranges of positions along a dimension."""


def smaller(a: int, b: int) -> int:
    """`min`, without a guard where a size is symbolic."""
    if type(a) is int and type(b) is int:
        return a if a < b else b
    result: int = torch.sym_min(a, b)
    return result


def chunk(period: int, unit: int, ways: int) -> int:
    """How many elements of a section the first rank gets; no rank gets more."""
    return smaller((period + unit * ways - 1) // (unit * ways) * unit, period)


def _piece(period: int, unit: int, ways: int, index: int) -> tuple[int, int]:
    size = chunk(period, unit, ways)
    return smaller(size * index, period), smaller(size * (index + 1), period)


def count_before(shard: Shard, length: int, ways: int, index: int, position: int) -> int:
    """How many of the first `position` elements rank `index` holds."""
    sections = shard.sections(length)
    if shard.period is None:
        start, stop = _piece(*sections[0], ways, index)
        return smaller(stop, position) - smaller(start, position)
    repeats, rest = divmod(position, sum(period for period, _ in sections))
    count = base = 0
    for period, unit in sections:
        start, stop = _piece(period, unit, ways, index)
        count += repeats * (stop - start) + smaller(base + stop, rest) - smaller(base + start, rest)
        base += period
    return count


def local_length(shard: Shard, length: int, ways: int, index: int) -> int:
    """How many elements rank `index` holds."""
    return count_before(shard, length, ways, index, length)


def runs(shard: Shard, length: int, ways: int, index: int) -> Runs:
    """The positions that rank `index` holds. A split with no period gives exactly one range."""
    sections = shard.sections(length)
    if shard.period is None:
        return (_piece(*sections[0], ways, index),)
    pieces = [(period, *_piece(period, unit, ways, index)) for period, unit in sections]
    found = []
    base = 0
    while base < length:
        for period, start, stop in pieces:
            found.append((min(base + start, length), min(base + stop, length)))
            base += period
    return _merged(found)


def total(positions: Runs) -> int:
    """How many positions there are."""
    return sum(stop - start for start, stop in positions)


def compose(outer: Runs, inner: Runs) -> Runs:
    """The positions that `inner` selects by counting along `outer`."""
    if len(outer) == 1:
        return tuple((outer[0][0] + start, outer[0][0] + stop) for start, stop in inner)
    counted, base = [], 0
    for start, stop in outer:
        counted.append((base, base + stop - start))
        base += stop - start
    return _merged(
        [
            (outer[i][0] + start - counted[i][0], outer[i][0] + stop - counted[i][0])
            for i, start, stop in _overlaps(counted, inner)
        ]
    )


def locate(held: Runs, wanted: Runs) -> Runs:
    """The positions common to both, counted along `held`."""
    shifts, base = [], 0
    for start, stop in held:
        shifts.append(base - start)
        base += stop - start
    return _merged(
        [(start + shifts[i], stop + shifts[i]) for i, start, stop in _overlaps(held, wanted)]
    )


def _overlaps(
    first: Sequence[tuple[int, int]], second: Sequence[tuple[int, int]]
) -> list[tuple[int, int, int]]:
    """The (index into `first`, start, stop) of each range that lies in both."""
    found = []
    i = j = 0
    while i < len(first) and j < len(second):
        start, stop = max(first[i][0], second[j][0]), min(first[i][1], second[j][1])
        if start < stop:
            found.append((i, start, stop))
        if first[i][1] < second[j][1]:
            i += 1
        else:
            j += 1
    return found


def _merged(ranges: list[tuple[int, int]]) -> Runs:
    merged: list[tuple[int, int]] = []
    for start, stop in ranges:
        if merged and merged[-1][1] == start:
            merged[-1] = (merged[-1][0], stop)
        elif start < stop:
            merged.append((start, stop))
    return tuple(merged)


def unit_for(period: int, size: int, ways: int) -> int | None:
    """The smallest unit that gives the first rank `size` elements of a section, if there is one."""
    if chunk(period, 1, ways) == size:
        return 1
    common = gcd(period, size)
    small = [unit for unit in range(1, isqrt(common) + 1) if common % unit == 0]
    divisors = small + [common // unit for unit in reversed(small)]
    return next((unit for unit in divisors if chunk(period, unit, ways) == size), None)


def on_first_rank(shard: Shard, length: int, ways: int) -> bool:
    """Whether the first rank gets every element."""
    return all(chunk(period, unit, ways) == period for period, unit in shard.sections(length))


def canonical(shard: Shard, length: int, ways: int) -> Shard:
    """The one spelling of this split: the shortest pattern, with the smallest units."""
    if shard.is_plain:
        return shard
    sections = shard.sections(length)
    if not all(type(size) is int for section in sections for size in (length, *section)):
        return shard
    if ways == 1 or length == 0:
        return Shard(shard.dim)
    if on_first_rank(shard, length, ways):
        return Shard(shard.dim, unit=length)
    reduced: Sections = shortest_pattern(
        tuple(
            (period, unit_for(period, chunk(period, unit, ways), ways) or unit)
            for period, unit in sections
        )
    )
    if len(reduced) == 1 and reduced[0][0] == length:
        return Shard(shard.dim, unit=reduced[0][1])
    return Shard.of_sections(shard.dim, reduced)
