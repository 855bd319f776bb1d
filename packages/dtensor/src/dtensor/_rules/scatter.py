"""Gathering and scattering along one dimension, or over the flattened tensor.

Where the indexed dimension is sharded, each rank reads or writes the positions that it holds.
Where the indices are, a read is sharded like them, and a write that adds is left `Partial`.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dtensor._layout.layout import Layout
from dtensor._layout.placement import REDUCTIONS
from dtensor._moves.pieces import take
from dtensor._moves.share import Share
from dtensor._planning.call import Call
from dtensor._planning.declaring import rule
from dtensor._planning.record import ValueCheck
from dtensor._planning.signature import Dims, Signature, Term
from dtensor._rules import lookups
from dtensor._rules.dims import numbered, replaced

aten = torch.ops.aten

_BAD_INDEX = ValueCheck("index")


def _differing(dim: int, tensors: Sequence[Layout]) -> list[int]:
    """The dimensions but `dim` whose sizes differ. These operators then read only a corner."""
    first = tensors[0]
    others = (other for other in range(first.ndim) if other != dim)
    return [d for d in others if any(tensor.shape[d] != first.shape[d] for tensor in tensors)]


def _reading(call: Call, inputs: Sequence[Dims], result: Dims, dim: int) -> Signature:
    def read(share: Share, tensor: Tensor, _: int, index: Tensor, **options: Any) -> Tensor:
        local, held = lookups.localized(share, dim, index, wraps=False)
        with lookups.naming_sizes(share, [dim]):
            values = share.op(lookups.readable(tensor, [dim]), dim, local, **options)
        if held.ndim != values.ndim:
            held = held.reshape(-1, *[1] * (values.ndim - dim - 1))
        return lookups.only(values, held)

    whole = () if lookups.can_mask(call["self"].dtype) else [dim]
    options: dict[str, Any] = {"whole": whole, "local": read, "when": [dim]}
    return Signature(inputs, [result], linear="self", commutes=REDUCTIONS, **options)


@rule(aten.gather.default, value_check=_BAD_INDEX)
def _gather(call: Call) -> Signature | None:
    tensor, index, dim = call["self"], call["index"], call.dim()
    if tensor.ndim != index.ndim or tensor.ndim == 0:
        return None
    dims = numbered(tensor.ndim, whole=_differing(dim, call.operands))
    picked = [*dims[:dim], "n", *dims[dim + 1 :]]
    return _reading(call, [dims, picked], picked, dim)


@rule(aten.index_select.default, value_check=_BAD_INDEX)
def _index_select(call: Call) -> Signature | None:
    ndim, index, dim = call["self"].ndim, call["index"], call.dim()
    if ndim == 0 or index.ndim > 1:
        return None
    result = replaced(ndim, dim, "n" if index.ndim else None)
    return _reading(call, [numbered(ndim), ["n"] * index.ndim], result, dim)


def _writing(call: Call, inputs: Sequence[Dims], source: str, how: str | None) -> Signature:
    """A write along `dim`. `how` is None where it replaces, and factor "n" counts the indices."""
    dim, wraps = call.dim(), source == "value"

    def write(
        share: Share, tensor: Tensor, _: int, index: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        local, _held = lookups.localized(share, dim, index, wraps=wraps, spare=share.length(dim))
        padded = lookups.with_spare(tensor, dim, share.size(dim))
        with lookups.naming_sizes(share, [dim]):
            return lookups.without_spares(share.op(padded, dim, local, *args, **kwargs), tensor)

    adds = how in ("add", "sum") and call.get("include_self", True)
    is_linear = how in (None, "add", "sum") and isinstance(call.get(source), Layout)
    return Signature(
        inputs,
        [inputs[0]],
        linear=("self", source) if is_linear else (),
        added="self" if adds else (),
        commutes=REDUCTIONS if how is None else ("sum", "avg"),
        whole=() if adds else ["n"],
        local=write,
        when=[dim],
    )


@rule([aten.scatter, aten.scatter_add, aten.scatter_reduce], value_check=_BAD_INDEX)
def _scatter(call: Call) -> Signature | None:
    tensor, index, *sources = call.operands
    if tensor.ndim == 0 or any(other.ndim != tensor.ndim for other in call.operands):
        return None
    dim = call.dim()
    dims = numbered(tensor.ndim, whole=_differing(dim, call.operands))
    count = "n" if all(source.shape[dim] == index.shape[dim] for source in sources) else None
    picked = [*dims[:dim], count, *dims[dim + 1 :]]
    how = "add" if call.op.name().startswith("aten::scatter_add") else call.get("reduce")
    return _writing(call, [dims, picked, *[picked] * len(sources)], "src", how)


@rule([aten.index_add, aten.index_copy, aten.index_reduce], value_check=_BAD_INDEX)
def _index_write(call: Call) -> Signature | None:
    tensor, index, source = call.operands
    ndim, dim = tensor.ndim, call.dim()
    if ndim == 0 or source.ndim != ndim or index.ndim > 1 or _differing(dim, [tensor, source]):
        return None
    if source.shape[dim] != (index.shape[0] if index.ndim else 1):
        return None
    how = "add" if call.get("alpha") is not None else call.get("reduce")
    picked = replaced(ndim, dim, "n" if index.ndim else None)
    return _writing(call, [numbered(ndim), ["n"] * index.ndim, picked], "source", how)


@rule(aten.index_fill, value_check=_BAD_INDEX)
def _index_fill(call: Call) -> Signature | None:
    tensor, *others = call.operands
    inputs: list[Dims] = [numbered(tensor.ndim), *([None] * other.ndim for other in others)]
    return _writing(call, inputs, "value", None) if tensor.ndim else None


def _batch(index: Layout) -> list[Term]:
    return [f"i{dim}" for dim in range(index.ndim)]


@rule(aten.take, value_check=_BAD_INDEX)
def _take(call: Call) -> Signature:
    tensor, batch = call["self"], _batch(call["index"])
    dims = range(tensor.ndim)

    def read(share: Share, tensor: Tensor, index: Tensor) -> Tensor:
        local, held = lookups.localized_flat(share, tensor.ndim, index)
        with lookups.naming_sizes(share, [dim for dim in dims if share.is_divided(dim)]):
            return lookups.only(lookups.readable(tensor, dims).take(local), held)

    whole = () if lookups.can_mask(tensor.dtype) and 0 not in tensor.shape else dims
    inputs = [numbered(tensor.ndim), batch]
    return Signature(inputs, [batch], linear="self", whole=whole, local=read, when=dims)


@rule(aten.put, value_check=_BAD_INDEX)
def _put(call: Call) -> Signature | None:
    tensor, index, source = call.operands
    if 0 in tensor.shape:
        return None
    dims, count = numbered(tensor.ndim), math.prod(tensor.shape)

    def write(share: Share, tensor: Tensor, index: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        local, _ = lookups.localized_flat(share, tensor.ndim, index, spare=tensor.numel())
        padded = lookups.with_spare(tensor.reshape(-1), 0, count).put_(local, *args, **kwargs)
        return torch.empty_like(tensor).copy_(padded[: tensor.numel()].view(tensor.shape))

    adds = call["accumulate"] and index.shape == source.shape
    given = [_batch(other) if adds else [None] * other.ndim for other in (index, source)]
    options: dict[str, Any] = {"added": "self" if adds else (), "when": range(tensor.ndim)}
    return Signature([dims, *given], [dims], linear="self source", local=write, **options)


def _sources(share: Share, ndim: int, mask: Tensor, count: int) -> Tensor:
    """For each local element, which of `count` values the whole `mask` gives it; else `count`."""
    dtype = torch.int32 if count < 2**31 else torch.int64
    order = mask.new_full([share.size(dim) for dim in range(ndim)], count, dtype=dtype)
    order.masked_scatter_(mask, torch.arange(count, dtype=dtype, device=mask.device))
    return take(order, {dim: share.positions(dim) for dim in range(ndim)})


@rule(aten.masked_scatter)
def _masked_scatter(call: Call) -> Signature | None:
    tensor, mask, source = call.operands
    if tensor.shape != call.results[0].shape or tensor.dtype != source.dtype:
        return None

    def write(share: Share, tensor: Tensor, mask: Tensor, source: Tensor) -> Tensor:
        order = _sources(share, tensor.ndim, mask, source.numel())
        values = torch.cat([source.reshape(-1), source.new_zeros(1)])[order]
        return torch.where(order < source.numel(), values, tensor)

    dims = numbered(tensor.ndim)
    inputs: list[Dims] = [dims, [None] * mask.ndim, [None] * source.ndim]
    return Signature(inputs, [dims], linear="self source", local=write, when=range(tensor.ndim))


@rule(aten.masked_scatter_backward)
def _masked_scatter_backward(call: Call) -> Signature:
    grad, mask = call.operands

    def collect(share: Share, grad: Tensor, mask: Tensor, sizes: Sequence[int]) -> Tensor:
        count = math.prod(sizes)
        order = _sources(share, grad.ndim, mask, count)
        return grad.new_zeros(count + 1).index_put_((order,), grad)[:count].view(sizes)

    inputs: list[Dims] = [numbered(grad.ndim), [None] * mask.ndim]
    result = [None] * len(call["sizes"])
    return Signature(inputs, [result], linear="grad_output", local=collect, when=range(grad.ndim))
