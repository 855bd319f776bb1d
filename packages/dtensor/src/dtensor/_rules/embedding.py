"""Embeddings. With a sharded vocabulary, each rank looks up its own rows and gives zeros else."""

from typing import Any

import torch
from torch import Tensor

from dtensor._moves.share import Share
from dtensor._planning.call import Call
from dtensor._planning.declaring import rule
from dtensor._planning.record import ValueCheck
from dtensor._planning.signature import Dims, Signature
from dtensor._planning.terms import FLOAT16
from dtensor._rules.dims import numbered
from dtensor._rules.library import define
from dtensor._rules.lookups import localized

aten = torch.ops.aten


def _look_up(share: Share, weight: Tensor, index: Tensor, padding: int = -1, *_: Any) -> Tensor:
    """`padding` matters where the local operators are differentiated, as in an exported program."""
    if weight.numel() == 0:
        # For PyTorch's own error at an index that no rank would otherwise claim.
        index.new_empty(1).expand(share.size("v")).index_select(0, index.reshape(-1))
        return weight.new_zeros(share.shape)
    if not share.is_divided("v"):
        return torch.embedding(weight, index, padding)
    # The lookup itself must refuse a bad index, since a graph drops a check that has no result.
    rows, held = localized(share, "v", index, wraps=False)
    if padding >= 0:
        row = share.count_before("v", padding)
        padding = row if share.count_before("v", padding + 1) > row else -1
    return torch.embedding(weight, rows, padding).masked_fill_(~held.unsqueeze(-1), 0)


rule(
    aten.embedding,
    "v d, ... -> ... d",
    linear="weight",
    local=_look_up,
    when="v d",
    value_check=ValueCheck("indices"),
)


def _batch_of(ndim: int, is_scaled: bool) -> list[Dims]:
    """Those of the gradient and the indices. A token's frequency counts the whole batch."""
    batch = numbered(ndim, whole=range(ndim) if is_scaled else ())
    return [[*batch, "d"], batch]


@rule(aten.embedding_dense_backward)
def _backward(call: Call) -> Signature:
    inputs = _batch_of(call["indices"].ndim, call["scale_grad_by_freq"])
    return Signature(inputs, ["_ d"], linear="grad_output")


def all_rows(grad: Tensor, index: Tensor, weight: Tensor, padding: int, scaled: bool) -> Any:
    return aten.embedding_dense_backward(grad, index, weight.size(0), padding, scaled)


TABLE_GRADIENT = define(
    "embedding_backward(Tensor grad, Tensor index, Tensor weight, int padding, bool scaled)",
    all_rows,
)


def _rows_here(
    share: Share, grad: Tensor, index: Tensor, weight: Tensor, padding: int, scaled: bool
) -> Any:
    count = share.length("v")
    rows, held = share.locate("v", index)
    # Other ranks' tokens go to one more row, which the kernel skips as padding.
    rows = rows.masked_fill(~held | (index == padding), count)
    return aten.embedding_dense_backward(grad, rows, count + 1, count, scaled)[:count]


@rule(TABLE_GRADIENT, ignores=("weight",))
def _backward_by_rows(call: Call) -> Signature:
    inputs = [*_batch_of(call["index"].ndim, call["scaled"]), "v d"]
    return Signature(
        inputs, ["v d"], linear="grad", unread="weight", local=_rows_here, when="v", always=True
    )


_MAX = 2


def _own_rows(
    share: Share, weight: Tensor, index: Tensor, padding: int
) -> tuple[Tensor, Tensor, int]:
    """A table and indices in which other ranks' rows are zeros, and so still count in a mean."""
    if not share.is_divided("v"):
        return weight, index, padding
    count, (rows, held) = weight.size(0), share.locate("v", index)
    rows = rows.masked_fill(~held, count).masked_fill(index == padding, count + 1)
    rows = rows.masked_fill((index < 0) | (index >= share.size("v")), count + 2)
    table = torch.cat([weight, weight.new_zeros(2, weight.size(1))])
    return table, rows, count + 1 if padding >= 0 else padding


@rule(
    [aten._embedding_bag, aten._embedding_bag_forward_only],
    depends_on_device=True,
    accumulates=FLOAT16,
    value_check=ValueCheck("indices offsets"),
)
def _bags(call: Call) -> Signature | None:
    if call["indices"].ndim != 1:
        return None
    mode, padding = call["mode"], call["padding_idx"]
    options = [call[name] for name in ("scale_grad_by_freq", "mode", "sparse")]

    def pool(share: Share, *args: Any, **kwargs: Any) -> Any:
        given = call.named(args, kwargs)
        offsets, scales = given["offsets"], given["per_sample_weights"]
        table, rows, skipped = _own_rows(share, given["weight"], given["indices"], padding)
        width = table.size(1)
        table = table if width else table.new_zeros(table.size(0), 1)
        results = share.op(
            table, rows, offsets, *options, scales, call["include_last_offset"], skipped
        )
        # Which of the other results the kernel fills depends on the local strides.
        pooled, bags, *counts = results
        if bags.shape != share.shapes[1]:
            places = torch.arange(*share.shapes[1] or (), dtype=offsets.dtype, device=rows.device)
            bags = torch.searchsorted(offsets.contiguous(), places, right=True).to(bags.dtype) - 1
        pairs = zip(counts, share.shapes[2:], strict=True)
        counts = [x if x.shape == shape else x.new_zeros(shape) for x, shape in pairs]
        return pooled[:, :width], bags, *counts

    inputs = ["_ d" if mode == _MAX else "v d", *["_"] * (len(call.operands) - 1)]
    outputs: list[Dims] = ["_ d", "_", "_", "_ d" if mode == _MAX else "_"]
    reduce = ("sum", None, None, None)
    return Signature(inputs, outputs, reduce=reduce, local=pool, when="v d", always=True)


@rule([aten._embedding_bag_backward, aten._embedding_bag_dense_backward])
def _bags_backward(call: Call) -> Signature | None:
    if call.get("sparse"):
        return None
    inputs = ["_ d" if operand.ndim == 2 else "_" for operand in call.operands]
    return Signature(inputs, ["_ d"], linear="grad")


@rule(aten._embedding_bag_per_sample_weights_backward)
def _scales_backward(call: Call) -> Signature:
    padding = call["padding_idx"]

    def dots(share: Share, grad: Tensor, weight: Tensor, index: Tensor, *rest: Any) -> Any:
        table, rows, skipped = _own_rows(share, weight, index, padding)
        return share.op(grad, table, rows, *rest[:3], skipped)

    return Signature("_ d, v d, _, _, _ -> _", linear="grad", local=dots, when="v")
