"""Layer, RMS, group and weight norm. Only the first two divide what one statistic covers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dtensor._moves.share import Share
from dtensor._planning.call import Call
from dtensor._planning.declaring import rule
from dtensor._planning.signature import Dims, Signature, Term
from dtensor._planning.terms import FLOAT16
from dtensor._rules.contiguous import on_contiguous
from dtensor._rules.dims import along, leading
from dtensor._rules.reductions import summation_dtype
from dtensor._rules.split_features import dividing_features

aten = torch.ops.aten


def parameter_dtype(call: Call) -> torch.dtype:
    """The dtype of the parameters, which may be wider than that of a half-precision input."""
    names = ("weight", "bias", "running_mean", "save_mean", "mean", "input")
    dtype: torch.dtype = next(call[name].dtype for name in names if call.get(name) is not None)
    return dtype


def statistics_dtype(call: Call) -> torch.dtype:
    """What the device's kernel saves its mean and deviation in."""
    if call.mesh.device_type == "cpu":
        return parameter_dtype(call)
    dtype: torch.dtype = call["input"].dtype
    return dtype if call.op.overloadpacket is aten.native_group_norm else summation_dtype(dtype)


def _with_statistics(call: Call, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return results[0], *(result.to(statistics_dtype(call)) for result in results[1:])


def with_parameter_gradients(call: Call, results: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """The meta results of a backward operator, in the dtypes of what they are gradients of."""
    dtypes = (call["input"].dtype, parameter_dtype(call), parameter_dtype(call))
    return tuple(x if x is None else x.to(dtype) for x, dtype in zip(results, dtypes, strict=True))


@rule(aten.native_layer_norm, corrected=_with_statistics)
@rule(aten.native_layer_norm_backward, corrected=with_parameter_gradients, accumulates=FLOAT16)
@rule([aten._fused_rms_norm.default, aten._fused_rms_norm_backward])
def _over_last_dims(call: Call) -> Signature:
    if (signature := dividing_features(call)) is not None:
        return signature
    count = call["input"].ndim - len(call["normalized_shape"])
    inputs = [
        leading(operand.ndim, 0 if slot.name in ("weight", "bias") else count)
        for slot, operand in zip(call.slots, call.operands, strict=True)
    ]
    rows = leading(call["input"].ndim, count)
    if call.get("grad_out") is None:
        return Signature(inputs, [rows])
    parameters = [None] * len(call["normalized_shape"])
    return Signature(inputs, [rows, parameters], linear="grad_out", local=on_contiguous)


@rule(aten.native_group_norm, corrected=_with_statistics)
@rule(aten.native_group_norm_backward, corrected=with_parameter_gradients, accumulates=FLOAT16)
def _over_groups(call: Call) -> Signature | None:
    if tuple(call["input"].shape[:2]) != (call["N"], call["C"]):
        return None
    images: list[Term] = ["b", ("g", "r"), *[None] * (call["input"].ndim - 2)]
    inputs: dict[str, Dims] = {"input": images, "grad_out": images, "mean": "b g", "rstd": "b g"}
    inputs |= {"weight": "(g r)", "bias": "(g r)"}
    is_forward = call.get("grad_out") is None

    def sizes(share: Share) -> dict[str, int]:
        groups = share.length("g")
        return {"N": share.length("b"), "C": groups * share.size("r"), "group": groups}

    return Signature(
        inputs,
        [images, "b g" if is_forward else "(g r)"],
        linear=() if is_forward else "grad_out",
        whole="r",
        sizes={"g": call["group"]},
        arguments=sizes,
        local=on_contiguous,
    )


@rule([aten._weight_norm_interface, aten._weight_norm_interface_backward], local=on_contiguous)
@rule(aten.renorm)
def _over_all_but_one(call: Call, **options: Any) -> Signature:
    return along(call, set(range(call.operands[0].ndim)) - {call.dim()}, **options)
