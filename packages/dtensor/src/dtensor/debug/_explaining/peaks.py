"""Each rank's peak, from the lifetimes on this one: all ranks run the same operators."""

import itertools
import math
from collections.abc import Iterable, Sequence

from dtensor._layout.layout import Layout
from dtensor._layout.meshes import lifted
from dtensor._moves.buffers import most_kept
from dtensor.debug._explaining.lifetimes import Allocation, Use
from dtensor.debug._report import Peak
from funcol._internals import SMALLEST_KEPT_BYTES


def peak_by_rank(
    allocations: Sequence[Allocation], phases: Sequence[str], here: int, ranks: Iterable[int]
) -> dict[int, Peak]:
    """Only the accelerator's memory counts, if there is one."""
    types = {each.device_type for each in allocations} - {"cpu", "meta"} or {"cpu"}
    counted = [each for each in allocations if each.device_type in types]
    layouts = {each.layout: lifted(each.layout) for each in counted if each.layout is not None}

    def lengths_on(rank: int) -> tuple[int, ...]:
        return tuple(_length(layout, rank) for layout in layouts.values())

    own = dict(zip(layouts, lengths_on(here), strict=True))
    lengths, peaks = {rank: lengths_on(rank) for rank in ranks}, {}
    for alike in set(lengths.values()):
        theirs = dict(zip(layouts, alike, strict=True))
        peaks[alike] = _peak(counted, [_bytes(each, own, theirs) for each in counted], phases)
    return {rank: peaks[alike] for rank, alike in lengths.items()}


def _length(layout: Layout, rank: int) -> int:
    coordinate = layout.mesh.coordinate_of(rank)
    return 0 if coordinate is None else math.prod(layout.local_shape(coordinate))


def _bytes(allocation: Allocation, own: dict[Layout, int], theirs: dict[Layout, int]) -> int:
    if (layout := allocation.layout) is None or theirs[layout] == own[layout]:
        return allocation.bytes
    if own[layout]:  # A packed weight has fewer bytes than its dtype says.
        return allocation.bytes * theirs[layout] // own[layout]
    return theirs[layout] * layout.dtype.itemsize


def _peak(allocations: Sequence[Allocation], sizes: Sequence[int], phases: Sequence[str]) -> Peak:
    sized, length = list(zip(allocations, sizes, strict=True)), len(phases)
    held = {use.name.lower(): _series([x for x in sized if x[0].use is use], length) for use in Use}
    if reused := [(each, n) for each, n in sized if each.is_reused and n >= SMALLEST_KEPT_BYTES]:
        busy = _series(reused, length)
        kept = most_kept(max(busy), max(size for _, size in reused))
        held["other"] = [
            n + max(kept - used, 0) for n, used in zip(held["other"], busy, strict=True)
        ]
    totals = list(map(sum, zip(*held.values(), strict=True)))
    moment = totals.index(max(totals))
    return Peak(
        totals[moment],
        "backward" if phases[moment] == "recomputation" else phases[moment],
        {name: series[moment] for name, series in held.items()},
        {name: max(series) for name, series in held.items()},
    )


def _series(sized: Iterable[tuple[Allocation, int]], length: int) -> list[int]:
    """The bytes that are held at each operator."""
    changes = [0] * length
    for allocation, size in sized:
        changes[allocation.start] += size
        if allocation.end is not None and allocation.end + 1 < length:
            changes[allocation.end + 1] -= size
    return list(itertools.accumulate(changes))
