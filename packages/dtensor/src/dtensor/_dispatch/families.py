"""Reusing a plan for sizes that it was not made for, as a growing key-value cache needs.

Calls are of one family if they differ only in sizes. Where the plan of one simply runs the
operator on the local tensors, so does the plan of any other. The sizes of the results are then
read off the local results, and off the operands for the dimensions that are split.
"""

from typing import Any, NamedTuple

from torch import Tensor

from dtensor._caches import new_table, recall, remember
from dtensor._layout.forms import form_of, outline
from dtensor._layout.launch import get_rank
from dtensor._layout.layout import Layout, SymbolicLayout
from dtensor._layout.sizes import is_static
from dtensor._layout.strides import memory_order, strides_in_order
from dtensor._planning.plan import Plan
from dtensor._planning.table import is_size_blind, rule_for
from dtensor._runtime.kernel import bind_kernel
from dtensor._runtime.views import Step
from dtensor._torch import kernel_of


class _Result(NamedTuple):
    layout: Layout
    order: list[int]
    split: list[tuple[int, int, int]]
    """Each dimension that is split, with the operand and its dimension that are as long."""


class Family(NamedTuple):
    """The family of one call."""

    key: tuple[Any, ...]
    sizes: tuple[int, ...]
    """Of the dimensions that are split."""
    operands: list[Layout]
    """Those that are not plain tensors."""


_results: dict[Any, list[_Result]] = new_table()
"""By a family's key; or by that and its sizes, where a plan holds only for those."""

_whole_steps: dict[Any, Step] = new_table()
"""Where all operands are replicated, a step knows no size."""


def family_of(key: tuple[Any, ...]) -> Family | None:
    """From the key of a call. None if a size is symbolic."""
    parts, operands = [], []
    sizes: list[int] = []
    for part in key:
        kind = type(part)
        if kind is Layout:
            operands.append(part)
            for _, shard in part.splits:
                sizes.append(part.shape[shard.dim])
            part = part.form or form_of(part)
        elif kind is tuple and part and part[0] is Tensor:
            if not is_static(*part[1], *part[2]):
                return None
            part = (Tensor, part[3], outline(part[1], part[2]))
        elif kind is SymbolicLayout:
            return None
        parts.append(part)
    # No rank sees the sizes of split dimensions, so the key must say which of them are equal.
    return Family((*parts, *map(sizes.index, sizes)), tuple(sizes), operands)


def learn(family: Family, plan: Plan, rank: int, step: Step) -> None:
    """Keep what a planned call tells about its family, if its plan holds for other sizes."""
    call, coordinate = plan.call, plan.call.mesh.coordinate_of(rank)
    if coordinate is None or call.schema.is_view or plan.targets != call.operands:
        return
    if all(operand.is_replicated for operand in call.operands):
        remember(_whole_steps, family.key, step)
        return
    layouts = plan.results if type(plan.results) is tuple else (plan.results,)
    if (
        not plan.splits
        or call.schema.written
        or any(p.is_partial() for operand in call.operands for p in operand.placements)
        or not all(type(layout) is Layout and _is_dense(layout) for layout in layouts)
        or bind_kernel(plan, coordinate) is not kernel_of(call.op)
    ):
        return
    results = []
    for layout in layouts:
        split = [_source(layout, shard.dim, family.operands) for _, shard in layout.splits]
        if None in split:
            return
        results.append(_Result(layout, memory_order(layout.stride), [s for s in split if s]))
    is_general = _holds_for_other_splits(plan)
    remember(_results, family.key if is_general else (family.key, family.sizes), results)


def _is_dense(layout: Layout) -> bool:
    """Whether the strides are those of a copy, apart from dimensions of size 1."""
    triples = zip(layout.shape, layout.stride, layout.dense().stride, strict=True)
    return layout.offset == 0 and all(size == 1 or a == b for size, a, b in triples)


def _source(result: Layout, dim: int, operands: list[Layout]) -> tuple[int, int, int] | None:
    def dealing(layout: Layout, dim: int) -> Any:
        return layout.shape[dim], [(m, shard.along(0)) for m, shard in layout.splits_of(dim)]

    for index, operand in enumerate(operands):
        for _, shard in operand.splits:
            if dealing(operand, shard.dim) == dealing(result, dim):
                return dim, index, shard.dim
    return None


def _holds_for_other_splits(plan: Plan) -> bool:
    """Whether each split dimension is one whole factor, which may then have any size."""
    sizes = {m: plan.sizes[factor] for factor, chain in plan.splits.items() for m, _ in chain}
    return is_size_blind(rule_for(plan.call.op)) and all(
        operand.shape[shard.dim] == sizes.get(mesh_dim)
        for operand in plan.call.operands
        for mesh_dim, shard in operand.splits
    )


def whole_step(family: Family) -> Step | None:
    return None if family.sizes else recall(_whole_steps, family.key)


def run(
    family: Family, kernel: Any, args: list[Any], kwargs: dict[str, Any]
) -> tuple[Any, Any] | None:
    """The local results and their layouts; None if the call must be planned after all."""
    results = recall(_results, family.key) or recall(_results, (family.key, family.sizes))
    if results is None:
        return None
    try:
        local = kernel(*args, **kwargs)
    except Exception:
        return None  # Planning raises the error that the global shapes give, on every rank.
    if isinstance(local, Tensor):
        layout = _resized(results[0], local, family.operands)
        return None if layout is None else (local, layout)
    layouts = tuple([_resized(*pair, family.operands) for pair in zip(results, local, strict=True)])
    return None if None in layouts else (local, layouts)


def _resized(result: _Result, local: Tensor | None, operands: list[Layout]) -> Layout | None:
    like, order, split = result
    if local is None or len(shape := list(local.shape)) != len(order) or not is_static(*shape):
        return None
    for dim, index, source in split:
        shape[dim] = operands[index].shape[source]
    layout = like.resized(tuple(shape), strides_in_order(shape, order))
    coordinate = like.mesh.coordinate_of(get_rank())
    return layout if coordinate and layout.local_shape(coordinate) == local.shape else None
