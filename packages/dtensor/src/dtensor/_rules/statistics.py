"""Reductions that do something to a total: norms, variances and `logsumexp`.

No placement describes a pending root or logarithm, so the ranks add up their terms at once, in
collectives the size of the result.
"""

import math
from typing import Any

import torch
from torch import Tensor

from dtensor._moves.share import Share
from dtensor._planning.call import Call
from dtensor._planning.declaring import rule
from dtensor._planning.signature import Signature
from dtensor._planning.terms import HALVES
from dtensor._rules.reductions import reducing, summation_dtype

aten = torch.ops.aten

# The norms of these orders combine as they are, and so can stay pending.
_COMBINED_BY = {0: "sum", 1: "sum", math.inf: "max", -math.inf: "min"}


def moments(
    share: Share, tensor: Tensor, dims: list[int] | tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """The global mean over `dims`, and the sum of squared distances from it, with `dims` kept."""
    count = math.prod(share.size(dim) for dim in dims)
    total = tensor.sum(dims, keepdim=True, dtype=summation_dtype(tensor.dtype))
    guess = share.all_reduce(total / count, "sum", *dims)
    # Distances from a rounded mean do not cancel as raw squares would, and their own mean is
    # what the rounding lost.
    distances = tensor - guess
    squares = distances * distances.conj_physical()
    sums = torch.stack([distances.sum(dims, keepdim=True), squares.sum(dims, keepdim=True)])
    first, second = share.all_reduce(sums, "sum", *dims)
    lost = first / count
    mean = torch.where(guess.isfinite(), guess + lost, guess)
    return mean, (second - first * lost.conj_physical()).real.clamp_min(0)


def largest(share: Share, tensor: Tensor, dims: list[int] | tuple[int, ...]) -> Tensor:
    """The global maximum of a floating-point tensor over `dims`, which are kept."""
    if tensor.numel() == 0:
        here = tensor.sum(dims, keepdim=True).fill_(-math.inf)
    else:
        here = tensor.amax(dims, keepdim=True)
    return share.all_reduce(here, "max", *dims)


@rule([aten.var, aten.std, aten.var_mean, aten.std_mean])
def _spread(call: Call) -> Signature | None:
    if not (call["self"].dtype.is_floating_point or call["self"].dtype.is_complex):
        return None  # The kernel refuses it, but the meta kernel does not.
    dims, dtypes = call.dims(), [result.dtype for result in call.results]
    correction = 1 if call.get("correction") is None else call["correction"]
    freedom = math.prod(call["self"].shape[dim] for dim in dims) - correction
    if freedom <= 0 or 0 in call["self"].shape:
        return reducing(call, whole=dims)  # PyTorch's kernel warns of it.
    takes_root = call.op.overloadpacket in (aten.std, aten.std_mean)

    def spread(share: Share, tensor: Tensor, *_: Any, **__: Any) -> Any:
        mean, squares = moments(share, tensor, dims)
        variance = squares / freedom
        value = (variance.sqrt() if takes_root else variance).to(dtypes[0]).reshape(share.shape)
        return value if len(dtypes) == 1 else (value, mean.to(dtypes[1]).reshape(share.shape))

    return reducing(call, reduce=None, local=spread, when=dims, communicates=True)


@rule(aten.logsumexp)
def _logsumexp(call: Call) -> Signature:
    dims, dtype = call.dims(), call.results[0].dtype

    def logsumexp(share: Share, tensor: Tensor, *_: Any) -> Tensor:
        tensor = tensor.to(summation_dtype(dtype))
        shift = largest(share, tensor.real, dims).nan_to_num(0, 0, 0)
        total = share.all_reduce((tensor - shift).exp_().sum(dims, keepdim=True), "sum", *dims)
        return (total.log() + shift).to(dtype).reshape(share.shape)

    return reducing(call, reduce=None, local=logsumexp, when=dims, communicates=True)


def _norm_options(call: Call, dims: tuple[int, ...]) -> dict[str, Any]:
    order, dtype = call.get("ord", call.get("p")), call.results[0].dtype
    order = 2 if order is None else order
    if order in _COMBINED_BY:
        return {"reduce": _COMBINED_BY[order]}

    def norm(share: Share, *args: Any, **kwargs: Any) -> Tensor:
        given = call.named(args, kwargs)
        tensor = given["self"] - given["other"] if "other" in given else given["self"]
        wide = torch.promote_types(tensor.dtype, summation_dtype(dtype))
        if tensor.numel() == 0:
            powers = tensor.new_zeros(share.shape, dtype=summation_dtype(dtype))
        else:
            powers = torch.linalg.vector_norm(tensor, order, dims, dtype=wide).pow_(order)
        total = share.all_reduce(powers.reshape(share.shape), "sum", *dims)
        return total.pow(1 / order).to(dtype)

    return {"reduce": None, "local": norm, "when": dims, "communicates": True}


@rule([aten.linalg_vector_norm, aten.norm], accumulates=HALVES)
def _norm(call: Call) -> Signature:
    return reducing(call, **_norm_options(call, call.dims()))


@rule(aten.dist, accumulates=HALVES)
def _distance(call: Call) -> Signature:
    dims = tuple(range(max(operand.ndim for operand in call.operands)))
    inputs = [dims[len(dims) - operand.ndim :] for operand in call.operands]
    return Signature(inputs, [()], **_norm_options(call, dims))


if hasattr(aten, "linalg__powsum"):
    rule(aten.linalg__powsum)(reducing)
