"""Softmax and its logarithm. Along a sharded dimension the ranks exchange one number a row."""

import math
from typing import Any

import torch
from torch import Tensor

from dtensor._moves.share import Share
from dtensor._planning.call import Call
from dtensor._planning.declaring import rule
from dtensor._planning.signature import Signature
from dtensor._rules.dims import along
from dtensor._rules.reductions import summation_dtype
from dtensor._rules.statistics import largest

aten = torch.ops.aten


def _along_rows(call: Call, local: Any, **options: Any) -> Signature | None:
    first = call.operands[0]
    # The meta kernels accept integers, and operands that only broadcast.
    if not call.results[0].dtype.is_floating_point or call.operands[-1].shape != first.shape:
        return None
    return along(call, whole=(), local=local, when=[call.dim()], communicates=True, **options)


@rule([aten._softmax, aten._safe_softmax, aten._log_softmax], blind_to="all sizes")
def _forward(call: Call) -> Signature | None:
    dim, dtype, op = call.dim(), call.results[0].dtype, call.op.overloadpacket

    def softmax(share: Share, tensor: Tensor, *_: Any, **__: Any) -> Tensor:
        tensor = tensor.to(dtype).to(summation_dtype(dtype)).contiguous()
        top = largest(share, tensor, [dim])
        shifted = tensor - top
        powers = shifted.exp() if op is aten._log_softmax else shifted.exp_()
        total = share.all_reduce(powers.sum(dim, keepdim=True), "sum", dim)
        result = shifted.sub_(total.log()) if op is aten._log_softmax else powers.div_(total)
        if op is aten._safe_softmax:
            result.masked_fill_(top == -math.inf, 0)
        return result.to(dtype)

    if op is not aten._safe_softmax and not call["self"].dtype.is_floating_point:
        return None
    return _along_rows(call, softmax)


@rule([aten._softmax_backward_data, aten._log_softmax_backward_data], blind_to="all sizes")
def _backward(call: Call) -> Signature | None:
    dim, dtype = call.dim(), call.results[0].dtype
    of_logarithm = call.op.overloadpacket is aten._log_softmax_backward_data

    def backward(share: Share, grad: Tensor, output: Tensor, *_: Any) -> Tensor:
        grad, output = grad.to(summation_dtype(dtype)), output.to(summation_dtype(dtype))
        terms, weights = (grad, output.exp()) if of_logarithm else (grad * output, output)
        total = share.all_reduce(terms.sum(dim, keepdim=True), "sum", dim)
        return terms.addcmul(weights, total, value=-1).to(dtype).contiguous()

    if not all(operand.dtype.is_floating_point for operand in call.operands):
        return None
    return _along_rows(call, backward, linear="grad_output")
