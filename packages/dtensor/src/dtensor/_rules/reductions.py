"""Reductions. Over a sharded dimension they give a `Partial` result, with no communication."""

import math
from typing import Any

import torch
from torch import Tensor

from dtensor._moves.share import Share
from dtensor._planning.call import Call
from dtensor._planning.declaring import rule
from dtensor._planning.signature import Signature
from dtensor._planning.terms import HALVES
from dtensor._rules.dims import numbered, reduced

aten = torch.ops.aten


def reducing(call: Call, dims: tuple[int, ...] | None = None, **options: Any) -> Signature:
    """The signature of a reduction of the first operand over `dims`, by default its `dim`."""
    ndim, dims = call.operands[0].ndim, call.dims() if dims is None else dims
    return Signature([numbered(ndim)], [reduced(ndim, dims, call.get("keepdim", False))], **options)


def summation_dtype(dtype: torch.dtype) -> torch.dtype:
    """What PyTorch adds up values of `dtype` in."""
    return torch.promote_types(dtype, torch.float32)


def _reduction(ops: Any, **options: Any) -> None:
    rule(ops, blind_to="all sizes", **options)(reducing)


_reduction(aten.sum, linear="self", accumulates=HALVES, binding="dim_IntList")
_reduction(aten.nansum, accumulates=HALVES)
_reduction(aten.count_nonzero)
_reduction(aten.prod, reduce="product", linear="self", commutes="product", accumulates=HALVES)
_reduction([aten.amax, aten.max.default], reduce="max", linear="self", commutes="max")
_reduction([aten.amin, aten.min.default], reduce="min", linear="self", commutes="min")
_reduction(aten.aminmax, reduce=("min", "max"))


@rule(aten.mean, blind_to="all sizes", accumulates=HALVES, binding="dim")
def _mean(call: Call) -> Signature:
    dims, dtype = call.dims(), call.results[0].dtype
    count = math.prod(call["self"].shape[dim] for dim in dims)

    def mean(share: Share, tensor: Tensor, *_: Any, **__: Any) -> Tensor:
        total = tensor.to(dtype).sum(dims, dtype=summation_dtype(dtype))
        return (total / count).to(dtype).view(share.shape)

    return reducing(call, linear="self", local=mean, when=dims)


def _trace(share: Share, matrix: Tensor) -> Tensor:
    columns, held = share.locate("j", share.indices("i", matrix.device))
    return matrix.gather(1, columns[:, None]).masked_fill(~held[:, None], 0).sum()


rule(aten.trace, "i j ->", linear="self", local=_trace, accumulates=HALVES)


@rule([aten.any, aten._is_any_true], reduce="max", blind_to="all sizes")
@rule([aten.all, aten._is_all_true], reduce="min", blind_to="all sizes")
def _truth(call: Call, reduce: str) -> Signature:
    # Here an empty list of dimensions means none of them.
    return reducing(call, () if call.get("dim") == [] else call.dims(), reduce=reduce)
