"""Cutting a rank's part of the scores into tiles that a kernel can take, by global positions."""

import enum
from collections.abc import Iterator
from typing import NamedTuple

from dtensor._layout import split
from dtensor._layout.positions import Positions, Runs

# A rank's tokens are taken in this many pieces, so what is in flight is a small part of its own.
_PIECES = 4
# Below these a kernel's call takes longer than the work that smaller tiles would save.
_SHORTEST_PIECE = {True: 256, False: 2048}  # By whether the device is the CPU.
_STEPS_A_PIECE = 8


class Piece(NamedTuple):
    """Tokens that follow one another on their rank."""

    start: int
    """Where they begin among that rank's."""
    length: int
    runs: Runs
    """Their global positions."""

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.length)

    def cut(self, start: int, stop: int) -> "Piece":
        start, stop = min(start, self.length), min(stop, self.length)
        runs = split.compose(self.runs, ((start, stop),)) if start < stop else ()
        return piece_of(runs, self.start + start)

    def count_before(self, position: int) -> int:
        return sum(max(min(stop, position) - start, 0) for start, stop in self.runs)


class Sight(enum.Enum):
    """Which keys of a tile its queries see, apart from the call's mask."""

    ALL = enum.auto()
    TRIANGLE = enum.auto()
    """The tile is a square on the diagonal, as a kernel's `is_causal` takes it to be."""
    BY_POSITION = enum.auto()
    """Those that do not come after them, which takes a mask."""


class Tile(NamedTuple):
    queries: Piece
    keys: Piece
    sight: Sight


def piece_of(positions: Positions, start: int = 0) -> Piece:
    assert isinstance(positions, tuple), "a ring is planned only for sizes that are not symbolic"
    runs = tuple(run for run in positions if run[0] < run[1])
    return Piece(start, sum(stop - first for first, stop in runs), runs)


def pieces_of(ranks: list[Positions], is_cpu: bool) -> list[list[Piece]]:
    """Each rank's tokens, in equally many pieces. Some may be empty."""
    wholes = [piece_of(positions) for positions in ranks]
    longest = max(whole.length for whole in wholes)
    size = max(-(longest // -_PIECES), _SHORTEST_PIECE[is_cpu])
    return [[whole.cut(at, at + size) for at in range(0, longest, size)] for whole in wholes]


def tiles_of(queries: Piece, keys: Piece, is_causal: bool) -> Iterator[Tile]:
    """Tiles that hold each visible score once. Their keys count from the start of `keys`."""
    keys = keys._replace(start=0)
    if not (queries.length and keys.length):
        return
    if not is_causal or keys.runs[-1][1] <= queries.runs[0][0] + 1:
        yield Tile(queries, keys, Sight.ALL)
    elif queries.runs == keys.runs:
        yield Tile(queries, keys, Sight.TRIANGLE)
    elif keys.runs[0][0] >= queries.runs[-1][1]:
        return
    elif len(queries.runs) > _STEPS_A_PIECE:
        yield Tile(queries, keys, Sight.BY_POSITION)
    else:
        yield from _steps(queries, keys)


def _steps(queries: Piece, keys: Piece) -> Iterator[Tile]:
    """Each run of queries sees all keys before it, and some of those among it."""
    at = queries.start
    for start, stop in queries.runs:
        run = Piece(at, stop - start, ((start, stop),))
        before, seen = keys.count_before(start), keys.count_before(stop)
        if before:
            yield Tile(run, keys.cut(0, before), Sight.ALL)
        if seen > before:
            sight = Sight.TRIANGLE if seen - before == run.length else Sight.BY_POSITION
            yield Tile(run, keys.cut(before, seen), sight)
        at += run.length
