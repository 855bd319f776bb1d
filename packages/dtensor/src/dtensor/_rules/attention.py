"""Fused attention. Query heads are `g` groups of `r`, and each group shares one key head.

The queries are `l` and the keys `s`. Where both are divided, the keys go round a ring.
"""

import functools
import itertools
import math
from typing import Any

import torch

from dtensor._layout.groups import members_dim
from dtensor._layout.layout import Layout, lengths_left
from dtensor._layout.meshes import seen_from
from dtensor._layout.sizes import known
from dtensor._layout.strides import expanded_dims
from dtensor._moves.pieces import blank, put, take
from dtensor._moves.share import Share
from dtensor._planning.call import Call
from dtensor._planning.declaring import declare, rule
from dtensor._planning.schema import describe, overloads
from dtensor._planning.signature import Dims, Signature, Term
from dtensor._rules.library import define
from dtensor._rules.reductions import summation_dtype
from dtensor._rules.ring.kernels import Operands, Plain, aligned
from dtensor._rules.ring.passes import Ring
from dtensor._torch import Operator

aten = torch.ops.aten

_QUERY, _KEY, _STATISTIC = "b (g r) l _", "b g s _", "b (g r) l"

# From here on, the time that ranks wait in an unbalanced ring is more than any move takes.
_LONG = 1024

# These carry the tag of random operators. The CPU's kernel refuses dropout.
_NEVER_DRAWS = {"is_random": False, "handler": None}
declare(overloads("_fused_sdp_choice _cudnn_attention_backward"), **_NEVER_DRAWS)


def _signature(call: Call, *outputs: Dims) -> Signature:
    inputs: dict[str, Dims] = dict.fromkeys(("query", "out", "grad_out"), _QUERY)
    inputs |= {"key": _KEY, "value": _KEY, "logsumexp": _STATISTIC}
    inputs |= {"statistic": _QUERY, "kept": _QUERY}
    if (mask := call.get("attn_mask")) is not None:
        scores: list[Term] = ["b", ("g", "r"), "l", None]
        inputs["attn_mask"] = scores[-mask.ndim :]
    # The kernel lays out its causal mask from a query's position, which a shard does not know.
    by_position = "l" if call["is_causal"] else ""
    spread = _shared_by_group(call, not by_position)
    if not _may_ring(call):
        return Signature(inputs, outputs, whole=f"s {by_position}", spread=spread)
    return Signature(inputs, outputs, ring="l s", local=_in_ring, when=by_position, spread=spread)


def _may_ring(call: Call) -> bool:
    """Tiles are cut by sizes that are known, and a kernel draws for all its scores at once."""
    query, key, value = call["query"], call["key"], call["value"]
    is_usual = query.ndim == key.ndim == 4 and key.shape[:3] == value.shape[:3]
    if call.symbols() or call.get("dropout_p") or not is_usual or query.shape[0] != key.shape[0]:
        return False
    return not (call["is_causal"] and call.get("kept") is None and _is_better_by_head(call))


def _is_better_by_head(call: Call) -> bool:
    """Whether the last rank has all the late queries, while the key heads would go round evenly."""
    query, key = (seen_from(call.mesh, call[name]) for name in ("query", "key"))
    splits, ranks = query.splits_of(2), call.mesh.shape
    ways = math.prod(ranks[m] for m, _ in splits)
    if ways == 1 or query.shape[2] < _LONG or not key.splits_of(2):
        return False
    heads = lengths_left(key.splits, 1, key.shape[1], ranks)
    return all(shard.period is None for _, shard in splits) and not any(n % ways for n in heads)


def _in_ring(share: Share, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Any of these operators, where a rank has only some of the queries."""
    given, layouts = share.plan.call.named(args, kwargs), share.plan.results
    ring = Ring(share, given, is_fused=share.op not in (ATTENTION, ATTENTION_BACKWARD))
    if "out" in given:
        grad = given["grad_out" if "grad_out" in given else "grad_out_"]
        statistic = given["statistic"] if "statistic" in given else _of_own_queries(share, given)
        return *ring.backward(grad, given["out"], statistic), *[None] * (len(layouts) - 3)
    found = ring.forward()
    if share.op is ATTENTION:
        return found.output, found.statistic
    # With no dropout, nothing reads a generator's state.
    others = [
        found.output.new_zeros(shape, dtype=x.dtype) if shape is not None else x
        for x, shape in zip(layouts[2:], share.shapes[2:], strict=True)
    ]
    return found.output, _as_the_kernels(share, found.statistic.sum(-1)), *others


def _as_the_kernels(share: Share, sums: torch.Tensor) -> torch.Tensor | None:
    """The statistic in the kernel's shape. One that is padded is a term, with zeros for others'."""
    layout, shape = share.plan.results[1], share.shapes[1]
    if shape is None or layout.shape[2] == share.size("l"):
        return None if shape is None else sums.view(shape)
    padded = sums.new_zeros(shape)
    if padded.numel():
        padded[:, :, share.size("l") :] = math.inf
        put(padded, {2: share.positions("l")}, sums)
    return padded


def _of_own_queries(share: Share, given: dict[str, Any]) -> torch.Tensor:
    sums: torch.Tensor = given["logsumexp"].flatten(2)
    if share.plan.call["logsumexp"].shape[2] != share.size("l"):
        sums = take(sums, {2: share.positions("l")})
    return sums.unsqueeze(-1)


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


def plain_attention(*args: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """What PyTorch does where it has no fused kernel, with dropout's mask as an operand."""
    found = Plain(*args[-2:]).forward(Operands(*args[:-2]))
    return found.output.to(args[0].dtype), found.statistic


def _plain_gradients(grad: Any, out: Any, statistic: Any, *args: Any) -> tuple[torch.Tensor, ...]:
    terms = Plain(*args[-2:]).backward(Operands(*args[:-2]), grad, out, statistic)
    return tuple(term.to(out.dtype) for term in terms)


_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? attn_mask, Tensor? kept, bool is_causal, "
    "float? scale, float rate"
)
ATTENTION = define(f"attention({_ARGUMENTS})", plain_attention, results=2)
ATTENTION_BACKWARD = define(
    f"attention_backward(Tensor grad_out, Tensor out, Tensor statistic, {_ARGUMENTS})",
    _plain_gradients,
    results=3,
)
rule(ATTENTION)(lambda call: _signature(call, _QUERY))
rule(ATTENTION_BACKWARD)(_backward)


def _accelerator_dims(name: str, tensor: Any, length: int) -> Dims:
    """A statistic that the kernel has padded along the queries is whole there."""
    if not isinstance(tensor, Layout):
        return ()
    if name == "attn_bias":
        scores: list[Term] = ["b", ("g", "r"), "l", None]
        scores = scores[4 - tensor.ndim :]
        # PyTorch has expanded a mask. Where it only repeats, `_with_fitted_bias` cuts it for free.
        repeats = set(expanded_dims(tensor.shape, tensor.stride))
        repeats -= {shard.dim for _, shard in tensor.splits}
        return [None if dim in repeats else term for dim, term in enumerate(scores)]
    if tensor.ndim < 3:  # Generator states and placeholders.
        return [None] * tensor.ndim
    if name in ("key", "value"):
        return _KEY
    rows = "l" if known(tensor.shape[2] == length) else None
    return ["b", ("g", "r"), rows, *[None] * (tensor.ndim - 3)]


def _on_accelerator(call: Call, results: list[str], **options: Any) -> Signature | None:
    query, key, value = call["query"], call["key"], call["value"]
    if query.ndim != 4 or key.shape[:2] != value.shape[:2] or key.shape[0] != query.shape[0]:
        return None
    names = itertools.chain(results, itertools.repeat(""))
    dims = functools.partial(_accelerator_dims, length=query.shape[2])
    inputs = [dims(slot.name, x) for slot, x in zip(call.slots, call.operands, strict=True)]
    outputs = [dims(name, result) for name, result in zip(names, call.results, strict=False)]
    options["spread"] = _shared_by_group(call, False)
    # The kernels differ in the corner from which an oblong causal mask starts.
    is_oblong = call["is_causal"] and not known(query.shape[2] == key.shape[2])
    learns_bias = call.get("attn_bias") is not None and any(call.get("grad_input_mask", ())[3:])
    wants_more = call.get("return_debug_mask") or learns_bias
    if _may_ring(call) and not (is_oblong or wants_more):
        return Signature(inputs, outputs, ring="l s", local=_in_ring, when="l", **options)
    options["whole"] = "l s"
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
        given["attn_bias"] = aligned(bias)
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
    return _on_accelerator(call, [], reduce=[None, "sum", *[None] * (len(call.results) - 2)])


@rule(aten._scaled_dot_product_flash_attention_backward, blind_to="all sizes", **_NEVER_DRAWS)
@rule(aten._scaled_dot_product_efficient_attention_backward, blind_to="all sizes", **_NEVER_DRAWS)
@rule(aten._scaled_dot_product_cudnn_attention_backward, blind_to="all sizes", **_NEVER_DRAWS)
def _accelerated_backward(call: Call) -> Signature | None:
    return _on_accelerator(call, ["query", "key", "value", "attn_bias"])
