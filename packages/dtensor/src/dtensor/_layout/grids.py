"""The arguments that describe a mesh: nested lists of ranks, names, and a device type."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from dtensor._errors import ShardingError


def nest(ranks: Iterable[int], shape: Sequence[int]) -> list[Any]:
    """`ranks` as nested lists of `shape`."""
    grid: list[Any] = list(ranks)
    for size in reversed(shape[1:]):
        grid = [grid[start : start + size] for start in range(0, len(grid), size)]
    return grid


def flatten(grid: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The ranks of `grid` in row-major order, and its shape."""
    nested = grid.tolist() if hasattr(grid, "tolist") else grid
    level: list[Any] = [[nested]] if type(nested) is int else [nested]
    shape = []
    while all(
        isinstance(row, list | tuple | range) and 0 < len(row) == len(level[0]) for row in level
    ):
        shape.append(len(level[0]))
        level = [item for row in level for item in row]
    if not all(type(rank) is int for rank in level):
        raise ShardingError(f"A mesh is a rectangular, non-empty grid of ranks; got {grid!r}.")
    return tuple(level), tuple(shape)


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
