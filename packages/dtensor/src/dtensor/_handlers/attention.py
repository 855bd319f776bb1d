"""`scaled_dot_product_attention` of queries that are split along the sequence.

Before any rule is asked, PyTorch turns a mask of booleans into floats, all of it. And where it has
no fused kernel, as for dropout on the CPU, it takes attention apart into products that need all
keys. So here a mask is first cut to the rank's rows, and that attention stays one operator.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_exporting

from dtensor._handlers.composites import Onward, ahead_of_autograd
from dtensor._handlers.layers import is_usual
from dtensor._layout.layout import Layout
from dtensor._layout.placement import REPLICATE, Shard
from dtensor._layout.sizes import is_static
from dtensor._moves.pieces import blank_part
from dtensor._planning.schema import describe
from dtensor._rules.attention import ATTENTION, ATTENTION_BACKWARD, plain_attention
from dtensor._runtime.sharded import Sharded
from dtensor._torch import autocast_enabled, bare_apply, has_fused_attention, is_transformed
from subclass_core import skip_dynamo

aten = torch.ops.aten


@ahead_of_autograd(aten.scaled_dot_product_attention.default)
def _attention(onward: Onward, *args: Any, **kwargs: Any) -> Any:
    # Autocast's kernel calls the operator again, with operands of one dtype.
    if not _has_split_rows(args[0]) or autocast_enabled() or is_transformed() or is_exporting():
        return onward(*args, **kwargs)
    given = describe(onward.op).named(args, kwargs)
    if not _is_well_formed(given):
        return onward(*args, **kwargs)
    query, key, value, mask, rate, is_causal, scale, _ = (given[name] for name in _NAMES)
    is_fused = has_fused_attention(**given)
    # There is no ring for a kernel that draws, nor for symbolic sizes.
    keeps_rows = not (is_fused and rate) and is_static(*query.shape, *key.shape)
    if keeps_rows and mask is not None and mask.dtype == torch.bool and mask.size(-2) > 1:
        mask = mask[(None,) * (4 - mask.ndim)]
        if not _has_split_rows(mask):
            mask = _like_scores(query, mask.shape, torch.bool).copy_(mask)
    if is_fused or (mask is not None and (is_causal or mask.requires_grad)):
        return onward(query, key, value, mask, rate, is_causal, **kwargs)
    kept = _draw(query, key.size(2), rate) if rate else None
    return _apply(query, key, value, mask, kept, is_causal, scale, rate)


_NAMES = describe(aten.scaled_dot_product_attention.default).names


def _has_split_rows(tensor: Tensor) -> bool:
    if not isinstance(tensor, Sharded) or (layout := tensor._layout).ndim != 4:
        return False
    return any(shard.dim == 2 and layout.mesh.shape[m] > 1 for m, shard in layout.splits)


def _is_well_formed(given: dict[str, Any]) -> bool:
    """Any other call is left to PyTorch, which broadcasts its operands or raises its own error."""
    query, key, value, mask = (given[name] for name in _NAMES[:4])
    tensors = [x for x in (query, key, value, mask) if x is not None]
    if not all(is_usual(x) or not x.requires_grad for x in tensors):
        return False
    if any(0 in x.shape or x.device != query.device for x in tensors):
        return False
    if key.ndim != 4 or key.shape[:3] != value.shape[:-1] or not 0 <= given["dropout_p"] < 1:
        return False
    (batch, heads, rows, width), groups = query.shape, key.size(1)
    if mask is not None:
        pairs = zip(mask.shape[::-1], (key.size(2), rows, heads, batch), strict=False)
        fits = 2 <= mask.ndim <= 4 and all(size in (1, wanted) for size, wanted in pairs)
        if not fits or mask.dtype not in (torch.bool, torch.float32, query.dtype):
            return False
    return (
        query.is_floating_point()
        and query.dtype == key.dtype == value.dtype
        and (batch, width) == (key.size(0), key.size(3))
        and (heads % groups == 0 if given["enable_gqa"] else groups in (1, heads))
    )


def _like_scores(query: Sharded, shape: Any, dtype: torch.dtype) -> Sharded:
    """A blank tensor that is split as the queries are, wherever it has their size."""
    like = query._layout
    placements = [
        p if isinstance(p, Shard) and p.dim < 3 and shape[p.dim] == like.shape[p.dim] else REPLICATE
        for p in like.placements
    ]
    layout = Layout.of(like.mesh, placements, shape, dtype, order=like.order)
    return Sharded._wrap(blank_part(query._local_tensor, layout), layout)


def _draw(query: Sharded, keys: int, rate: float) -> Tensor:
    """Which weights dropout keeps, by the call that it makes on this device."""
    shape = (*query.shape[:3], keys)
    if query.is_cpu:
        return _like_scores(query, shape, torch.bool).bernoulli_(1 - rate)
    weights = _like_scores(query, shape, torch.promote_types(query.dtype, torch.float32)).zero_()
    return torch.native_dropout(weights, rate, True)[1]


class _Attention(torch.autograd.Function):
    @staticmethod
    @skip_dynamo
    def forward(ctx: Any, *args: Any) -> Any:
        output, statistic = ATTENTION(*args)
        ctx.save_for_backward(output, statistic, *args[:5])
        ctx.options = args[5:]
        return output

    @staticmethod
    @skip_dynamo
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        output, statistic, *operands = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return *ATTENTION_BACKWARD(grad, output, statistic, *operands, *ctx.options), *[
                None
            ] * 5
        # Second derivatives know only PyTorch's operators. One tensor may stand for all three.
        own = [x.view_as(x) for x in operands[:3]]
        output, _ = plain_attention(*own, *operands[3:], *ctx.options)
        wanted = [x for x in own if x.requires_grad]
        found = iter(torch.autograd.grad(output, wanted, grad, create_graph=True))
        return *(next(found) if x.requires_grad else None for x in own), *[None] * 5


_apply = bare_apply(_Attention)
