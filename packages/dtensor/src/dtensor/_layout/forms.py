"""What is left of a layout when its sizes are left open, as the key of a family of plans."""

from collections.abc import Sequence
from typing import Any

from dtensor._layout.layout import Layout, lengths_left


def outline(shape: Sequence[int], stride: Sequence[int]) -> tuple[int, ...]:
    """Which sizes are 0 or 1, and how the strides compare with 0 and with each other."""
    steps = sorted({0, *stride})
    return (*[size if size < 2 else 2 for size in shape], *map(steps.index, stride))


def form_of(layout: Layout) -> tuple[Any, ...]:
    """A rank with no part takes a way of its own, so such a layout keeps its split sizes."""
    if layout.form is None:
        kept = () if fills_ranks(layout) else [layout.shape[s.dim] for _, s in layout.splits]
        layout.form = (layout.arrangement, outline(layout.shape, layout.stride), *kept)
    return layout.form


def fills_ranks(layout: Layout) -> bool:
    """Whether each rank holds some of every dimension that is split."""
    shape, splits, ways = layout.shape, layout.splits, layout.mesh.shape
    if len(splits) == 1 and (shard := splits[0][1]).is_plain:
        size, count = shape[shard.dim], ways[splits[0][0]]
        return -(-size // count) * (count - 1) < size
    return all(0 not in lengths_left(splits, s.dim, shape[s.dim], ways) for _, s in splits)
