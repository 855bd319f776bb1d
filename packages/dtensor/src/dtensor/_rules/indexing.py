"""Indexing by a list of tensors, as in `x[:, rows, columns]`, to read or to write."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtensor._layout.layout import Layout
from dtensor._layout.placement import REDUCTIONS
from dtensor._moves.share import Share
from dtensor._planning.call import Call
from dtensor._planning.declaring import rule
from dtensor._planning.record import ValueCheck
from dtensor._planning.signature import Signature, Term
from dtensor._rules import lookups
from dtensor._rules.dims import numbered

aten = torch.ops.aten

_MASKS = (torch.bool, torch.uint8)
_BAD_INDICES = ValueCheck("indices")
_Indices = Sequence[Tensor | None]


class _Selection(NamedTuple):
    """What integer indices select. Dimension `i` of the indexed tensor is factor `i`."""

    indexed: list[int]
    """The dimensions that have an index."""
    batch: list[str]
    """The factors of the indices, broadcast together."""
    terms: list[Term]
    shape: list[int]
    trailing: int
    """How many of the selection's dimensions come after `batch`."""
    indices: list[list[Term]]


def _selection(call: Call) -> _Selection | None:
    tensor = call["self"]
    given = {dim: index for dim, index in enumerate(call["indices"]) if index is not None}
    if not given or len(call["indices"]) > tensor.ndim:
        return None
    if any(index.dtype not in (torch.int32, torch.int64) for index in given.values()):
        return None
    ndim, indexed = max(index.ndim for index in given.values()), list(given)
    sizes = [1] * ndim
    for index in given.values():
        for place, size in enumerate(index.shape, ndim - index.ndim):
            if size != 1:
                if sizes[place] not in (1, size):
                    return None
                sizes[place] = size
    batch = [f"i{place}" for place in range(ndim)]
    # The indices' dimensions go in front, unless the indexed ones are neighbours.
    start = indexed[0] if indexed[-1] - indexed[0] == len(indexed) - 1 else 0
    kept = [dim for dim in range(tensor.ndim) if dim not in given]
    before, after = kept[:start], kept[start:]
    shape = [*(tensor.shape[d] for d in before), *sizes, *(tensor.shape[d] for d in after)]
    indices: list[list[Term]] = [[*batch[ndim - index.ndim :]] for index in given.values()]
    return _Selection(indexed, batch, [*before, *batch, *after], shape, len(after), indices)


def _broadcast(values: Layout, terms: Sequence[Term], shape: Sequence[int]) -> list[Term] | None:
    """The dimensions of `values` that fill `shape`; None if they do not fit it."""
    extra = values.ndim - len(shape)
    padding = max(extra, 0)
    wanted = [*[1] * padding, *shape][padding - extra :]
    if any(size not in (1, other) for size, other in zip(values.shape, wanted, strict=True)):
        return None
    return [*[None] * padding, *terms][padding - extra :]


@rule([aten.index.Tensor, aten._unsafe_index.Tensor], value_check=_BAD_INDICES)
def _index(call: Call) -> Signature | None:
    if (selection := _selection(call)) is None:
        return None
    tensor = call["self"]

    def read(share: Share, tensor: Tensor, indices: _Indices) -> Tensor:
        dims, local = [dim for dim in selection.indexed if share.is_divided(dim)], list(indices)
        held = None
        for dim, index in enumerate(indices):
            if index is not None and dim in dims:
                local[dim], found = lookups.localized(share, dim, index, wraps=True)
                found = found.to(tensor.device)
                held = found if held is None else held & found
        assert held is not None, "this runs only where an indexed dimension is divided"
        with lookups.naming_sizes(share, dims):
            values = share.op(lookups.readable(tensor, dims), local)
        return lookups.only(values, held[(..., *[None] * selection.trailing)])

    return Signature(
        [numbered(tensor.ndim), *selection.indices],
        [selection.terms],
        linear="self",
        commutes=REDUCTIONS,
        whole=() if lookups.can_mask(tensor.dtype) else selection.indexed,
        local=read,
        when=selection.indexed,
    )


@rule([aten.index_put, aten._index_put_impl, aten._unsafe_index_put], value_check=_BAD_INDICES)
def _index_put(call: Call) -> Signature | None:
    if call["values"].dtype != call["self"].dtype:
        return None
    if (selection := _selection(call)) is None:
        return _masked_put(call)
    if (values := _broadcast(call["values"], selection.terms, selection.shape)) is None:
        return None
    dims, accumulates = numbered(call["self"].ndim), call["accumulate"]

    def write(share: Share, tensor: Tensor, indices: _Indices, *args: Any, **kwargs: Any) -> Tensor:
        dims, local = [dim for dim in selection.indexed if share.is_divided(dim)], list(indices)
        padded = tensor
        for dim, index in enumerate(indices):
            if index is not None and dim in dims:
                spare = share.length(dim)
                local[dim], _ = lookups.localized(share, dim, index, wraps=True, spare=spare)
                padded = lookups.with_spare(padded, dim, share.size(dim))
        with lookups.naming_sizes(share, dims):
            return lookups.without_spares(share.op(padded, local, *args, **kwargs), tensor)

    return Signature(
        [dims, *selection.indices, values],
        [dims],
        linear="self values",
        added="self" if accumulates else (),
        commutes=("sum", "avg") if accumulates else REDUCTIONS,
        whole=() if accumulates else selection.batch,
        local=write,
        when=selection.indexed,
    )


def _masked_put(call: Call) -> Signature | None:
    """`x[mask] = values`. The mask can be divided if all that it selects get the same values."""
    tensor, values = call["self"], call["values"]
    given = [(dim, index) for dim, index in enumerate(call["indices"]) if index is not None]
    if len(given) != 1 or given[0][1].dtype not in _MASKS or given[0][1].ndim == 0:
        return None
    start, mask = given[0]
    stop = start + mask.ndim
    if tuple(mask.shape) != tuple(tensor.shape[start:stop]):
        return None
    after = tensor.ndim - stop
    count = values.shape[-after - 1] if values.ndim > after else 1
    dims = numbered(tensor.ndim, whole=range(start, stop) if count != 1 else ())
    shape = [*tensor.shape[:start], count, *tensor.shape[stop:]]
    if (terms := _broadcast(values, [*dims[:start], None, *dims[stop:]], shape)) is None:
        return None
    return Signature([dims, dims[start:stop], terms], [dims], linear="self values")


@rule([aten._unsafe_masked_index, aten._unsafe_masked_index_put_accumulate])
def _masked_index(call: Call) -> Signature | None:
    if (selection := _selection(call)) is None:
        return None
    dims = numbered(call["self"].ndim, whole=selection.indexed)
    mask = _broadcast(call["mask"], selection.terms, selection.shape)
    if mask is None:
        return None
    if call.get("values") is None:
        return Signature([dims, mask, *selection.indices], [selection.terms])
    if (values := _broadcast(call["values"], selection.terms, selection.shape)) is None:
        return None
    inputs = [dims, mask, *selection.indices, values]
    return Signature(inputs, [dims], linear="self values", added="self")
