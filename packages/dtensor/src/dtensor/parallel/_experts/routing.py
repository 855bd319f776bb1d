"""Bringing each token together with its experts, on local tensors."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import funcol
from dtensor._caches import cached
from dtensor._layout import split
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import Shard
from dtensor._moves.control import Control
from dtensor._moves.runs import Run
from dtensor._torch import assert_on_device, unrecorded
from dtensor.parallel._experts.calls import Compute
from dtensor.parallel._experts.forms import count_ids

_BAD_IDS = (
    "The routing names an expert that does not exist, or its counts are negative, not whole or "
    "more than the rows."
)


class Deal(NamedTuple):
    """The experts of each rank along their mesh dimension, and the caller's place there."""

    ranks: tuple[int, ...]
    experts: tuple[range, ...]
    place: int
    has_few_sizes: bool
    """Whether the experts run on DTensors, whose sizes are keys of plans."""

    @property
    def own(self) -> range:
        return self.experts[self.place]

    @property
    def total(self) -> int:
        return self.experts[-1].stop


@cached
def deal_of(mesh: DeviceMesh | None, count: int, has_few_sizes: bool, rank: int) -> Deal:
    ranks = (rank,) if mesh is None else mesh.ranks
    lengths = (split.local_length(Shard(0), count, len(ranks), i) for i in range(len(ranks)))
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return Deal(ranks, tuple(itertools.starmap(range, bounds)), ranks.index(rank), has_few_sizes)


def check_ids(ids: Tensor, count: int, peers: Sequence[int], run: Run) -> None:
    """Raise, together with `peers` that have other tokens. An id of `count` stands for none."""
    is_sound = ((ids >= 0) & (ids <= count)).all()
    if not (run.may_branch and ids.is_cpu):
        assert_on_device(is_sound, _BAD_IDS)
        return
    is_bad = run.has_values and not is_sound
    if len(peers) > 1:
        is_bad = Control("agreeing on errors", peers, run).most(int(is_bad)) != [0]
    if is_bad:
        raise IndexError(_BAD_IDS)


def masking(
    compute: Compute, tokens: Tensor, ids: Tensor, weights: Tensor | None, deal: Deal
) -> Tensor:
    """The own experts' term of the result, with shapes that the routing does not change."""
    is_foreign = (ids < deal.own.start) | (ids >= deal.own.stop)
    if weights is None:
        return compute(tokens, ids, None).masked_fill(is_foreign, 0)
    return compute(tokens, ids.clamp(max=deal.total - 1), weights.masked_fill(is_foreign, 0))


def selecting(
    compute: Compute, tokens: Tensor, ids: Tensor, weights: Tensor | None, deal: Deal, run: Run
) -> Tensor:
    """The same term, with no work for the other ranks' experts. The host reads the routing."""
    ascending, order = ids.reshape(-1).sort(stable=True)
    counts = _counts(ids, deal.total, run)
    own = slice(sum(counts[: deal.own.start]), sum(counts[: deal.own.stop]))
    sources = order[own] // ids.shape[1]
    rows = _each(compute, tokens.index_select(0, sources), ascending[own], weights, deal)
    return _combined(rows, sources, weights, order[own], len(tokens))


def exchanging(
    compute: Compute,
    tokens: Tensor,
    ids: Tensor,
    weights: Tensor | None,
    deal: Deal,
    run: Run,
) -> Tensor:
    """The whole result for the caller's tokens, which travel to their experts and back.

    Only rows travel. Their counts tell the receiver each one's expert, and the weights stay.
    """
    counts = _counts(ids, deal.total, run)
    table = [counts]
    if run is not Run.META:
        table = Control("counting tokens for experts", deal.ranks, run).rows(*counts)
    table = table if run.has_values else table * len(deal.ranks)
    if any(row[-1] for row in table):
        raise IndexError(_BAD_IDS)
    sent = [sum(counts[experts.start : experts.stop]) for experts in deal.experts]
    arriving = [row[deal.own.start : deal.own.stop] for row in table]
    received = list(map(sum, arriving))
    order = ids.reshape(-1).argsort(stable=True)[: sum(sent)]
    sources = order // ids.shape[1]
    rows = _send(tokens.index_select(0, sources), received, sent, deal)
    repeats = torch.tensor(list(itertools.chain(*arriving)), dtype=torch.int64, device=ids.device)
    experts = torch.arange(deal.own.start, deal.own.stop, device=ids.device).repeat(len(table))
    experts = experts.repeat_interleave(repeats, output_size=sum(received))
    if weights is None:
        experts, by_expert = experts.sort(stable=True)
        rows = _each(compute, rows.index_select(0, by_expert), experts, None, deal)
        rows = rows.index_select(0, by_expert.argsort())
    else:
        rows = _each(compute, rows, experts, weights, deal)
    return _combined(_send(rows, sent, received, deal), sources, weights, order, len(tokens))


def _counts(ids: Tensor, count: int, run: Run) -> list[int]:
    """The tokens of each expert, then those of none, then the bad ids. A prediction's are even."""
    if not run.has_values:
        share, rest = divmod(ids.numel(), count)
        return [*(share + (expert < rest) for expert in range(count)), 0, 0]
    with unrecorded():
        return count_ids(ids.clamp(-1, count + 1).remainder(count + 2), count + 2).tolist()


def _send(rows: Tensor, received: list[int], sent: list[int], deal: Deal) -> Tensor:
    return funcol.wait_tensor(funcol.all_to_all_single(rows, received, sent, deal.ranks))


def _each(compute: Compute, rows: Tensor, ids: Tensor, like: Tensor | None, deal: Deal) -> Tensor:
    """What its expert makes of each row. `like` are the call's weights, if it has any.

    Modules fail on no rows at all, so there is at least one. For few sizes, their number is one
    of four in each doubling.
    """
    count = len(rows)
    step = 1 << max(count.bit_length() - 3, 0) if deal.has_few_sizes else 1
    if padding := max(-(-count // step), 1) * step - count:
        rows = torch.constant_pad_nd(rows, [0, 0, 0, padding])
        ids = torch.constant_pad_nd(ids, [0, padding], deal.own.stop - 1)
    weights = None if like is None else like.new_ones(len(rows), 1)
    results = compute(rows, ids.unsqueeze(1), weights)
    return results[:count] if padding else results


def _combined(
    rows: Tensor, sources: Tensor, weights: Tensor | None, slots: Tensor, count: int
) -> Tensor:
    """For each of `count` tokens, the weighted sum of its rows, rounded once."""
    terms = rows.to(torch.promote_types(rows.dtype, torch.float32))
    if weights is not None:
        terms = terms * weights.reshape(-1, 1).index_select(0, slots)
    total = terms.new_zeros(count, rows.shape[1])
    if total.is_cpu:
        return total.index_add_(0, sources, terms).to(rows.dtype)
    # An accelerator's `index_add_` sums in an order that changes from run to run.
    return total.index_put_((sources,), terms, accumulate=True).to(rows.dtype)
