"""The fused operators that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` evaluate with.

They are taken apart here, and not turned off, because the modules' other path has other answers.
In these, any entry of a mask that is not 0 hides its key, and a query that sees no key gives NaN.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dtensor._conversion import boundary
from dtensor._conversion.transforms import layout_of
from dtensor._handlers.composites import Onward, ahead_of_autograd
from dtensor._handlers.nested import is_ragged, nested, padded
from dtensor._planning.schema import describe

aten = torch.ops.aten

_PADDING = 1  # The `mask_type` of a mask with one row for each sequence.


@ahead_of_autograd(aten._native_multi_head_attention.default)
def _attention(onward: Onward, *args: Any, **kwargs: Any) -> Any:
    given = describe(onward.op).named(args, kwargs)
    inputs, present = args[:3], None
    if is_ragged(inputs[0]):
        dense, present = padded(inputs[0])
        inputs = tuple(dense if x is args[0] else padded(x)[0] for x in inputs)
    output, weights = _attend(given, given["num_head"], inputs, present, given["need_weights"])
    if weights is not None and present is not None:
        weights = weights.masked_fill(~present[:, None, :, None], 0)
    if weights is not None and given["average_attn_weights"]:
        weights = weights.mean(1)
    return output if present is None else nested(output, present), weights


@ahead_of_autograd(aten._transformer_encoder_layer_fwd.default)
def _layer(onward: Onward, *args: Any, **kwargs: Any) -> Any:
    given = describe(onward.op).named(args, kwargs)
    x, present = padded(args[0]) if is_ragged(args[0]) else (args[0], None)

    def attend(x: Tensor) -> Tensor:
        return _attend(given, given["num_heads"], (x, x, x), present, False)[0]

    def feed_forward(x: Tensor) -> Tensor:
        # This operator's form of GELU depends on the device, and the fused layer calls it too.
        first = given["ffn_bias_1"], x.flatten(0, -2), given["ffn_weight_1"].t()
        hidden = aten._addmm_activation(*first, use_gelu=given["use_gelu"])
        hidden = hidden.unflatten(0, x.shape[:-1])
        return functional.linear(hidden, given["ffn_weight_2"], given["ffn_bias_2"])

    for index, block in enumerate((attend, feed_forward), 1):
        weight, bias = given[f"norm_weight_{index}"], given[f"norm_bias_{index}"]
        norm = ([given["embed_dim"]], weight, bias, given["eps"])
        if given["norm_first"]:
            x = _added(x, block(functional.layer_norm(x, *norm)))
        else:
            x = functional.layer_norm(_added(x, block(x)), *norm)
    return x if present is None else nested(x, present)


def _added(stream: Tensor, update: Tensor) -> Any:
    """The residual stream lies as it did, as after a row-parallel layer."""
    if (layout := layout_of(stream)) is None:
        return stream + boundary.as_plain(update)
    return stream + boundary.like_gradient_of(layout, update)


def _attend(
    given: dict[str, Any],
    heads: int,
    inputs: Sequence[Tensor],
    present: Tensor | None,
    needs_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    weight, bias, mask = given["qkv_weight"], given["qkv_bias"], given["mask"]
    if all(x is inputs[0] for x in inputs):
        thirds: Any = functional.linear(inputs[0], weight, bias).chunk(3, -1)
    else:
        thirds = map(functional.linear, inputs, weight.chunk(3), bias.chunk(3))
    query, key, value = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in thirds)
    seen, weights = None if present is None else present[:, None, None], None
    if mask is None and not needs_weights:
        mixed = functional.scaled_dot_product_attention(query, key, value, seen)
    else:
        scores = (query / math.sqrt(query.size(-1))) @ key.mT
        if mask is not None:
            seen = (mask[:, None, None] if given["mask_type"] == _PADDING else mask) == 0
        weights = (scores if seen is None else scores.masked_fill(~seen, -math.inf)).softmax(-1)
        mixed = weights @ value
    output = mixed.transpose(1, 2).flatten(2)
    output = functional.linear(output, given["proj_weight"], given["proj_bias"])
    return output, weights if needs_weights else None
