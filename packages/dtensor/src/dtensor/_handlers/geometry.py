"""Operators that speak of memory, or that change a tensor's geometry in place."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dtensor._errors import ShardingError
from dtensor._layout.layout import Layout
from dtensor._layout.strides import may_overlap, span
from dtensor._moves.pieces import blank_part
from dtensor._moves.runs import is_bare
from dtensor._planning.declaring import declare
from dtensor._planning.metadata import Unknown, infer
from dtensor._planning.schema import functional_variant
from dtensor._runtime.calls import call_of, run
from dtensor._runtime.sharded import Sharded, replicated_layout
from dtensor._runtime.view_chains import recording
from dtensor._runtime.views import mirror_of, restrided
from dtensor._torch import Operator

aten = torch.ops.aten


def change_view(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`t_` and its kin: the tensor becomes the view that `t` gives."""
    variant = functional_variant(op)
    if variant is None or not isinstance(args[0], Sharded):
        raise ShardingError(
            f"{op} names raw memory, of which a DTensor has no single piece. Call it on the result "
            "of to_local() or full_tensor()."
        )
    args[0]._become(variant(*args, **kwargs))
    return args[0]


def _as_strided(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensor, call = args[0], call_of(op, args, kwargs)
    whole = tensor._layout.replicated()
    offset = whole.offset if call["storage_offset"] is None else call["storage_offset"]
    geometry = whole.resized(tuple(call["size"]), tuple(call["stride"]), offset)
    if geometry.same_as(whole):
        return aten.alias.default(tensor)
    if not _fits(tensor, geometry):
        raise RuntimeError(
            f"as_strided: size {list(geometry.shape)}, strides {list(geometry.stride)} and offset "
            f"{geometry.offset} are out of bounds for the memory of {tensor._layout}."
        )
    return restrided(tensor, geometry, str(op))


def reach(layout: Layout) -> int:
    """How many bytes its memory must have."""
    length = span(layout.shape, layout.stride)
    return (layout.offset + length) * layout.dtype.itemsize if length else 0


def _fits(tensor: Sharded, geometry: Layout) -> bool:
    return reach(geometry) <= reach(tensor._shared_memory().layout)


def _resize(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensor = args[0]
    shape = args[1].shape if isinstance(args[1], Tensor) else args[1]
    if not isinstance(tensor, Sharded):
        return tensor.resize_(shape, **kwargs)
    geometry = infer(call_of(op, args, kwargs))
    if geometry is Unknown:
        torch.empty(0, device="meta").resize_(shape, **kwargs)  # For PyTorch's own error.
    if (geometry.shape, geometry.stride) == (tensor._layout.shape, tensor._layout.stride):
        return tensor
    if not _fits(tensor, geometry):
        tensor._become(_grown(tensor, geometry.offset + math.prod(shape)))
    tensor._become(aten.as_strided.default(tensor, shape, geometry.stride, geometry.offset))
    return tensor


def _grown(tensor: Sharded, length: int) -> Sharded:
    """New, replicated memory that starts with all the memory of `tensor`."""
    layout = tensor._layout
    known = reach(tensor._shared_memory().layout) // layout.dtype.itemsize
    whole = layout.replicated().resized((length,), (1,))
    grown = tensor._wrap(blank_part(tensor._local_tensor, whole), whole)
    if known:
        grown[:known].copy_(aten.as_strided.default(tensor, [known], [1], 0))
    return grown


def _set(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensor, source = args
    if not isinstance(tensor, Sharded):
        raise ShardingError(
            "A plain tensor cannot share the memory of a DTensor. Use set_(other.full_tensor())."
        )
    if source.dtype != tensor.dtype:
        raise RuntimeError(f"Could not set a tensor of {source.dtype} to one of {tensor.dtype}.")
    if not isinstance(source, Sharded):
        source = Sharded._wrap(source.detach(), replicated_layout(source, tensor._layout.mesh))
    tensor._become(source)
    return tensor


def _lazy_view(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """PyTorch marks these views with a bit. Here they hold the values, in a mirror."""
    tensor: Sharded = args[0]
    negates, layout = op is aten._neg_view.default, tensor._layout
    if not negates and not layout.dtype.is_complex:
        return aten.alias.default(tensor)
    if negates and any(p.is_partial() and not p.is_partial("sum") for p in layout.placements):
        layout = layout.reduced()
    flip = torch.neg if negates else torch.conj_physical
    if may_overlap(layout.shape, layout.stride):
        return restrided(tensor, layout, str(op), flip)  # A copy would let its repeats differ.
    mirror = mirror_of(tensor, layout, str(op), involution=flip)
    return tensor._view(mirror.local, layout, mirror)


def _unsafe_view(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """An undeclared view, mostly of a temporary. But `kron` writes its `out=` through one."""
    return run(aten.view.default if is_bare(args[0]._local_tensor) else op, args, kwargs)


def _of_local_memory(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    result = op(args[0]._current(), *args[1:], **kwargs)
    return Sharded._wrap(result, args[0]._layout.dense()) if isinstance(result, Tensor) else result


declare(aten.as_strided.default, handler=recording(_as_strided))
declare([aten._conj.default, aten._neg_view.default], handler=recording(_lazy_view))
declare([aten.resize_.default, aten.resize_as_.default], handler=_resize, ignores=("the_template",))
declare(aten.set_.source_Tensor, handler=_set)
declare(aten._unsafe_view.default, handler=_unsafe_view, labels_within=True)
declare([aten.record_stream, aten.is_pinned, aten._pin_memory.default], handler=_of_local_memory)
