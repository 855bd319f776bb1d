"""Fused attention. Query heads are `g` groups of `r`, and each group shares one key head."""

import torch

from dtensor._planning.call import Call
from dtensor._planning.signature import Dims, Signature, Term
from dtensor._planning.table import rule

aten = torch.ops.aten

_QUERY, _KEY, _STATISTIC = "b (g r) l _", "b g _ _", "b (g r) l"


def _signature(call: Call, *outputs: Dims) -> Signature:
    inputs: dict[str, Dims] = dict.fromkeys(("query", "out", "grad_out"), _QUERY)
    inputs |= {"key": _KEY, "value": _KEY, "logsumexp": _STATISTIC}
    if (mask := call.get("attn_mask")) is not None:
        scores: list[Term] = ["b", ("g", "r"), "l", None]
        inputs["attn_mask"] = scores[-mask.ndim :]
    # The causal mask is laid out from a query's position, which a shard does not know.
    return Signature(inputs, outputs, whole="l" if call["is_causal"] else ())


@rule(aten._scaled_dot_product_flash_attention_for_cpu)
def _forward(call: Call) -> Signature:
    return _signature(call, _QUERY, _STATISTIC)


@rule(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def _backward(call: Call) -> Signature:
    return _signature(call, _QUERY, _KEY, _KEY)
