"""Reductions. Over a sharded dimension they give a `Partial` result, with no communication."""

import math
from typing import Any

import torch
from torch import Tensor

from dtensor._moves.share import Share
from dtensor._planning.call import Call
from dtensor._planning.declaring import rule
from dtensor._planning.signature import Signature
from dtensor._rules.dims import numbered, reduced

aten = torch.ops.aten


def reducing(call: Call, dims: tuple[int, ...] | None = None, **options: Any) -> Signature:
    """The signature of a reduction of the first operand over `dims`, by default its `dim`."""
    ndim, dims = call.operands[0].ndim, call.dims() if dims is None else dims
    return Signature([numbered(ndim)], [reduced(ndim, dims, call.get("keepdim", False))], **options)


def summation_dtype(dtype: torch.dtype) -> torch.dtype:
    """What PyTorch adds up values of `dtype` in."""
    return torch.promote_types(dtype, torch.float32)


@rule(aten.sum, blind_to="all sizes")
def _sum(call: Call) -> Signature:
    return reducing(call, linear="self")


@rule(aten.mean, blind_to="all sizes")
def _mean(call: Call) -> Signature:
    dims, dtype = call.dims(), call.results[0].dtype
    count = math.prod(call["self"].shape[dim] for dim in dims)

    def mean(share: Share, tensor: Tensor, *_: Any, **__: Any) -> Tensor:
        total = tensor.to(dtype).sum(dims, dtype=summation_dtype(dtype))
        return (total / count).to(dtype).view(share.shape)

    return reducing(call, linear="self", local=mean, when=dims)


def _by(reduction: str, ops: list[Any]) -> None:
    @rule(ops, blind_to="all sizes")
    def signature(call: Call) -> Signature:
        return reducing(call, reduce=reduction, linear="self", commutes=reduction)


_by("product", [aten.prod])
_by("max", [aten.amax, aten.max.default])
_by("min", [aten.amin, aten.min.default])


rule([aten.nansum, aten.count_nonzero], blind_to="all sizes")(reducing)


@rule(aten.aminmax, blind_to="all sizes")
def _both_extremes(call: Call) -> Signature:
    return reducing(call, reduce=("min", "max"))


def _trace(share: Share, matrix: Tensor) -> Tensor:
    columns, held = share.locate("j", share.indices("i", matrix.device))
    return matrix.gather(1, columns[:, None]).masked_fill(~held[:, None], 0).sum()


rule(aten.trace, "i j ->", linear="self", local=_trace)


@rule([aten.any, aten.all, aten._is_any_true, aten._is_all_true], blind_to="all sizes")
def _truth(call: Call) -> Signature:
    # Here an empty list of dimensions means none of them.
    dims = () if call.get("dim") == [] else call.dims()
    reduction = "max" if call.op.overloadpacket in (aten.any, aten._is_any_true) else "min"
    return reducing(call, dims, reduce=reduction)
