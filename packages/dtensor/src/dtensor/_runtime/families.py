"""Answering a miss with no planning, for sizes that are new, as a growing key-value cache needs.

Calls are of one family if they differ only in sizes. Where the plan of one simply runs the
operator on the local tensors, so does the plan of any other, and only the results' sizes remain to
be found. A call gets the layouts that planning would give, so ranks agree whatever each has cached.
"""

import copy
import operator
from collections.abc import Sequence
from itertools import accumulate
from types import NoneType
from typing import Any, NamedTuple, final

import torch

from dtensor._caches import new_table, recall, remember
from dtensor._layout import split
from dtensor._layout.forms import fills_ranks, form_of, outline
from dtensor._layout.groups import members_dim
from dtensor._layout.layout import Layout, SymbolicLayout
from dtensor._layout.placement import Shard
from dtensor._layout.sizes import is_static
from dtensor._layout.strides import memory_order, strides_in_order
from dtensor._planning.call import Slot
from dtensor._planning.factors import factors_of, fit
from dtensor._planning.plan import Plan
from dtensor._planning.route import Kind, route
from dtensor._runtime.lowering import Moving, local_view, own_kernel
from dtensor._runtime.program import Effect, Program, unwrap
from dtensor._runtime.sharded import Sharded
from dtensor._torch import kernel_of, unobserved, without_modes

_families: dict[Any, Any] = new_table()

with without_modes(), torch.inference_mode(False):
    _ENDLESS = torch.empty(2**62, dtype=torch.uint8, device="meta")


def family_of(key: tuple[Any, ...], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """None if the call has to be planned, whatever others have been."""
    record = key[1]
    if record.blind_to == "no size" or SymbolicLayout in map(type, key):
        return None
    if not record.schema.is_view:
        return _Operators(key, args, kwargs)
    is_usual = (
        record.blind_to == "all sizes" and type(key[3]) is Layout and list not in map(type, key)
    )
    return _Views(key, args, kwargs) if is_usual and fills_ranks(key[3]) else None


class _Result(NamedTuple):
    layout: Layout
    order: list[int]
    split: dict[int, tuple[int, int]]
    """For each dimension that is split, the operand and its dimension that are as long."""


class _Learnt(NamedTuple):
    results: list[_Result | None]
    pinned: list[tuple[Slot, int, int]]
    """The operand, dimension and size of each that is not split, and yet shapes a split."""
    slices: Moving | None
    """How the ranks of a group first take their own heads."""


@final
class _Operators:
    """The kernel runs, and sizes are read off its results, or for a split off the operands."""

    def __init__(self, key: tuple[Any, ...], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        (self.rank, self.record), self.args, self.kwargs = key[:2], args, kwargs
        self.operands = [part for part in key if type(part) is Layout]
        self.sizes = tuple([x.shape[shard.dim] for x in self.operands for _, shard in x.splits])
        # No rank sees the sizes of split dimensions, so the key must say which of them are equal.
        self.key = (*map(_without_sizes, key), *map(self.sizes.index, self.sizes))

    def answer(self) -> tuple[Program, Program] | None:
        """As `lower` does. The kernel has then run already."""
        known = recall(_families, self.key) or recall(_families, (self.key, self.sizes))
        if known is None or type(known) is Program:
            return known and (known, known)
        kernel = own_kernel(self.record, self.args, self.kwargs)
        known, pinned, slices = known
        if any(slot.get(self.args, self.kwargs).shape[dim] != size for slot, dim, size in pinned):
            return None
        if slices is not None:
            moving = copy.copy(slices)
            moving.kernel, kernel = kernel, moving
        positional, named = unwrap(self.args, self.kwargs)
        try:
            local = kernel(*positional, **named)
        except Exception:
            return None  # Planning raises the error that the global shapes give, on every rank.
        parts = local if type(local) is tuple else (local,)
        layouts = tuple(map(self._resized, known, parts))
        if any(layout is NotImplemented for layout in layouts):
            return None
        results = layouts if type(local) is tuple else layouts[0]
        return Program(kernel, results), Program(lambda *_, **__: local, results)

    def _resized(self, result: _Result | None, local: Any) -> Any:
        """What stands for `local` among a program's results, or NotImplemented."""
        if result is None or local is None:  # Such as attention's lengths, which no rank divides.
            return local if local is None or type(local) is int else NotImplemented
        like, order, split = result
        if len(shape := list(local.shape)) != len(order) or not is_static(*shape):
            return NotImplemented
        for dim, (index, source) in split.items():
            shape[dim] = self.operands[index].shape[source]
        layout = like.resized(tuple(shape), strides_in_order(shape, order))
        coordinate = like.mesh.coordinate_of(self.rank)
        fits = coordinate and layout.local_shape(coordinate) == local.shape
        return layout if fits else NotImplemented

    def learn(self, plan: Plan, program: Program) -> None:
        call = plan.call
        slices = None if plan.targets == call.operands else _slices_in_group(plan, program)
        if self.rank not in call.mesh.ranks or (plan.targets != call.operands and not slices):
            return
        if all(target.is_replicated for target in plan.targets):
            remember(_families, self.key, program)  # It knows no size.
            return
        layouts = plan.results if type(plan.results) is tuple else (plan.results,)
        is_blind = self.record.blind_to == "all sizes"
        kernel = slices.kernel if slices else program.kernel
        others = (int, NoneType) if is_blind else ()
        if (
            not plan.splits
            or call.schema.written
            or any(p.is_partial() for operand in call.operands for p in operand.placements)
            or not all(_is_dense(x) if type(x) is Layout else type(x) in others for x in layouts)
            or kernel is not own_kernel(self.record, self.args, self.kwargs)
        ):
            return
        pairs = zip(call.slots, plan.targets, strict=True)
        targets = [x for slot, x in pairs if isinstance(slot.get(self.args, self.kwargs), Sharded)]
        results = [
            _Result(x, memory_order(x.stride), _sources(x, targets)) if type(x) is Layout else None
            for x in layouts
        ]
        if all(s.dim in split for x, _, split in filter(None, results) for _, s in x.splits):
            is_general = is_blind and not slices and _splits_whole_factors(plan)
            key = self.key if is_general else (self.key, self.sizes)
            remember(_families, key, _Learnt(results, _pinned(plan), slices))


def _sources(result: Layout, operands: list[Layout]) -> dict[int, tuple[int, int]]:
    def dealing(layout: Layout, dim: int) -> Any:
        return layout.shape[dim], [(m, shard.along(0)) for m, shard in layout.splits_of(dim)]

    return {
        own.dim: (index, shard.dim)
        for _, own in result.splits
        for index, operand in enumerate(operands)
        for _, shard in operand.splits
        if dealing(operand, shard.dim) == dealing(result, own.dim)
    }


def _pinned(plan: Plan) -> list[tuple[Slot, int, int]]:
    """Such as the number of key heads, where the queries of each are divided."""
    call = plan.call
    if plan.signature is None or (factors := fit(plan.signature, call)) is None:
        return []
    axes = [set(factors_of(axis)) for each in factors.inputs + factors.outputs for axis in each]
    related = set().union(*(axis for axis in axes if axis & plan.splits.keys()))
    return [
        (slot, dim, operand.shape[dim])
        for slot, operand, each in zip(call.slots, call.operands, factors.inputs, strict=True)
        for dim, axis in enumerate(each)
        if related.intersection(factors_of(axis)) and not operand.splits_of(dim)
    ]


def _slices_in_group(plan: Plan, program: Program) -> Moving | None:
    at = members_dim(plan.call.mesh)
    if at is None or type(program.kernel) is not Moving:
        return None
    hops = [hop for hops in map(route, plan.call.operands, plan.targets) for hop in hops]
    are_slices = all(hop.kind is Kind.SLICE and hop.mesh_dims == (at,) for hop in hops)
    return program.kernel if are_slices else None


def _without_sizes(part: Any) -> Any:
    if type(part) is Layout:
        return part.form or form_of(part)
    if type(part) is tuple and is_static(*part[0], *part[1]):
        return part[2], outline(part[0], part[1])
    return part


def _is_dense(layout: Layout) -> bool:
    """Whether the strides are those of a copy, apart from dimensions of size 1."""
    triples = zip(layout.shape, layout.stride, layout.dense().stride, strict=True)
    return layout.offset == 0 and all(size == 1 or a == b for size, a, b in triples)


def _splits_whole_factors(plan: Plan) -> bool:
    """Whether each split dimension is one whole factor, which may then have any size."""
    sizes = {m: plan.sizes[factor] for factor, chain in plan.splits.items() for m, _ in chain}
    return all(
        operand.shape[shard.dim] == sizes.get(mesh_dim)
        for operand in plan.call.operands
        for mesh_dim, shard in operand.splits
    )


@final
class _Views:
    """A meta tensor gives the sizes. The view lies as an earlier one that deals memory alike."""

    def __init__(self, key: tuple[Any, ...], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.rank, self.record, _, base = key[:4]
        self.base, self.key, self.kernel = base, None, own_kernel(self.record, args, kwargs)
        try:
            with unobserved():
                whole = _ENDLESS.as_strided(base.shape, base.stride, base.offset)
                view = kernel_of(self.record.op)(whole, *args[1:], **kwargs)
        except Exception:
            return  # Planning raises it.
        shape, stride = tuple(view.shape), view.stride()
        self.geometry, self.dealt = (shape, stride, view.storage_offset()), _dealt(base)
        spans = [base.stride[s.dim] * _period(base, m, s) for m, s in base.splits]
        dims = [_spanning(shape, stride, span) for span in spans]
        if None in dims or None in [_spanning(base.shape, base.stride, span) for span in spans]:
            return
        if self.record.local_view is None:
            # The local view gets the same arguments, so they must leave split dimensions alone.
            pairs = zip(dims, base.splits, strict=True)
            fits = all(shape[dim or 0] == base.shape[shard.dim] for dim, (_, shard) in pairs)
        else:
            fits = view.numel() != whole.numel() or 0 in shape or _nest(base.shape, shape)
        if fits and 0 not in shape:  # The planner would give dimensions of size 1 no split.
            self.key = (self.record, form_of(base), *dims, *[size == 1 for size in shape])

    def answer(self) -> tuple[Program, Program] | None:
        like, coordinate = recall(_families, self.key), self.base.mesh.coordinate_of(self.rank)
        if like is None or coordinate is None:
            return None
        result = like.resized(*self.geometry)
        if not all(shard.is_plain for _, shard in like.splits):
            result = result.placed(like.placements, like.order)  # They may be spelt otherwise now.
        if _dealt(result) != self.dealt or not fills_ranks(result):
            return None
        program = local_view(self.record, self.kernel, result, coordinate)
        return program, program

    def learn(self, plan: Plan, program: Program) -> None:
        if self.key and program.effect is Effect.VIEWS and _dealt(plan.results) == self.dealt:
            remember(_families, self.key, plan.results)


def _period(layout: Layout, mesh_dim: int, shard: Shard) -> int:
    return _period_in_group(layout, mesh_dim) or sum(
        length for length, _ in shard.sections(layout.shape[shard.dim])
    )


def _period_in_group(layout: Layout, mesh_dim: int) -> int | None:
    """That of a split within groups, if it deals as it would with no split across them."""
    shard = layout.placements[mesh_dim]
    if mesh_dim != members_dim(layout.mesh) or not isinstance(shard, Shard):
        return None
    (first, outer), *inner = layout.splits_of(shard.dim)
    if len(inner) != 1 or first != mesh_dim - 1:
        return None
    size, ways = layout.shape[shard.dim], layout.mesh.shape[first]
    (whole, unit), *more = outer.sections(size)
    lengths = split.local_lengths(outer, size, ways)
    (period, _), *others = shard.sections(lengths[0])
    is_regular = not (more or others or whole % period or split.chunk(whole, unit, ways) % period)
    return period if is_regular else None


def _spanning(shape: Sequence[int], stride: Sequence[int], span: int) -> int | None:
    """The one dimension within which a distance of `span` elements ends."""
    dims = [dim for dim, step in enumerate(stride) if step < span <= step * shape[dim]]
    return dims[0] if len(dims) == 1 else None


def _dealt(layout: Layout) -> dict[int, Any]:
    """How each mesh dimension deals out the tensor's memory, whatever its dimensions are."""
    found: dict[int, Any] = {}
    for m, shard in layout.splits:
        size, step = layout.shape[shard.dim], layout.stride[shard.dim]
        *outer, (last, _) = layout.splits_of(shard.dim)
        inner = _period_in_group(layout, last) if outer else None
        (period, unit), *more = shard.sections(inner if inner and m == last else size)
        if more or size % period or (outer and not inner):
            found[m] = (step, size, shard.unit, shard.period)
        else:
            found[m] = (step * split.chunk(period, unit, layout.mesh.shape[m]), step * period)
    return found


def _nest(before: Sequence[int], after: Sequence[int]) -> bool:
    """Whether a reshape only joins and cuts dimensions. The planner may move for any other."""
    ends = sorted({*accumulate(before, operator.mul), *accumulate(after, operator.mul)})
    return not any(map(operator.mod, ends[1:], ends))
