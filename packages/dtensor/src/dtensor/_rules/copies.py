"""`narrow_copy`, and the inverses of views, which write into a copy."""

from typing import Any

import torch
from torch import Tensor

from dtensor._moves.share import Share
from dtensor._planning.call import Call
from dtensor._planning.declaring import rule
from dtensor._planning.signature import Signature, Window
from dtensor._rules.dims import numbered, reduced, replaced
from dtensor._rules.joins import local_bounds, window_of_slice
from dtensor._rules.views import moving

aten = torch.ops.aten


@rule(aten.narrow_copy)
def _narrow_copy(call: Call) -> Signature:
    tensor, dim, start = call["self"], call.dim(), call["start"]
    start += tensor.shape[dim] if start < 0 else 0
    window = Window(dim, start, start + call["length"])

    def bounds(share: Share) -> dict[str, int]:
        local = local_bounds(share, window)
        return {"start": local["start"], "length": local["end"] - local["start"]} if local else {}

    return moving([numbered(tensor.ndim)], [replaced(tensor.ndim, dim, window)], arguments=bounds)


def _inserting(call: Call, inputs: list[Any], **options: Any) -> Signature | None:
    """A cast of the inserted values would have to come after a pending reduction."""
    if call["self"].dtype != call["src"].dtype:
        return Signature(inputs, inputs[:1], **options)
    return moving(inputs, inputs[:1], **options)


@rule(aten.slice_scatter)
def _slice_scatter(call: Call) -> Signature | None:
    tensor, source, dim = call["self"], call["src"], call.dim()
    if source.ndim != tensor.ndim:
        return None
    shape = list(tensor.shape)
    if all(isinstance(n, int | None) for n in (shape[dim], call["start"], call["end"])):
        shape[dim] = len(range(shape[dim])[call["start"] : call["end"] : call["step"]])
        if list(source.shape) != shape:
            return None
    window = window_of_slice(call, dim, tensor.shape[dim], source.shape[dim])
    dims = numbered(tensor.ndim, whole=[] if window else [dim])
    inputs = [dims, replaced(tensor.ndim, dim, window)]
    return _inserting(call, inputs, arguments=lambda share: local_bounds(share, window))


@rule(aten.select_scatter)
def _select_scatter(call: Call) -> Signature | None:
    tensor, dim, index = call["self"], call.dim(), call["index"]
    rest = [size for other, size in enumerate(tensor.shape) if other != dim]
    if not tensor.ndim or list(call["src"].shape) != rest:
        return None
    if not -tensor.shape[dim] <= index < tensor.shape[dim]:
        return None
    position = index + tensor.shape[dim] if index < 0 else index

    def insert(share: Share, tensor: Tensor, source: Tensor, *_: Any) -> Tensor:
        local = share.count_before(dim, position)
        if share.count_before(dim, position + 1) == local:
            return tensor.clone()
        return tensor.select_scatter(source, dim, local)

    inputs = [numbered(tensor.ndim), reduced(tensor.ndim, [dim], False)]
    return _inserting(call, inputs, local=insert, when=[dim])


@rule(aten.diagonal_scatter)
def _diagonal_scatter(call: Call) -> Signature | None:
    tensor, pair = call["self"], (call.dim("dim1"), call.dim("dim2"))
    rest = [size for dim, size in enumerate(tensor.shape) if dim not in pair]
    if list(call["src"].shape[:-1]) != rest:
        return None
    inputs = [numbered(tensor.ndim, whole=pair), [*reduced(tensor.ndim, pair, False), None]]
    return _inserting(call, inputs)
