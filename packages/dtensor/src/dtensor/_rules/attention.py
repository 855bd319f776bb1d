"""Fused attention. Query heads are `g` groups of `r`, and each group shares one key head."""

import functools
import itertools
from typing import Any

import torch

from dtensor._layout.groups import members_dim
from dtensor._layout.layout import Layout
from dtensor._layout.strides import expanded_dims
from dtensor._moves.pieces import blank, put, take
from dtensor._moves.share import Share
from dtensor._planning.call import Call
from dtensor._planning.declaring import declare, rule
from dtensor._planning.schema import describe, overloads
from dtensor._planning.signature import Dims, Signature, Term
from dtensor._rules.reductions import summation_dtype
from dtensor._torch import Operator

aten = torch.ops.aten

_QUERY, _KEY, _STATISTIC = "b (g r) l _", "b g _ _", "b (g r) l"

# These carry the tag of random operators. The CPU's kernel refuses dropout.
_NEVER_DRAWS = {"is_random": False, "handler": None}
declare(overloads("_fused_sdp_choice _cudnn_attention_backward"), **_NEVER_DRAWS)


def _signature(call: Call, *outputs: Dims) -> Signature:
    inputs: dict[str, Dims] = dict.fromkeys(("query", "out", "grad_out"), _QUERY)
    inputs |= {"key": _KEY, "value": _KEY, "logsumexp": _STATISTIC}
    if (mask := call.get("attn_mask")) is not None:
        scores: list[Term] = ["b", ("g", "r"), "l", None]
        inputs["attn_mask"] = scores[-mask.ndim :]
    # The causal mask is laid out from a query's position, which a shard does not know.
    whole = "l" if call["is_causal"] else ()
    return Signature(inputs, outputs, whole=whole, spread=_shared_by_group(call, not whole))


def _shared_by_group(call: Call, has_rows: bool) -> str | None:
    """What counts the query heads of one key head, on a mesh with groups."""
    if (at := members_dim(call.mesh)) is None or call["query"].ndim != 4:
        return None
    if (heads := call["query"].shape[1]) != call["key"].shape[1]:
        return "r"
    # For one token, Transformers passes them as the rows of that head. Else the keys are repeated.
    return "l" if has_rows and heads <= call.mesh.shape[at - 1] else "g"


def _with_statistic(call: Call, results: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The meta kernel of torch 2.11 gives a float32 statistic for float64 too."""
    output, statistic = results
    return output, statistic.to(summation_dtype(output.dtype))


@rule(
    aten._scaled_dot_product_flash_attention_for_cpu,
    blind_to="all sizes",
    corrected=_with_statistic,
    **_NEVER_DRAWS,
)
def _forward(call: Call) -> Signature:
    return _signature(call, _QUERY, _STATISTIC)


@rule(aten._scaled_dot_product_flash_attention_for_cpu_backward, blind_to="all sizes")
def _backward(call: Call) -> Signature:
    return _signature(call, _QUERY, _KEY, _KEY)


_BIAS_ALIGNMENT = 8


def _by_head(name: str, tensor: Any) -> Dims:
    """Only batch and heads are divided: these kernels pad their statistics along the queries."""
    if not isinstance(tensor, Layout):
        return ()
    if name == "attn_bias":
        scores: list[Term] = ["b", ("g", "r"), None, None]
        scores = scores[4 - tensor.ndim :]
        # PyTorch has expanded a mask. Where it only repeats, `_with_fitted_bias` cuts it for free.
        repeats = set(expanded_dims(tensor.shape, tensor.stride))
        repeats -= {shard.dim for _, shard in tensor.splits}
        return [None if dim in repeats else term for dim, term in enumerate(scores)]
    if tensor.ndim < 3:  # Generator states and placeholders.
        return [None] * tensor.ndim
    return ["b", "g" if name in ("key", "value") else ("g", "r"), *[None] * (tensor.ndim - 2)]


def _on_accelerator(call: Call, results: list[str], **options: Any) -> Signature | None:
    query, key, value = call["query"], call["key"], call["value"]
    if query.ndim != 4 or key.shape[:2] != value.shape[:2] or key.shape[0] != query.shape[0]:
        return None
    names = itertools.chain(results, itertools.repeat(""))
    inputs = [_by_head(slot.name, x) for slot, x in zip(call.slots, call.operands, strict=True)]
    outputs = [_by_head(name, result) for name, result in zip(names, call.results, strict=False)]
    options["spread"] = _shared_by_group(call, False)
    if call["dropout_p"] > 0:  # A rank with no head draws too, to keep its generator in step.
        return Signature(inputs, outputs, local=_widened, when="b g r", always=True, **options)
    return Signature(inputs, outputs, **options)


def _with_fitted_bias(op: Operator, /, *args: Any, **kwargs: Any) -> Any:
    """The operator, with a bias of the query's batches and heads, in the aligned rows it needs."""
    given = describe(op).named(args, kwargs)
    if (bias := given.get("attn_bias")) is not None and given["query"].ndim == 4:
        for dim in range(-bias.ndim, -2):
            if bias.size(dim) > given["query"].size(dim):
                bias = bias.narrow(dim, 0, given["query"].size(dim))
        if bias.stride(-1) != 1 or any(step % _BIAS_ALIGNMENT for step in bias.stride()[:-1]):
            length = bias.size(-1)
            padded = torch.constant_pad_nd(bias, [0, -length % _BIAS_ALIGNMENT])
            bias = padded.contiguous()[..., :length]
        given["attn_bias"] = bias
    return op(**given)


for _op in overloads(
    "_scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward"
):
    _kernel = functools.partial(_with_fitted_bias, _op)
    declare(_op, kernel=lambda *_, kernel=_kernel, **__: kernel)


def _widened(share: Share, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Attention with dropout, which draws an element's number by its batch and head index.

    To get one device's mask, a rank runs the whole call with zeros in place of the other ranks'
    batches and heads. Those do not affect its own, and add nothing to a gradient. Nothing is sent.
    """
    plan = share.plan
    given = plan.call.named(args, kwargs)
    for slot, layout in zip(plan.call.slots, plan.targets, strict=True):
        if own := layout.part(share.coordinate):
            local = given[slot.name]
            # The backward kernels count on the order that `out` has in memory.
            given[slot.name] = blank(local, layout.shape, layout.stride).zero_()
            put(given[slot.name], own, local)
    results = list(_with_fitted_bias(share.op, **given))
    for index, layout in enumerate(plan.results):
        if results[index] is not None and isinstance(layout, Layout) and layout.splits:
            part = take(results[index], layout.part(share.coordinate))
            results[index] = blank(part, part.shape, layout.stride).copy_(part)
    return tuple(results)


@rule(aten._scaled_dot_product_flash_attention.default, blind_to="all sizes", draws_whole=True)
@rule(aten._scaled_dot_product_cudnn_attention, blind_to="all sizes", draws_whole=True)
@rule(aten._scaled_dot_product_efficient_attention, blind_to="all sizes", draws_whole=True)
def _accelerated(call: Call) -> Signature | None:
    # The generator's state, which the backward pass needs, is the same on all ranks.
    return _on_accelerator(call, [], reduce=None)


@rule(aten._scaled_dot_product_flash_attention_backward, blind_to="all sizes", **_NEVER_DRAWS)
@rule(aten._scaled_dot_product_efficient_attention_backward, blind_to="all sizes", **_NEVER_DRAWS)
@rule(aten._scaled_dot_product_cudnn_attention_backward, blind_to="all sizes", **_NEVER_DRAWS)
def _accelerated_backward(call: Call) -> Signature | None:
    return _on_accelerator(call, ["query", "key", "value", "attn_bias"])
