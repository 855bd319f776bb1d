"""From the groups of some layers' features to splits that give each group to one rank."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dtensor._layout.placement import Shard

_MOST_SECTIONS = 16


class _Stretch(NamedTuple):
    """The groups `start` to `stop` in turn, each with `unit` features."""

    start: int
    stop: int
    unit: int


def splits_for(layers: Sequence[Tensor]) -> list[Shard] | None:
    """A split of each vector of groups; None if they follow no pattern that `Shard` can state."""
    numbers: dict[int, int] = {}
    stretches = [_stretches(groups, numbers) for groups in layers]
    # Sections are dealt out one by one, so two that share a group must hold the same groups.
    cuts = sorted({edge for found in stretches for s in found for edge in (s.start, s.stop)})
    if len(cuts) > _MOST_SECTIONS or len(cuts) > len(numbers):
        return None
    splits = []
    for found in stretches:
        sections = tuple(
            ((stop - start) * stretch.unit, stretch.unit)
            for stretch in found
            for start, stop in itertools.pairwise(cuts)
            if stretch.start <= start and stop <= stretch.stop
        )
        split = Shard.of_sections(-1, sections) if sections[1:] else Shard(-1, unit=sections[0][1])
        if len(split.sections(0)) > _MOST_SECTIONS:
            return None
        splits.append(split)
    return splits


def _stretches(groups: Tensor, numbers: dict[int, int]) -> list[_Stretch]:
    """Groups are numbered in the order in which they first appear."""
    runs, lengths = groups.unique_consecutive(return_counts=True)
    order = [numbers.setdefault(group, len(numbers)) for group in runs.tolist()]
    ends = ((torch.tensor(order).diff() != 1) | (lengths.diff() != 0)).nonzero().flatten() + 1
    bounds = itertools.pairwise([0, *ends.tolist(), len(order)])
    return [
        _Stretch(order[start], order[stop - 1] + 1, int(lengths[start])) for start, stop in bounds
    ]
