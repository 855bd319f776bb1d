"""Activations that are not quite pointwise: they pair up elements, or return two tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dtensor._planning.call import Call
from dtensor._planning.declaring import rule
from dtensor._planning.signature import Dims, Signature
from dtensor._rules.dims import numbered, replaced

aten = torch.ops.aten

rule(aten._prelu_kernel_backward, "..., ..., ... -> ...", linear="grad_output")


@rule([aten.glu, aten.glu_backward])
def _gated(call: Call) -> Signature:
    ndim, dim = call["self"].ndim, call.dim()
    halves, half = replaced(ndim, dim, ("half", dim)), numbered(ndim)
    if call.op.overloadpacket is aten.glu:
        return Signature([halves], [half], whole="half", sizes={"half": 2})
    return Signature(
        [half, halves], [halves], linear="grad_output", whole="half", sizes={"half": 2}
    )


def _with_buffer(call: Call, results: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    output = results[0]
    return output, output.new_empty(0) if call.mesh.device_type in ("cuda", "xpu") else output


@rule(aten.log_sigmoid_forward, corrected=_with_buffer)
@rule(aten.log_sigmoid_backward)
def _log_sigmoid(call: Call) -> Signature:
    buffer = call.get("buffer") or call.results[1]
    saved: Dims = "..." if buffer.shape == call["self"].shape else "_"
    if call.op.overloadpacket is aten.log_sigmoid_forward:
        return Signature(["..."], ["...", saved])
    return Signature(["...", "...", saved], ["..."], linear="grad_output")
