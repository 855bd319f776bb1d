"""Positions along a dimension: ranges, or a formula where their number is symbolic."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import final

import torch
from torch import Tensor

from dtensor._layout.sizes import is_static, larger

Runs = tuple[tuple[int, int], ...]
"""Ascending, disjoint (start, stop) ranges of positions along a dimension."""


@final
@dataclass(frozen=True)
class Formula:
    """`count` positions, which `compute` works out on a device."""

    count: int
    compute: Callable[[torch.device], Tensor]


Positions = Runs | Formula


def total(positions: Positions) -> int:
    """How many positions there are."""
    if isinstance(positions, Formula):
        return positions.count
    return sum(stop - start for start, stop in positions)


def is_listed(positions: Positions) -> bool:
    """Whether these are ranges with no symbolic bound."""
    return not isinstance(positions, Formula) and all(is_static(*run) for run in positions)


def as_range(positions: Positions) -> tuple[int, int] | None:
    """The start and stop of `positions`, if they are one range."""
    if isinstance(positions, Formula) or len(positions) > 1:
        return None
    return positions[0] if positions else (0, 0)


def indices(positions: Positions, device: torch.device) -> Tensor:
    """The positions, one by one."""
    if isinstance(positions, Formula):
        return positions.compute(device)
    if (bounds := as_range(positions)) is not None:
        return torch.arange(*bounds, device=device)
    count = total(positions)
    starts, stops = torch.tensor(positions, device=device).unbind(1)
    lengths = stops - starts
    shifts = (stops - lengths.cumsum(0)).repeat_interleave(lengths, output_size=count)
    return torch.arange(count, device=device) + shifts


def repeating(pattern: Runs, period: int, count: int) -> Formula:
    """The first `count` positions of `pattern`, which starts again every `period` elements."""

    def compute(device: torch.device) -> Tensor:
        places, length = torch.arange(count, device=device), larger(total(pattern), 1)
        rest = places % length
        found = places // length * period + rest + pattern[0][0]
        for index in range(1, len(pattern)):
            gap = pattern[index][0] - pattern[index - 1][1]
            found = found + (rest >= total(pattern[:index])) * gap
        return found

    return Formula(count, compute)


def nested(outer: Positions, inner: Positions) -> Formula:
    """The positions that `inner` selects by counting along `outer`."""
    return Formula(total(inner), lambda device: indices(outer, device)[indices(inner, device)])


def chained(parts: Sequence[Positions]) -> Formula:
    """The positions of each of `parts` in turn."""
    count = sum(map(total, parts))
    return Formula(count, lambda device: torch.cat([indices(part, device) for part in parts]))
