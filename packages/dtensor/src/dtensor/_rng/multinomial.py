"""Sampling categories from rows of weights. Each rank samples from its own rows."""

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Generator, Tensor

from dtensor._layout.layout import Layout
from dtensor._layout.mesh import rebuild_mesh
from dtensor._layout.placement import REPLICATE
from dtensor._layout.strides import memory_order, strides_in_order
from dtensor._moves.moves import move
from dtensor._moves.pieces import blank_part, put, take
from dtensor._moves.runs import Run, run_of
from dtensor._rng import fused
from dtensor._rng.blocks import PIECE
from dtensor._rng.distributions import Distribution
from dtensor._rng.generators import Condition, adopt
from dtensor._rng.library import define
from dtensor._rng.mode import counter_based_rng, is_counter_based
from dtensor._rng.operators import fill_part
from dtensor._runtime.sharded import Sharded
from dtensor._torch import unrecorded
from dtensor._torch.dynamo import in_compiler

aten = torch.ops.aten


def is_batch(weights: Sharded) -> bool:
    if (run := run_of(weights._local_tensor)).is_recorded:
        return weights.ndim == 2 and weights._layout.mesh.get_coordinate() is not None
    return weights.ndim == 2 and run is not Run.META and weights.numel() > 0


def sample(weights: Sharded, count: int, replacement: bool, generator: Generator | None) -> Sharded:
    way = _recorded if run_of(weights._local_tensor).is_recorded else _eager
    return way(weights, count, replacement, generator)


def _eager(weights: Sharded, count: int, replacement: bool, generator: Generator | None) -> Sharded:
    source = weights._layout
    whole_rows = [p if p.is_shard(0) else REPLICATE for p in source.placements]
    layout = source.placed(whole_rows, source.order)
    local = move(weights._current(), source, layout, cause=aten.multinomial.default)
    rows, categories = layout.shape
    with unrecorded():  # PyTorch's kernel refuses what is wrong with the arguments.
        trial = torch.ones(1, categories, dtype=layout.dtype, device="cpu")
        torch.multinomial(trial, count, replacement, generator=Generator())
    coordinate = layout.mesh.get_coordinate()
    local = local.reshape(-1, categories) if coordinate is None else local
    condition = Condition(
        ((local >= 0) & local.isfinite()).all(1) & (local > 0).any(1),
        "invalid multinomial distribution: the probability tensor contains either `inf`, `nan` "
        "or element < 0, or a row that sums to 0.",
    )
    counter_based = is_counter_based(adopt(layout.mesh, generator, local, condition))

    def noise(like: Layout, distribution: Distribution) -> Tensor:
        fill_part(part := blank_part(local, like), like, distribution, counter_based)
        return part.view(-1, like.shape[1])

    result = Layout.of(
        layout.mesh, layout.placements, (rows, count), torch.int64, order=layout.order
    )
    if count == 1 or not replacement:
        # Each category waits an exponential time, at the rate of its weight. The first ones win.
        speeds = local / noise(
            layout.dense(), Distribution(aten.exponential_.default, (), generator)
        )
        chosen = speeds.argmax(1, keepdim=True) if count == 1 else speeds.topk(count).indices
    elif counter_based:
        bounds = local.double().cumsum(1).contiguous()
        uniform = Distribution(aten.uniform_.default, (), generator)
        points = (1 - noise(result.dense(torch.float64), uniform)) * bounds[:, -1:]
        chosen = torch.searchsorted(bounds, points)
    elif fused.applies_to(local):
        chosen = _among_all_rows(local, layout, count, generator)
    else:
        chosen = _row_by_row(local, layout, count, generator)
    return weights._wrap(chosen.flatten() if coordinate is None else chosen, result)


def _recorded(
    weights: Sharded, count: int, replacement: bool, generator: Generator | None
) -> Sharded:
    """A graph gathers the weights, and its operator then samples as eager code does."""
    source, target = weights._layout, weights._layout.replicated()
    whole = move(weights._current(), source, target, cause=aten.multinomial.default).detach()
    # As for any draw, a compiled graph reads the mode when it runs.
    options = (replacement, not in_compiler() and is_counter_based(None), generator)
    chosen = _SAMPLE(whole, list(source.mesh.ranks), memory_order(source.stride), count, *options)
    return weights._wrap(chosen, Layout.like(chosen, source.mesh))


def _sample_whole(
    whole: Tensor,
    ranks: Sequence[int],
    order: Sequence[int],
    count: int,
    replacement: bool,
    counter_based: bool,
    generator: Generator | None,
    after: Tensor | None = None,
) -> Tensor:
    if whole.numel() == 0:
        return torch.multinomial(whole, count, replacement)
    mesh = rebuild_mesh(whole.device.type, tuple(ranks), (len(ranks),))
    # The numbers follow the order in memory, which a compiler may have changed.
    whole = whole.new_empty_strided(whole.shape, strides_in_order(whole.shape, order)).copy_(whole)
    with counter_based_rng() if counter_based else contextlib.nullcontext():
        weights = Sharded._wrap(whole, Layout.like(whole, mesh))
        return _eager(weights, count, replacement, generator)._local_tensor.contiguous()


_SAMPLE: Callable[..., Tensor] = define(
    "sample",
    [
        *("Tensor weights", "int[] ranks", "int[] order", "SymInt count"),
        *("bool replacement", "bool counter_based", "Generator? generator"),
    ],
    _sample_whole,
    lambda weights, ranks, order, count, *_: weights.new_empty(
        weights.size(0), count, dtype=torch.int64
    ),
)


def _among_all_rows(
    local: Tensor, layout: Layout, count: int, generator: Generator | None
) -> Tensor:
    """An accelerator's numbers go by a row's position, so ones stand in for the others' rows."""
    coordinate = layout.mesh.get_coordinate()
    own = {0: () if coordinate is None else layout.positions(0, coordinate)}
    put(whole := local.new_ones(layout.shape), own, local)
    return take(torch.multinomial(whole, count, True, generator=generator), own).clone()


def _row_by_row(local: Tensor, layout: Layout, count: int, generator: Generator | None) -> Tensor:
    """The CPU kernel draws one double a sample, so a rank can skip the rows of the others."""
    coordinate = layout.mesh.get_coordinate()
    runs = () if coordinate is None else layout.positions(0, coordinate)
    assert isinstance(runs, tuple), "only a symbolic length gives a formula"
    parts, passed, used = [local.new_empty(0, count, dtype=torch.int64)], 0, 0
    for start, stop in (*runs, (layout.shape[0],) * 2):
        for left in range((start - passed) * count, 0, -PIECE):
            local.new_empty(min(left, PIECE), dtype=torch.float64).uniform_(generator=generator)
        if stop > start:
            own = local[used : used + stop - start]
            parts.append(torch.multinomial(own, count, True, generator=generator))
        passed, used = stop, used + stop - start
    return torch.cat(parts)
