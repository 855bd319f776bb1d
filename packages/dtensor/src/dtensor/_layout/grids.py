"""The arguments that describe a mesh: nested lists of ranks, names, and a device type."""

import math
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from dtensor._errors import ShardingError

# Both are far above any cluster. The first is also funcol's limit for a job.
MOST_RANKS, MOST_DIMENSIONS = 2**20, 32

# Spells a grid for an error, leaving out most of a large one.
_brief = reprlib.Repr()
_brief.maxlevel, _brief.maxlist, _brief.maxtuple = 3, 16, 16
brief = _brief.repr


class Flat(NamedTuple):
    ranks: tuple[int, ...]  # In row-major order.
    shape: tuple[int, ...]


def count_ranks(shape: Sequence[int]) -> int:
    """The number of ranks in a mesh of `shape`. Ask before making anything of that size."""
    is_listed = isinstance(shape, tuple | list)
    if is_listed and len(shape) > MOST_DIMENSIONS:
        raise ShardingError(
            f"A mesh has at most {MOST_DIMENSIONS} dimensions, and this one has more. Give it one "
            "for each kind of parallelism."
        )
    if not (is_listed and shape and all(type(size) is int and size > 0 for size in shape)):
        raise ShardingError(
            f"mesh_shape is {shape!r}. Give a tuple of positive sizes, such as (2,) or (2, 4)."
        )
    if (count := math.prod(shape)) > MOST_RANKS:
        raise ShardingError(
            f"A mesh has at most {MOST_RANKS:,} ranks, and this one has more. Give a smaller one."
        )
    return count


def nest(ranks: Iterable[int], shape: Sequence[int]) -> list[Any]:
    """`ranks` as nested lists of `shape`."""
    grid: list[Any] = list(ranks)
    for size in reversed(shape[1:]):
        grid = [grid[start : start + size] for start in range(0, len(grid), size)]
    return grid


def flatten(grid: Any) -> Flat:
    if isinstance(grid, Flat):
        return grid
    if hasattr(grid, "tolist") and (sizes := tuple(getattr(grid, "shape", ()))):
        if 0 in sizes:
            raise _malformed(grid)
        count_ranks(sizes)
    nested = grid.tolist() if hasattr(grid, "tolist") else grid
    level: list[Any] = [[nested]] if type(nested) is int else [nested]
    shape = []
    while (length := _length(level[0])) and all(_length(row) == length for row in level):
        shape.append(length)
        count_ranks(shape)
        level = [item for row in level for item in row]
    if not all(type(rank) is int for rank in level):
        raise _malformed(grid)
    return Flat(tuple(level), tuple(shape))


def _length(row: Any) -> int:
    if isinstance(row, range):
        return len(row[: MOST_RANKS + 1])  # `len` raises for a range that outgrows a word.
    return len(row) if isinstance(row, list | tuple) else 0


def _malformed(grid: Any) -> ShardingError:
    return ShardingError(f"A mesh is a rectangular, non-empty grid of ranks; got {brief(grid)}.")


def checked_names(names: Sequence[str] | None, ndim: int) -> tuple[str, ...] | None:
    if names is None:
        return None
    if isinstance(names, str) or not ndim == len(names) == len(set(names)):
        raise ShardingError(f"Expected a tuple of {ndim} distinct dimension names; got {names!r}.")
    return tuple(names)


def check_device_type(device_type: str) -> None:
    try:
        valid = torch.device(device_type).type == device_type
    except (RuntimeError, TypeError):
        valid = False
    if not valid:
        raise ShardingError(
            f"device_type is {device_type!r}. Give a type with no index, such as 'cpu' or 'cuda'."
        )


Line = tuple[str, Sequence[int]]
"""A dimension's name, and its ranks from the first one of the grid on."""


def regridded(
    ranks: Sequence[int], lines: Sequence[Line], former: Sequence[Line]
) -> tuple[Flat, tuple[str, ...]] | None:
    """`ranks` as a grid with these `lines`, and its names; None if there is no such grid.

    It keeps those of the `former` lines that cross them all, and has one more for what is left.
    """
    if (block := _spanning(ranks, [line for _, line in lines])) is None:
        return None
    covered, taken = set(block.ranks[1 : len(ranks) // block.shape[0]]), dict(lines)
    kept = [(name, line) for name, line in former if name not in taken and covered.isdisjoint(line)]
    # Outer dimensions come first, so that a parameter's placements keep their order.
    lines = sorted([*kept, *lines], key=lambda named: -ranks.index(named[1][-1]))
    if (grid := _spanning(ranks, [line for _, line in lines])) is None:
        return None
    names: list[str] = []
    for name in reversed(["others", *(name for name, _ in lines)]):
        names.insert(0, name if name not in names else f"{name}_{len(names)}")
    first = int(grid.shape[0] == 1)
    return Flat(grid.ranks, grid.shape[first:]), tuple(names[first:])


def _spanning(ranks: Sequence[int], lines: Sequence[Sequence[int]]) -> Flat | None:
    """`ranks` as a grid whose last dimensions run along `lines`; None if those overlap.

    Each line starts at the first rank, and the rest of the grid repeats its steps through `ranks`.
    The grid's first dimension counts how many such blocks it takes to hold them all.
    """
    places, block = {rank: place for place, rank in enumerate(ranks)}, [0]
    if len(ranks) % math.prod(map(len, lines)) or not places.keys() >= set().union(*lines):
        return None
    for line in lines:
        block = [start + places[rank] for start in block for rank in line]
    found: dict[int, None] = {}
    blocks = 0
    for start in range(len(ranks)):
        if start not in found:
            blocks += 1
            found.update((start + place, None) for place in block)
    if blocks * len(block) != len(ranks) or found.keys() != set(range(len(ranks))):
        return None
    return Flat(tuple(ranks[place] for place in found), (blocks, *map(len, lines)))
