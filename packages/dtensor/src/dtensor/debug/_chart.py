"""Which ranks hold which block of a tensor, as grids of bounded size. It needs only a layout."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dtensor._layout.layout import Layout
from dtensor._layout.placement import Partial, Shard
from dtensor._layout.split import count_before, local_length
from dtensor.debug._text import printable

# The most bands along a dimension, by how many dimensions are split.
_MOST_BANDS = {1: 64, 2: 16}
_MOST_LISTED = 8
LEFT_OUT = "..."


class Band(NamedTuple):
    """Neighbouring positions along one dimension that lie on the same ranks."""

    start: int
    stop: int
    owner: tuple[int, ...] | None
    """The index along each mesh dimension that splits this one; None for bands left out."""

    def __str__(self) -> str:
        return f"{self.start}:{self.stop}"


class Cell(NamedTuple):
    text: str
    color: int | None
    """The same for all cells of the same ranks; None where bands are left out."""


class Grid(NamedTuple):
    title: str
    rows: Sequence[Band]
    columns: Sequence[Band]
    cells: Sequence[Sequence[Cell]]

    @property
    def longest_text(self) -> int:
        texts = [*map(str, self.columns), *(cell.text for row in self.cells for cell in row)]
        return max(map(len, texts))

    def in_pieces(self, most: int) -> Iterator["Grid"]:
        """The same, as grids of about equal width and at most `most` columns."""
        width = math.ceil(len(self.columns) / math.ceil(len(self.columns) / most))
        for start in range(0, len(self.columns), width):
            part = slice(start, start + width)
            yield self._replace(columns=self.columns[part], cells=[r[part] for r in self.cells])


class Chart(NamedTuple):
    summary: list[str]
    dims: list[int]
    """The tensor dimensions of the rows and of the columns, as far as there are any."""
    grids: list[Grid]
    notes: list[str]
    is_partial: bool


def chart_of(layout: Layout) -> Chart:
    split = sorted({shard.dim for _, shard in layout.splits})
    whole = [dim for dim in reversed(range(layout.ndim)) if dim not in split]
    dims, outer = sorted([*split[-2:], *whole][:2]), split[:-2]
    reductions = dict.fromkeys(p.reduce_op for p in layout.placements if isinstance(p, Partial))
    chart = Chart(list(_summary(layout)), dims, [], list(_local_shapes(layout)), bool(reductions))
    if 0 in layout.shape:
        return chart
    most = _MOST_BANDS.get(len(split), _MOST_LISTED)
    bands = [_bands(layout, dim, most) for dim in range(layout.ndim)]
    rows, columns = [*(bands[dim] for dim in dims), *[[Band(0, 1, ())]] * 2][:2]
    splitting = [m for dim in (*outer, *dims) for m, _ in layout.splits_of(dim)]
    others = [m for m in range(layout.mesh.ndim) if m not in splitting]
    colors: dict[int, int] = {}

    def cell(*block: Band) -> Cell:
        if any(band.owner is None for band in block):
            return Cell(LEFT_OUT, None)
        indices = dict(zip(splitting, (i for b in block for i in b.owner or ()), strict=True))
        first = tuple(indices.get(m, 0) for m in range(layout.mesh.ndim))
        ranks = layout.mesh.ranks_along(first, others)
        text = spell_ranks(ranks) + (f" ({', '.join(reductions)})" if reductions else "")
        return Cell(text, colors.setdefault(ranks[0], len(colors)))

    layers = itertools.product(*(bands[dim] for dim in outer))
    for layer in itertools.islice(layers, _MOST_LISTED):
        title = ", ".join(f"dim {dim}: {band}" for dim, band in zip(outer, layer, strict=True))
        cells = [[cell(*layer, row, column) for column in columns] for row in rows]
        chart.grids.append(Grid(title, rows, columns, cells))
    if (more := math.prod(len(bands[dim]) for dim in outer) - len(chart.grids)) > 0:
        chart.notes.insert(0, f"{LEFT_OUT} and {more} more grids")
    return chart


def _bands(layout: Layout, dim: int, most: int) -> list[Band]:
    """All the bands of `dim`; or the first ones and the last, around one for those left out."""
    length, found = layout.shape[dim], [_band_at(layout, dim, 0)]
    while found[-1].stop < length and len(found) < most:
        found.append(_band_at(layout, dim, found[-1].stop))
    if found[-1].stop < length:
        last = _band_at(layout, dim, length - 1)
        found[-2:] = Band(found[-2].start, last.start, None), last
    return found


def _band_at(layout: Layout, dim: int, position: int) -> Band:
    """Found by counting, since a periodic split can have billions of ranges to list."""
    levels: list[tuple[Shard, int, int, int]] = []

    def held_before(stop: int) -> int:
        for level in levels:
            stop = count_before(*level, stop)
        return stop

    length = layout.shape[dim]
    for mesh_dim, shard in layout.splits_of(dim):
        ways, local = layout.mesh.shape[mesh_dim], held_before(position)
        for index in range(ways):
            level = (shard, length, ways, index)
            if count_before(*level, local + 1) > count_before(*level, local):
                break
        levels.append(level)
        length = local_length(*level)

    def skipped(stop: int) -> int:
        return stop - held_before(stop)

    # The number of positions on other ranks stays the same all along a band.
    stops, here = range(layout.shape[dim] + 1), skipped(position)
    start = bisect.bisect_left(stops, here, key=skipped)
    stop = bisect.bisect_right(stops, here, key=skipped) - 1
    return Band(start, stop, tuple(level[-1] for level in levels))


def _summary(layout: Layout) -> Iterator[str]:
    mesh, dtype = layout.mesh, str(layout.dtype).removeprefix("torch.")
    yield f"{dtype}{list(layout.shape)} on {mesh.device_type} {spell_ranks(mesh.ranks)}"
    names = [
        f"'{printable(mesh.mesh_dim_names[m])}'" if mesh.mesh_dim_names else str(m)
        for m in range(mesh.ndim)
    ]
    for m, placement in enumerate(layout.placements):
        remark = ", so each rank holds one term" if placement.is_partial() else ""
        if isinstance(placement, Shard):
            nested = [mesh_dim for mesh_dim, _ in layout.splits_of(placement.dim)]
            if place := nested.index(m):
                remark = f", within the parts of mesh dim {names[nested[place - 1]]}"
        yield f"mesh dim {names[m]} of size {mesh.shape[m]}: {placement!r}{remark}"


def _local_shapes(layout: Layout) -> Iterator[str]:
    holders = defaultdict(list)
    coordinates = itertools.product(*map(range, layout.mesh.shape))
    for rank, coordinate in zip(layout.mesh.ranks, coordinates, strict=True):
        holders[layout.local_shape(coordinate)].append(rank)
    for shape, ranks in itertools.islice(holders.items(), _MOST_LISTED):
        yield f"local shape {list(shape)}{' (empty)' if 0 in shape else ''}: {spell_ranks(ranks)}"
    if len(holders) > _MOST_LISTED:
        yield f"{LEFT_OUT} and {len(holders) - _MOST_LISTED} more local shapes"


def spell_ranks(ranks: Sequence[int]) -> str:
    """Such as "rank 3", "ranks 0-3, 8-11" or "ranks 0, 8, ..., 56"."""
    ranks = sorted(ranks)
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    step = ranks[1] - ranks[0]
    if len(ranks) > 4 and step > 1 and all(b - a == step for a, b in itertools.pairwise(ranks)):
        return f"ranks {ranks[0]}, {ranks[1]}, ..., {ranks[-1]}"
    runs: list[range] = []
    for rank in ranks:
        start = runs.pop().start if runs and runs[-1].stop == rank else rank
        runs.append(range(start, rank + 1))
    parts = [f"{r[0]}-{r[-1]}" if len(r) > 2 else ", ".join(map(str, r)) for r in runs]
    more = sum(map(len, runs[_MOST_LISTED:]))
    return f"ranks {', '.join(parts[:_MOST_LISTED])}" + (f" and {more} more" if more else "")
