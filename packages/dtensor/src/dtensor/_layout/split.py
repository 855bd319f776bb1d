"""The arithmetic of one `Shard` on one dimension of `length` elements and `ways` ranks.

An inner split of a nested layout meets lengths that its period and unit do not divide, so these
functions accept a ragged last unit or run.
"""

from collections.abc import Iterable, Sequence
from math import gcd, inf, isqrt

from dtensor._layout.placement import Sections, Shard, shortest_pattern
from dtensor._layout.positions import Positions, Runs, as_range, is_listed, nested, repeating
from dtensor._layout.sizes import is_static, known, larger, simplest, smaller

_MOST_PERIODS = 256


def chunk(period: int, unit: int, ways: int) -> int:
    """How many elements of a section the first rank gets; no rank gets more."""
    if not is_static(period, unit):
        return _piece(period, unit, ways, 0)[1]
    return smaller((period + unit * ways - 1) // (unit * ways) * unit, period)


def _piece(period: int, unit: int, ways: int, index: int) -> tuple[int, int]:
    if type(period) is int and type(unit) is int:
        size = chunk(period, unit, ways)
        return smaller(size * index, period), smaller(size * (index + 1), period)
    return _bound(period, unit, ways, index), _bound(period, unit, ways, index + 1)


def _bound(period: int, unit: int, ways: int, index: int) -> int:
    """Where the piece of rank `index` starts, in the simplest terms: they end up in kernels."""
    if index in (0, ways):
        return simplest(period) if index else 0
    if not known(period % unit == 0):
        return smaller((period + unit * ways - 1) // (unit * ways) * unit * index, period)
    units = simplest(period // unit)
    dealt = (units + ways - 1) // ways * index
    return simplest((dealt if index == 1 else smaller(dealt, units)) * unit)


def count_before(shard: Shard, length: int, ways: int, index: int, position: int) -> int:
    """How many of the first `position` elements rank `index` holds."""
    sections = shard.sections(length)
    if shard.period is None:
        start, stop = _piece(*sections[0], ways, index)
        if position is length:
            return stop - start
        return smaller(stop, position) - smaller(start, position)
    whole = sum(period for period, _ in sections)
    repeats, rest = simplest(position // whole), simplest(position % whole)
    count = base = 0
    for period, unit in sections:
        start, stop = _piece(period, unit, ways, index)
        count += repeats * (stop - start)
        if not known(rest == 0):
            count += smaller(base + stop, rest) - smaller(base + start, rest)
        base += period
    return count


def local_length(shard: Shard, length: int, ways: int, index: int) -> int:
    """How many elements rank `index` holds."""
    if shard.period is None and type(length) is int and type(unit := shard.unit) is int:
        size = -(-length // (unit * ways)) * unit
        return max(min(size, length - size * index), 0)
    return simplest(count_before(shard, length, ways, index, length))


def local_lengths(shard: Shard, length: int, ways: int) -> list[int]:
    """The `local_length` of each rank in turn. Repeats may be left out."""
    if shard.period is None and type(length) is int and type(unit := shard.unit) is int:
        full = length // max(chunk(length, unit, ways), 1)
        ranks: Iterable[int] = sorted({0, min(full, ways - 1), ways - 1})
    else:
        ranks = range(ways)
    found = [local_length(shard, length, ways, index) for index in ranks]
    return list(dict.fromkeys(found)) if is_static(*found) else found


def dealt(shard: Shard, length: int, ways: int, index: int) -> Positions:
    """`runs`, or a formula for them where they are many."""
    return runs(shard, length, ways, index, _MOST_PERIODS)


def runs(shard: Shard, length: int, ways: int, index: int, most: float = inf) -> Positions:
    """The positions that rank `index` holds. A split with no period gives exactly one range."""
    length = simplest(length)
    sections = shard.sections(length)
    if shard.period is None:
        return (_piece(*sections[0], ways, index),)
    pattern, whole = [], 0
    for period, unit in sections:
        start, stop = _piece(period, unit, ways, index)
        pattern.append((whole + start, whole + stop))
        whole += period
    if not is_static(length, whole) or not is_listed(tuple(pattern)) or length > most * whole:
        return repeating(tuple(pattern), whole, local_length(shard, length, ways, index))
    return _merged(
        [
            (min(base + start, length), min(base + stop, length))
            for base in range(0, length, whole)
            for start, stop in pattern
        ]
    )


def compose(outer: Positions, inner: Positions) -> Positions:
    """The positions that `inner` selects by counting along `outer`."""
    if outer and (bounds := as_range(outer)) is not None:
        if known(bounds[0] == 0):
            return inner
        if isinstance(inner, tuple):
            return tuple((bounds[0] + start, bounds[0] + stop) for start, stop in inner)
    if not (is_listed(outer) and is_listed(inner)):
        return nested(outer, inner)
    assert isinstance(outer, tuple), "listed positions are ranges"
    assert isinstance(inner, tuple), "listed positions are ranges"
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


def locate(held: Positions, wanted: Positions) -> Runs:
    """The positions common to both, counted along `held`. Symbolic ones must be one range each."""
    assert isinstance(held, tuple), "a formula cannot be intersected"
    assert isinstance(wanted, tuple), "a formula cannot be intersected"
    if not (is_listed(held) and is_listed(wanted)):
        ((first, last),), (bounds,) = held, wanted
        start, stop = (smaller(larger(bound, first), last) - first for bound in bounds)
        return ((start, stop),)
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
    period, size = simplest(period), simplest(size)
    if not is_static(period, size):
        return None
    common = gcd(period, size)
    small = [unit for unit in range(1, isqrt(common) + 1) if common % unit == 0]
    divisors = small + [common // unit for unit in reversed(small)]
    return next((unit for unit in divisors if chunk(period, unit, ways) == size), None)


def on_first_rank(shard: Shard, length: int, ways: int) -> bool:
    """Whether the first rank gets every element."""
    return ways == 1 or all(period <= unit for period, unit in shard.sections(length))


def coincide(first: Shard, second: Shard, length: int, ways: int, may_guard: bool) -> bool:
    """Whether two canonical splits deal alike. For symbolic sizes, only a guard may tell."""
    if first.dim != second.dim or first.period is not None or second.period is not None:
        return first == second
    (one,), (other,) = first.sections(length), second.sections(length)
    if is_static(*one, *other):
        return first == second
    if known(one[1] == other[1]):
        return True
    return may_guard and bool(chunk(*one, ways) == chunk(*other, ways))


def canonical(shard: Shard, length: int, ways: int) -> Shard:
    """The one spelling of this split: the shortest pattern, with the smallest units."""
    if shard.is_plain:
        return shard
    length = simplest(length)
    sections = [(simplest(period), simplest(unit)) for period, unit in shard.sections(length)]
    if ways == 1 or known(length == 0):
        return Shard(shard.dim)
    if all(known(period <= unit) for period, unit in sections):
        return Shard(shard.dim, unit=length)
    reduced: Sections = shortest_pattern(
        tuple((period, _smallest_unit(period, unit, ways)) for period, unit in sections)
    )
    if len(reduced) == 1 and known(reduced[0][0] == length):
        return Shard(shard.dim, unit=reduced[0][1])
    return Shard.of_sections(shard.dim, reduced)


def _smallest_unit(period: int, unit: int, ways: int) -> int:
    if is_static(period, unit):
        return unit_for(period, chunk(period, unit, ways), ways) or unit
    return 1 if known(period % (unit * ways) == 0) else unit
