"""Positions along a dimension: ranges, or a formula where their number is symbolic."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import final

import torch
from torch import Tensor

from dtensor._layout.sizes import is_static, larger

Runs = tuple[tuple[int, int], ...]
"""Disjoint (start, stop) ranges of positions along a dimension. Those of one part ascend."""

_WIDEST_PATTERN = 16  # In runs. A wider one is not recognised, and takes more kernels.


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
    if not is_listed(positions):
        return torch.cat([torch.arange(*run, device=device) for run in positions])
    # A list of them would have to be copied to an accelerator, and the host would wait for that.
    parts = []
    for pattern, period, repeats in _repetitions(positions):
        once = torch.cat([torch.arange(*run, device=device) for run in pattern])
        shifts = torch.arange(repeats, device=device) * period
        parts.append((shifts.unsqueeze(1) + once).flatten())
    return torch.cat(parts) if len(parts) > 1 else parts[0]


@functools.lru_cache(maxsize=256)
def _repetitions(runs: Runs) -> list[tuple[Runs, int, int]]:
    """`runs` as stretches that each repeat a pattern: that pattern, its period, and how often."""

    def stretch(first: int, width: int) -> tuple[Runs, int, int]:
        end = first + width
        period = runs[end][0] - runs[first][0] if end < len(runs) else 0
        while end < len(runs) and runs[end] == tuple(at + period for at in runs[end - width]):
            end += 1
        return runs[first : first + width], period, (end - first) // width

    found, first = [], 0
    while first < len(runs):
        widths = range(1, min(_WIDEST_PATTERN, len(runs) - first) + 1)
        # The best is the one that covers the most runs beyond its own pattern.
        best = max((stretch(first, w) for w in widths), key=lambda s: len(s[0]) * (s[2] - 1))
        found.append(best)
        first += len(best[0]) * best[2]
    return found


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
