"""Layer and RMS norm where the ranks divide the normalized features, as for a norm across heads.

Each direction sends one collective, of up to three numbers a row.
"""

import math
from typing import Any

import torch
from torch import Tensor

from dtensor._moves.share import Share
from dtensor._planning.call import Call
from dtensor._planning.signature import Signature, Term
from dtensor._rules.contiguous import on_contiguous
from dtensor._rules.dims import leading, numbered
from dtensor._rules.reductions import summation_dtype


def dividing_features(call: Call) -> Signature | None:
    """None unless the input is split along them, and has dtypes that the device's kernel takes."""
    tensor = call["input"]
    count = tensor.ndim - len(call["normalized_shape"])
    features = list(range(count, tensor.ndim))
    if not any(shard.dim >= count for _, shard in tensor.splits) or not _has_usual_dtypes(call):
        return None
    every, rows = numbered(tensor.ndim), leading(tensor.ndim, count)
    inputs: dict[str, list[Any]] = {"input": every, "grad_out": every, "mean": rows, "rstd": rows}
    inputs |= {"weight": features, "bias": features}
    is_forward = call.get("grad_out") is None

    def local(share: Share, *args: Any, **kwargs: Any) -> Any:
        if not share.is_divided(*features):
            return on_contiguous(share, *args, **kwargs)
        wide, given = summation_dtype(tensor.dtype), call.named(args, kwargs)
        given |= {name: x.to(wide) for name, x in given.items() if isinstance(x, Tensor)}
        results = (_forward if is_forward else _backward)(share, features, given)
        pairs = zip(results, call.results, strict=True)
        return tuple(x if x is None else x.to(like.dtype).contiguous() for x, like in pairs)

    options: dict[str, Any] = {"local": local, "when": features, "always": True}
    if is_forward:
        return Signature(inputs, [every, rows], reduce=None, communicates=True, **options)
    parameters: list[Term] = list(features)
    return Signature(inputs, [every, parameters], linear="grad_out", communicates=True, **options)


def _has_usual_dtypes(call: Call) -> bool:
    dtype = call["input"].dtype
    others = {call[name].dtype for name in ("weight", "bias") if call.get(name) is not None}
    allowed = {dtype, summation_dtype(dtype) if call.mesh.device_type == "cpu" else dtype}
    is_real = dtype.is_floating_point and dtype.itemsize > 1
    return is_real and len(others) < 2 and others <= allowed


def _mean(share: Share, terms: list[Tensor], dims: list[int]) -> Tensor:
    sums = torch.stack([term.sum(dims, keepdim=True) for term in terms])
    return share.all_reduce(sums, "sum", *dims) / math.prod(map(share.size, dims))


def _moments(share: Share, x: Tensor, dims: list[int]) -> tuple[Tensor, Tensor]:
    """The mean and the variance. Each rank measures from its own mean, so that nothing cancels."""
    length, size = (math.prod(map(count, dims)) for count in (share.length, share.size))
    own = x.sum(dims, keepdim=True) / torch.sym_max(length, 1)
    squares = (x - own).square().sum(dims, keepdim=True)
    row = torch.stack([own, squares / size, torch.full_like(own, length) / size])
    means, spreads, shares = share.all_gather(row[None], 0, *dims).unbind(1)
    # The first rank always has features. Equal means give exactly their value.
    mean = means[0] + (shares * (means - means[0])).sum(0)
    return mean, (spreads + (shares.sqrt() * (means - mean)).square()).sum(0)


def _forward(share: Share, dims: list[int], given: dict[str, Any]) -> list[Tensor | None]:
    x, means = given["input"], []
    if "bias" in given:
        mean, variance = _moments(share, x, dims)
        x, means = x - mean, [mean]
    else:
        (variance,) = _mean(share, [x.square()], dims)
    rstd = (variance + (torch.finfo(x.dtype).eps if given["eps"] is None else given["eps"])).rsqrt()
    y = x * rstd if given["weight"] is None else x * rstd * given["weight"]
    return [y if given.get("bias") is None else y + given["bias"], *means, rstd]


def _backward(share: Share, dims: list[int], given: dict[str, Any]) -> list[Tensor | None]:
    grad, is_centred = given["grad_out"], "mean" in given
    normed = (given["input"] - given["mean"] if is_centred else given["input"]) * given["rstd"]
    for_input, *for_parameters = given["output_mask"]
    of_input = None
    if for_input:
        scaled = grad if given["weight"] is None else grad * given["weight"]
        along, *offset = _mean(share, [scaled * normed, scaled][: 1 + is_centred], dims)
        of_input = (scaled - normed * along - sum(offset)) * given["rstd"]
    terms = zip(for_parameters, (grad * normed, grad), strict=False)
    shape = grad.shape[dims[0] :]
    return [of_input, *(term.sum_to_size(shape) if needed else None for needed, term in terms)]
