"""Reusing a plan for sizes that it was not made for, as a growing key-value cache needs.

Calls are of one family if they differ only in the sizes of dimensions that are not split. Where
the plan of one simply runs the operator on the local tensors, so does the plan of any other. The
sizes that differ are then read off the local results.
"""

from typing import Any, NamedTuple

from torch import Tensor

from dtensor._layout.layout import Layout, SymbolicLayout
from dtensor._layout.sizes import is_static
from dtensor._layout.strides import memory_order, strides_in_order
from dtensor._planning.cache import new_table, recall, remember
from dtensor._planning.plan import Plan
from dtensor._runtime.kernel import bind_kernel
from dtensor._torch import Operator, kernel_of


class _Result(NamedTuple):
    layout: Layout
    local_lengths: dict[int, int]
    """Of the dimensions that are split."""
    order: list[int]


_families: dict[Any, list[_Result]] = new_table()


def family_key(key: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """The key of a call, without the sizes that its family leaves open."""
    parts = []
    for part in key:
        if type(part) is Layout:
            form = _form(part.shape, part.stride, {shard.dim for _, shard in part.splits})
            part = (part.mesh, part.placements, part.order, part.dtype, form)
        elif type(part) is tuple and part and part[0] is Tensor:
            if any(type(size) is not int for size in part[1]):
                return None
            part = (Tensor, part[3], _form(part[1], part[2], set()))
        elif type(part) is SymbolicLayout:
            return None
        parts.append(part)
    return tuple(parts)


def _form(shape: tuple[int, ...], stride: tuple[int, ...], split: set[int]) -> tuple[int, ...]:
    sizes = [size if size < 2 or dim in split else -1 for dim, size in enumerate(shape)]
    steps = sorted({0, *stride})
    return (*sizes, *map(steps.index, stride))


def learn(family: object, plan: Plan, rank: int) -> None:
    call, coordinate = plan.call, plan.call.mesh.coordinate_of(rank)
    layouts = plan.results if type(plan.results) is tuple else (plan.results,)
    if (
        family is None
        or coordinate is None
        or not plan.splits
        or call.schema.is_view
        or call.schema.written
        or plan.targets != call.operands
        or any(p.is_partial() for operand in call.operands for p in operand.placements)
        or not all(type(layout) is Layout and _is_dense(layout) for layout in layouts)
        or bind_kernel(plan, coordinate) is not kernel_of(call.op)
    ):
        return
    results = []
    for layout in layouts:
        shape = layout.local_shape(coordinate)
        lengths = {shard.dim: shape[shard.dim] for _, shard in layout.splits}
        results.append(_Result(layout, lengths, memory_order(layout.stride)))
    remember(_families, family, results)


def _is_dense(layout: Layout) -> bool:
    """Whether the strides are those of a copy, apart from dimensions of size 1."""
    triples = zip(layout.shape, layout.stride, layout.dense().stride, strict=True)
    return layout.offset == 0 and all(size == 1 or a == b for size, a, b in triples)


def run(
    family: object, op: Operator, args: list[Any], kwargs: dict[str, Any]
) -> tuple[Any, Any] | None:
    """The local results and their layouts; None if the call must be planned after all."""
    if (results := recall(_families, family)) is None:
        return None
    try:
        local = kernel_of(op)(*args, **kwargs)
    except Exception:
        return None  # Planning raises the error that the global shapes give, on every rank.
    if isinstance(local, Tensor):
        layout = _resized(results[0], local)
        return None if layout is None else (local, layout)
    layouts = tuple(map(_resized, results, local))
    return None if None in layouts else (local, layouts)


def _resized(result: _Result, local: Tensor | None) -> Layout | None:
    like = result.layout
    if local is None or local.ndim != like.ndim:
        return None
    shape = list(local.shape)
    if not is_static(*shape):
        return None
    for dim, length in result.local_lengths.items():
        if shape[dim] != length:
            return None
        shape[dim] = like.shape[dim]
    return like.resized(tuple(shape), strides_in_order(shape, result.order))
