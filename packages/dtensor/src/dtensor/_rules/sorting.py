"""Sorting, order statistics, searching and scans. Most need their dimension whole."""

import math
from typing import Any

import torch
from torch import Tensor

from dtensor._layout.layout import Layout
from dtensor._layout.positions import as_range
from dtensor._layout.sizes import estimate
from dtensor._moves.pieces import fill_with_identity, put
from dtensor._moves.runs import Run, run_of
from dtensor._moves.share import Share
from dtensor._planning.call import Call
from dtensor._planning.declaring import rule
from dtensor._planning.record import ValueCheck
from dtensor._planning.signature import Dims, Signature
from dtensor._rules import lookups
from dtensor._rules.contiguous import on_contiguous
from dtensor._rules.dims import along, numbered, reduced, replaced
from dtensor._rules.reductions import summation_dtype

aten = torch.ops.aten

rule([aten.sort.default, aten.sort.stable, aten.cumprod, aten.cummax, aten.cummin])(along)
rule([aten.logcumsumexp, aten._logcumsumexp])(along)


@rule(aten.cumsum)
def _cumsum(call: Call) -> Signature:
    """Each rank adds to its own running sums the totals of the ranks before it."""
    tensor, dim, dtype = call["self"], call.dim(), call.results[0].dtype
    is_interleaved = any(p.is_shard(dim) and p.period is not None for p in tensor.placements)
    if tensor.ndim == 0 or is_interleaved or dtype == torch.bool or not lookups.can_mask(dtype):
        return along(call, linear="self")
    wide = summation_dtype(dtype) if dtype.is_floating_point else dtype

    def scan(share: Share, tensor: Tensor, *_: Any, **__: Any) -> Tensor:
        terms = tensor.to(dtype)
        totals = share.all_gather(terms.sum(dim, keepdim=True, dtype=wide), dim, dim)
        sums, own = terms.cumsum(dim, dtype=wide), as_range(share.positions(dim))
        for place, bounds in enumerate(map(as_range, share.all_positions(dim))):
            if own and bounds and bounds[0] < own[0]:
                sums += totals.narrow(dim, place, 1)
        return sums.to(dtype)

    return along(call, whole=(), linear="self", local=scan, when=[dim], communicates=True)


@rule([aten.kthvalue, aten.median.dim, aten.nanmedian.dim, aten.mode])
def _order_statistic(call: Call) -> Signature:
    ndim, dim = call["self"].ndim, call.dim()
    return Signature([numbered(ndim, whole=[dim])], [reduced(ndim, [dim], call["keepdim"])])


@rule(aten.topk)
def _topk(call: Call) -> Signature:
    tensor, dim, k, largest = call["self"], call.dim(), call["k"], call["largest"]
    candidates = (estimate(k) + 1) * math.prod(call.mesh.shape)
    # A candidate travels with its position. Unsorted results come in an order that only the
    # whole row decides.
    saves = tensor.ndim and 4 * candidates <= estimate(tensor.shape[dim])
    if not (saves and call["sorted"] and lookups.can_mask(tensor.dtype)):
        return along(call)

    def select(share: Share, tensor: Tensor, *_: Any) -> Any:
        if (run := run_of(tensor)).may_branch:
            values, positions = _best_of_all(share, tensor, dim, k + 1, largest)
            ahead, behind = values.narrow(dim, 0, k), values.narrow(dim, 1, k)
            if run is Run.PREDICTED or (ahead > behind if largest else ahead < behind).all():
                return ahead.contiguous(), positions.narrow(dim, 0, k).contiguous()
        # Which of equal values the kernel picks depends on all the others.
        shape = [share.size(dim) if d == dim else size for d, size in enumerate(tensor.shape)]
        whole = tensor.new_full(shape, lookups.nothing(tensor.dtype))
        put(whole, {dim: share.positions(dim)}, tensor)
        return tuple(share.all_reduce(whole, "sum", dim).topk(k, dim, largest))

    inputs, result = [numbered(tensor.ndim)], replaced(tensor.ndim, dim, None)
    return Signature(inputs, [result], reduce=None, local=select, when=[dim], communicates=True)


def _best_of_all(
    share: Share, tensor: Tensor, dim: int, count: int, largest: bool
) -> tuple[Tensor, Tensor]:
    """The `count` best values of all ranks, in order, and their global positions."""
    found, local = tensor.topk(min(count, tensor.size(dim)), dim, largest)
    shape = [count if d == dim else size for d, size in enumerate(tensor.shape)]
    values = fill_with_identity(tensor.new_empty(shape), "max" if largest else "min")
    positions = local.new_zeros(shape)
    values.narrow(dim, 0, found.size(dim)).copy_(found)
    positions.narrow(dim, 0, found.size(dim)).copy_(share.indices(dim, tensor.device)[local])
    best, among = share.all_gather(values, dim, dim).topk(count, dim, largest)
    return best, share.all_gather(positions, dim, dim).gather(dim, among)


@rule(aten.searchsorted.Tensor, value_check=ValueCheck("sorter", lambda call: call["sorter"]))
def _searchsorted(call: Call) -> Signature | None:
    sequence, values = call["sorted_sequence"], call["self"]
    if sequence.ndim == 0 or (sequence.ndim > 1 and sequence.shape[:-1] != values.shape[:-1]):
        return None
    rows, dims = numbered(sequence.ndim, whole=[sequence.ndim - 1]), numbered(values.ndim)
    inputs = {"sorted_sequence": rows, "self": dims, "sorter": rows}
    return Signature(inputs, [dims], local=on_contiguous)


rule(aten.bucketize.Tensor, "..., _ -> ...", local=on_contiguous)


@rule(aten.isin)
def _isin(call: Call) -> Signature:
    dims = numbered(call.results[0].ndim)
    inputs: dict[str, Dims] = {"elements": dims}
    if isinstance(tests := call.get("test_elements"), Layout):
        inputs["test_elements"] = [f"t{dim}" for dim in range(tests.ndim)]
    return Signature(inputs, [dims], reduce="min" if call["invert"] else "max")
