"""Operators that work element by element, with broadcasting."""

from typing import Any

import torch

from dtensor._layout.placement import REDUCTIONS
from dtensor._planning.call import Call
from dtensor._planning.declaring import rule
from dtensor._planning.record import ValueCheck
from dtensor._planning.signature import SEPARATE, Signature

aten = torch.ops.aten


def elementwise(call: Call, **options: Any) -> Signature:
    return Signature(["..."] * len(call.operands), ["..."], **options)


def pointwise(ops: Any, **options: Any) -> None:
    rule(ops, blind_to="all sizes", **options)(elementwise)


def _of_integers(call: Call) -> bool:
    return not any(x.dtype.is_floating_point or x.dtype.is_complex for x in call.results)


_BY_ZERO = ValueCheck("other", when=_of_integers)


pointwise(torch.Tag.pointwise)
pointwise([aten.complex, aten.polar, aten.hardswish, aten._prelu_kernel])
pointwise([aten.floor_divide, aten.remainder, aten.fmod], value_check=_BY_ZERO)

pointwise([aten.add, aten.sub], linear="self other", binding="Tensor")
pointwise(aten.rsub, linear="self other")
pointwise([aten.neg, aten._conj_physical, aten.deg2rad, aten.rad2deg], linear="self")
pointwise(aten.mul, linear=SEPARATE, binding="Tensor")
pointwise(aten.addcmul, linear=SEPARATE, added="self")
pointwise(aten.addcdiv, linear="self tensor1", divisor="tensor2")
pointwise(aten.lerp, linear="self end")
pointwise(aten.maximum, linear="self other", commutes="max")
pointwise(aten.minimum, linear="self other", commutes="min")

pointwise(aten.clone, linear="self", commutes=REDUCTIONS)
pointwise(aten.copy, linear="self src", commutes=REDUCTIONS, overwrites=True)
pointwise(aten.fill, overwrites=True)
pointwise(aten.where, linear="self other", commutes=REDUCTIONS)
pointwise(aten.zero, linear="self", commutes=REDUCTIONS, overwrites=True)

pointwise(
    [
        *(aten.gelu_backward, aten.silu_backward, aten.sigmoid_backward, aten.tanh_backward),
        *(aten.threshold_backward, aten.elu_backward, aten.leaky_relu_backward, aten.mish_backward),
        *(aten.hardtanh_backward, aten.hardsigmoid_backward, aten.hardswish_backward),
        *(aten.softplus_backward, aten.softshrink_backward, aten.native_dropout_backward),
    ],
    linear="grad_output",
)
pointwise(aten.hardshrink_backward, linear="grad_out")


pointwise([aten._add_relu, aten._standard_gamma_grad, aten._dirichlet_grad])
pointwise([aten._conj_copy, aten._neg_view_copy, aten._masked_scale], linear="self")


@rule(aten._to_copy, blind_to="all sizes")
def _converted(call: Call) -> Signature:
    # Autograd brings a CPU scalar's gradient home this way. Its CPU thread runs beside the
    # accelerator's, so a reduction left to it would come in another order on each rank.
    if call.mesh.device_type != "cpu" and getattr(call["device"], "type", None) == "cpu":
        return elementwise(call)
    return elementwise(call, linear="self", commutes=REDUCTIONS)


@rule(aten.masked_fill, blind_to="all sizes")
def _masked_fill(call: Call) -> Signature:
    # One plan serves every float, so only the integer 0 of backward passes is known to be zero.
    is_zero = type(call["value"]) is int and call["value"] == 0
    return elementwise(call, linear="self" if is_zero else "self value")


@rule(
    aten.div,
    divisor="other",
    methods=("__truediv__", "__itruediv__"),
    binding="Tensor",
    blind_to="all sizes",
    value_check=_BY_ZERO,
)
def _div(call: Call) -> Signature:
    return elementwise(call, linear=() if call.get("rounding_mode") else "self")
