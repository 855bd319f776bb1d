"""Minima and maxima with their positions. Of equal values the first wins, and a NaN beats all."""

import math
from typing import Any

import torch
from torch import Tensor

from dtensor._moves.pieces import fill_with_identity
from dtensor._moves.share import Share
from dtensor._planning.call import Call
from dtensor._planning.declaring import rule
from dtensor._planning.signature import Signature
from dtensor._rules.reductions import reducing

aten = torch.ops.aten

_NOWHERE = torch.iinfo(torch.int64).max


@rule([aten.argmax, aten.max.dim], reduction="max")
@rule([aten.argmin, aten.min.dim], reduction="min")
def _extreme(call: Call, reduction: str) -> Signature | None:
    dims, with_values = call.dims(), len(call.results) == 2
    if call["self"].dtype == torch.bool and not with_values:
        return None  # The kernel refuses it, but neither the meta kernel nor `max` does.

    def select(share: Share, tensor: Tensor, *_: Any) -> Any:
        values, positions = _best_here(share, tensor, dims, reduction)
        best = share.all_reduce(values, reduction, *dims)
        positions = positions.masked_fill((values != best) & (values == values), _NOWHERE)
        return (best, positions) if with_values else positions

    reduce = (None, "min") if with_values else "min"
    return reducing(call, reduce=reduce, local=select, when=dims, communicates=True)


def _best_here(
    share: Share, tensor: Tensor, dims: tuple[int, ...], reduction: str
) -> tuple[Tensor, Tensor]:
    """This rank's extreme values over `dims`, and their global positions in row-major order."""
    if any(share.length(dim) == 0 for dim in dims):
        values = fill_with_identity(tensor.new_empty(share.shape), reduction)
        return values, tensor.new_full(share.shape, _NOWHERE, dtype=torch.int64)
    values, local = getattr(tensor.flatten(dims[0], dims[-1]), reduction)(dims[0])
    positions = torch.zeros_like(local)
    for dim in reversed(dims):
        stride = math.prod(share.size(inner) for inner in dims if inner > dim)
        positions += share.indices(dim, tensor.device)[local % share.length(dim)] * stride
        local = local // share.length(dim)
    return values.view(share.shape), positions.view(share.shape)
