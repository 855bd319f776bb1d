"""Convolution: by batch `b`, by group `g`, and by a group's input or output channels, `i` and `o`.

A window may cross any cut, so the spatial dimensions stay whole.
"""

from typing import Any

import torch
from torch import Tensor

from dtensor._moves.share import Share
from dtensor._planning.call import Call
from dtensor._planning.declaring import rule
from dtensor._planning.signature import SEPARATE, Dims, Factor, Signature
from dtensor._planning.terms import FLOAT16

aten = torch.ops.aten


def _signature(call: Call, results: str, **options: Any) -> Signature | None:
    """`results` names the arguments that they are shaped like. None if the operands do not fit."""
    images, weight, bias, groups = call["input"], call["weight"], call.get("bias"), call["groups"]
    first, second = ("i", "o") if call["transposed"] else ("o", "i")
    sizes: dict[Factor, int] = {"g": groups, first: weight.shape[0] // groups}
    sizes[second] = weight.shape[1]
    if images.shape[1] != groups * sizes["i"] or (bias and bias.shape != (groups * sizes["o"],)):
        return None
    spatial = [None] * (weight.ndim - 2)
    dims: dict[str, Dims] = {
        "input": ["b", ("g", "i"), *spatial],
        "weight": [("g", first), second, *spatial],
        "bias": "(g o)",
        "grad_output": ["b", ("g", "o"), *spatial],
    }
    outputs = [dims[name] for name in results.split()]
    return Signature(dims, outputs, sizes=sizes, arguments=_own_groups, **options)


def _own_groups(share: Share) -> dict[str, int]:
    return {"groups": share.length("g")}


def _convolve(share: Share, images: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Any:
    if share.length("i") > 0:
        return share.op(images, weight, bias, *rest)
    output = images.new_zeros(share.shape)
    return output if bias is None else output.add_(bias.view(-1, *[1] * (images.ndim - 2)))


@rule(aten.convolution, needs_one_dtype=True, accumulates=FLOAT16)
@rule(aten._convolution, needs_one_dtype=True)
def _forward(call: Call) -> Signature | None:
    return _signature(call, "grad_output", linear=SEPARATE, added="bias", local=_convolve, when="i")


def _differentiate(share: Share, grad: Tensor, images: Tensor, weight: Tensor, *rest: Any) -> Any:
    of_images, of_weight, of_bias = share.op(grad, images, weight, [grad.size(1)], *rest[1:])
    if of_bias is not None and not share.is_first("i"):
        of_bias = torch.zeros_like(of_bias)  # Every rank computes all of it, but it counts once.
    return of_images, of_weight, of_bias


@rule(aten.convolution_backward, needs_one_dtype=True, accumulates=FLOAT16)
def _backward(call: Call) -> Signature | None:
    return _signature(call, "input weight bias", linear="grad_output", local=_differentiate)


rule(aten.conv_tbc, "_ b _, _ _ o, o -> _ b o")
