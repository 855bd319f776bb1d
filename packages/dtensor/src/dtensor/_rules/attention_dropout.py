"""Fused attention with dropout, which draws an element's number by its batch and head index.

To get one device's mask, a rank runs the whole call with zeros in place of the other ranks' batches
and heads. Those do not affect its own, and add nothing to a gradient. Nothing is sent.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dtensor._layout.layout import Layout
from dtensor._layout.positions import Formula, Positions
from dtensor._moves.pieces import blank, put, take
from dtensor._moves.share import Share
from dtensor._planning.call import Call
from dtensor._planning.signature import Dims


def widened(
    kernel: Callable[..., Sequence[Any]],
    call: Call,
    inputs: Sequence[Dims],
    outputs: Sequence[Dims],
    share: Share,
    /,
    *args: Any,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """This rank's part of what the local function `kernel` gives for the whole call."""
    given = call.named(args, kwargs)
    for slot, layout, dims in zip(call.slots, call.operands, inputs, strict=True):
        if own := _held(share, layout, dims):
            local = given[slot.name]
            # The backward kernels count on the order that `out` has in memory.
            given[slot.name] = blank(local, layout.shape, layout.stride).zero_()
            put(given[slot.name], own, local)
    results = list(kernel(share, **given))
    for index, (layout, dims) in enumerate(zip(call.results, outputs, strict=True)):
        if isinstance(results[index], Tensor) and (own := _held(share, layout, dims)):
            part = take(results[index], own)
            results[index] = blank(part, part.shape, layout.stride).copy_(part)
    return tuple(results)


def _held(share: Share, layout: Layout, dims: Dims) -> Mapping[int, Positions]:
    """This rank's positions along each dimension that is divided, and not broadcast."""
    held: dict[int, Positions] = {}
    for dim, term in enumerate(dims):
        if isinstance(term, tuple):
            size = share.size("g") * share.size("r")
            if share.is_divided("g", "r") and layout.shape[dim] == size:
                held[dim] = _query_heads(share)
        elif isinstance(term, str) and term in share.divided:
            is_broadcast = layout.shape[dim] != share.size(term)
            held |= {} if is_broadcast else {dim: share.positions(term)}
    return held


def _query_heads(share: Share) -> Formula:
    def compute(device: torch.device) -> Tensor:
        firsts = share.indices("g", device) * share.size("r")
        return (firsts[:, None] + share.indices("r", device)).flatten()

    return Formula(share.length("g") * share.length("r"), compute)
