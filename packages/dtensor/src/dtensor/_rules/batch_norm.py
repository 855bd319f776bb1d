"""Batch norm. By channel it needs no communication, nor does it in evaluation.

Training on a sharded batch adds up a few numbers a channel over the ranks. All variants run as
`native_batch_norm`, since the others keep a workspace whose size no rank could plan.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dtensor._layout.layout import Layout
from dtensor._moves.share import Share
from dtensor._planning.call import Call
from dtensor._planning.declaring import declare, rule
from dtensor._planning.signature import Dims, Signature
from dtensor._rules.dims import numbered
from dtensor._rules.normalization import statistics_dtype, with_parameter_gradients
from dtensor._rules.reductions import summation_dtype
from dtensor._rules.statistics import moments

aten = torch.ops.aten

_EVALUATING = [aten._native_batch_norm_legit_no_training, aten._batch_norm_no_update]
_FUNCTIONAL = [aten._native_batch_norm_legit_functional, aten._batch_norm_with_update_functional]
_UPDATING = [
    *(aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm),
    aten._native_batch_norm_legit,
]
_BACKWARD = [
    *(aten.native_batch_norm_backward, aten.batch_norm_backward),
    *(aten.cudnn_batch_norm_backward, aten.miopen_batch_norm_backward),
]
_SYNONYMS = {
    "epsilon": "eps",
    "exponential_average_factor": "momentum",
    "grad_output": "grad_out",
    "save_var": "save_invstd",
}
_CHANNEL = 1
_RUNNING = ("running_mean", "running_var")

declare(aten.batch_norm_update_stats, updates=_RUNNING)


def _trains(call: Call) -> bool:
    flags = [call.get(name) for name in ("training", "train", "update")]
    return False not in flags and call.op.overloadpacket not in _EVALUATING


def _named(call: Call, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    given = {_SYNONYMS.get(name, name): value for name, value in call.named(args, kwargs).items()}
    return {"running_mean": None, "running_var": None, "output_mask": [True] * 3} | given


def _with_statistics(call: Call, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
    saves = _trains(call) or call.mesh.device_type != "cpu"
    channels = call["input"].shape[_CHANNEL] if saves else 0
    saved = results[0].new_empty(channels, dtype=statistics_dtype(call))
    return results[0], saved, saved, *results[3:]


def _signature(call: Call, local: Any, *, is_forward: bool) -> Signature | None:
    shape = call["input"].shape
    if len(shape) < 2 or 0 in shape:
        return None
    others = _others(call["input"])
    spans_ranks = _trains(call) and any(
        shard.dim != _CHANNEL and operand.shape == shape
        for operand in call.operands
        for _, shard in operand.splits
    )
    images = numbered(len(shape), whole=others if _trains(call) and not spans_ranks else ())

    def dims(tensor: Any) -> Dims | None:
        if tensor is not None and tensor.shape == shape:
            return images
        if tensor is None or tensor.dtype == torch.uint8 or tensor.shape == (0,):
            return "_"
        return [_CHANNEL] if tensor.shape == (shape[_CHANNEL],) else None

    inputs = [found for found in map(dims, call.operands) if found is not None]
    if len(inputs) < len(call.operands):
        return None
    return Signature(
        inputs,
        [dims(result) or () for result in call.results],
        linear=() if is_forward else "grad_out grad_output",
        reduce=None if is_forward or spans_ranks else "sum",
        local=local,
        when=others if spans_ranks else None,
        communicates=spans_ranks,
    )


def _others(tensor: Tensor | Layout) -> list[int]:
    return [dim for dim in range(tensor.ndim) if dim != _CHANNEL]


def _train_together(share: Share, given: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    tensor, momentum, eps = given["input"], given["momentum"], given["eps"]
    count = math.prod(share.size(dim) for dim in _others(tensor))
    mean, squares = (x.flatten() for x in moments(share, tensor, _others(tensor)))
    for name, value in (("running_mean", mean), ("running_var", squares / (count - 1))):
        if (running := given[name]) is not None:
            running.copy_(running.to(value.dtype) * (1 - momentum) + value * momentum)
    variance = squares / count
    if tensor.numel() == 0:
        output = torch.empty_like(tensor)
    else:
        affine = [x if x is None else x.to(mean.dtype) for x in (given["weight"], given["bias"])]
        output = aten.native_batch_norm(tensor, *affine, mean, variance, False, 0.0, eps)[0]
    return output, mean, (variance + eps).rsqrt()


@rule(_UPDATING, corrected=_with_statistics, updates=_RUNNING)
@rule([aten._batch_norm_with_update, *_EVALUATING, *_FUNCTIONAL], corrected=_with_statistics)
def _forward(call: Call) -> Signature | None:
    trains, is_functional = _trains(call), call.op.overloadpacket in _FUNCTIONAL
    dtype = call.results[1].dtype

    def normalize(share: Share, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        given = _named(call, args, kwargs)
        if is_functional:
            given |= {name: given[name].clone() for name in _RUNNING}
        if trains and share.is_divided(*_others(given["input"])):
            output, *saved = _train_together(share, given)
        elif given["input"].numel() == 0 and not given["input"].is_cpu:
            mean, variance = (given[name].to(dtype, copy=True) for name in _RUNNING)
            output, *saved = given["input"].clone(), mean, (variance + given["eps"]).rsqrt()
        else:
            tensors = [given[name] for name in ("input", "weight", "bias", *_RUNNING)]
            output, *saved = aten.native_batch_norm(
                *tensors, trains, given["momentum"], given["eps"]
            )
        updated = [given[name] for name in _RUNNING] if is_functional else []
        workspace = [
            output.new_empty(shape or (), dtype=torch.uint8)
            for shape in share.shapes[3 : len(share.shapes) - len(updated)]
        ]
        return output, *(x.to(dtype) for x in saved), *workspace, *updated

    signature = _signature(call, normalize, is_forward=True)
    if not trains and (is_functional or call.mesh.device_type != "cpu"):
        # It returns the running statistics, which a rank with no samples must give too.
        return signature and replace(signature, when=_others(call["input"]), always=True)
    return signature


def _backward_together(share: Share, given: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    tensor, dims = given["input"], _others(given["input"])
    count, wide = math.prod(share.size(dim) for dim in dims), summation_dtype(tensor.dtype)

    def spread(vector: Tensor) -> Tensor:
        return vector.to(wide).view(-1, *[1] * (tensor.ndim - 2))

    grad, scale = given["grad_out"].to(wide), spread(given["save_invstd"])
    normalized = (tensor - spread(given["save_mean"])).mul_(scale)
    sums = torch.stack([(grad * normalized).sum(dims), grad.sum(dims)])
    of_weight, of_bias = share.all_reduce(sums, "sum", *dims)
    if given["weight"] is not None:
        scale = scale * spread(given["weight"])
    of_input = normalized.mul_(spread(of_weight / -count)).add_(grad).sub_(spread(of_bias / count))
    return of_input.mul_(scale), of_weight.clone(), of_bias.clone()


@rule(_BACKWARD, corrected=with_parameter_gradients)
def _backward(call: Call) -> Signature | None:
    trains, dtypes = _trains(call), [x and x.dtype for x in call.results]

    def backward(share: Share, *args: Any, **kwargs: Any) -> tuple[Tensor | None, ...]:
        given = _named(call, args, kwargs)
        if trains and share.is_divided(*_others(given["input"])):
            grads = _backward_together(share, given)
        else:
            names = ("grad_out", "input", "weight", *_RUNNING, "save_mean", "save_invstd")
            tensors = [given[name] for name in names]
            grads = aten.native_batch_norm_backward(
                *tensors, trains, given["eps"], given["output_mask"]
            )
        wanted = zip(grads, dtypes, given["output_mask"], strict=True)
        return tuple(grad.to(dtype) if needed else None for grad, dtype, needed in wanted)

    return _signature(call, backward, is_forward=False)
