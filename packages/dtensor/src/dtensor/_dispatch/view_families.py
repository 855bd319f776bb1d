"""Reusing the plan of a view for sizes that it was not made for.

The operator itself gives the view's global geometry, on a meta tensor, and arithmetic tells where
each split lands in it. That guess counts once the planner has come to the same layout for a call
of the same form, with no move.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtensor._caches import new_table, recall, remember
from dtensor._layout import split
from dtensor._layout.forms import fills_ranks, form_of
from dtensor._layout.layout import Layout
from dtensor._layout.placement import Shard
from dtensor._planning.call import Call
from dtensor._planning.plan import Plan
from dtensor._planning.signature import Signature
from dtensor._planning.table import rule_for
from dtensor._runtime.sharded import Sharded
from dtensor._runtime.steps import DirectStep
from dtensor._runtime.views import Step, bind_view
from dtensor._torch import Operator, kernel_of, unobserved, without_modes

aten = torch.ops.aten

_Landing = tuple[int, Any, Any]
"""The dimension, unit and period of a split in the view."""


def _kept(base: Layout, shard: Shard, shape: Any, stride: Any) -> _Landing | None:
    """For operators that move, cut or repeat other dimensions."""
    sought, dims = (
        (base.shape[shard.dim], base.stride[shard.dim]),
        [*zip(shape, stride, strict=True)],
    )
    return (dims.index(sought), shard.unit, shard.period) if dims.count(sought) == 1 else None


def _reshaped(base: Layout, shard: Shard, shape: Any, stride: Any) -> _Landing | None:
    """A split lands in the innermost dimension that spans its period, if it cuts no row of it."""
    size, inner = base.shape[shard.dim], math.prod(base.shape[shard.dim + 1 :])
    sections = shard.sections(size)
    period = inner * (size if shard.period is None else sum(length for length, _ in sections))
    dim, row = len(shape) - 1, 1
    while dim > 0 and row * shape[dim] < period:
        dim, row = dim - 1, row * shape[dim]
    if size == 1 or dim < 0 or not _nest(base.shape, shape):
        return None
    if row == inner and shape[dim] == size:
        return dim, shard.unit, shard.period
    splits = base.splits_of(shard.dim)
    if len(sections) > 1 or len(splits) > 1 or period % row or row * shape[dim] % period:
        return None
    ways = base.mesh.shape[splits[0][0]]
    first = split.chunk(*sections[0], ways) * inner
    if first % row or (unit := split.unit_for(period // row, first // row, ways)) is None:
        return None
    return dim, unit, None if period == row * shape[dim] else period // row


def _nest(before: Sequence[int], after: Sequence[int]) -> bool:
    """Whether a reshape only joins and cuts dimensions. The planner may move for any other."""
    ends = sorted({*accumulate(before, operator.mul), *accumulate(after, operator.mul)})
    return not any(map(operator.mod, ends[1:], ends))


class _Kind(NamedTuple):
    land: Callable[..., _Landing | None]
    fixed: slice
    """The arguments that are no sizes or positions."""
    sized: Callable[..., Tensor] | None = None
    """What makes the local view from its shape, where the operator's arguments would not do."""


_NONE, _ALL, _DIM = slice(0), slice(1, None), slice(1, 2)
_KINDS = {
    id(op): kind
    for ops, kind in (
        ([aten.view.default, aten.unsqueeze.default], _Kind(_reshaped, _NONE, Tensor.view)),
        ([aten.squeeze.dim, aten.squeeze.dims], _Kind(_reshaped, _NONE, Tensor.view)),
        ([aten._unsafe_view.default], _Kind(_reshaped, _NONE, Tensor.reshape)),
        ([aten.expand.default], _Kind(_kept, _NONE, Tensor.expand)),
        ([aten.t.default, aten.transpose.int, aten.permute.default], _Kind(_kept, _ALL)),
        ([aten.detach.default, aten.alias.default], _Kind(_kept, _ALL)),
        ([aten.select.int], _Kind(_kept, _DIM)),
        ([aten.slice.Tensor], _Kind(_kept, slice(1, None, 3))),
    )
    for op in ops
}

with without_modes(), torch.inference_mode(False):
    _ENDLESS = torch.empty(2**62, dtype=torch.uint8, device="meta")

_RULED = Signature(())
_confirmed: dict[Any, Layout] = new_table()


class Guess(NamedTuple):
    key: tuple[Any, ...]
    landings: list[_Landing | None]
    geometry: tuple[tuple[int, ...], tuple[int, ...], int]


def guess(op: Operator, args: Sequence[Any]) -> Guess | None:
    """Where arithmetic says that the view lies; None if it cannot tell."""
    if (kind := _KINDS.get(id(op))) is None:
        return None
    base, rest = getattr(args[0], "_layout", None), args[1:]
    listed = bool(rest) and type(rest[0]) is list
    if type(base) is not Layout or 0 in base.shape or not fills_ranks(base):
        return None
    if not all(type(n) is int or n is None for n in (rest[0] if listed else rest)):
        return None
    try:
        with unobserved():
            whole = _ENDLESS.as_strided(base.shape, base.stride, base.offset)
            view = kernel_of(aten.view.default if kind.sized is Tensor.reshape else op)(
                whole, *rest
            )
    except Exception:
        return None  # Planning raises it.
    shape, stride = tuple(view.shape), view.stride()
    landings = [kind.land(base, shard, shape, stride) for _, shard in base.splits]
    if None in landings or 0 in shape:
        return None
    fixed = args[kind.fixed]
    fixed = fixed[0] if fixed and listed else fixed
    # The planner would give dimensions of size 1 no split.
    key = (id(op), form_of(base), *landings, tuple(fixed), *[size == 1 for size in shape])
    return Guess(key, landings, (shape, stride, view.storage_offset()))


def learn(guessed: Guess, plan: Plan) -> None:
    """Count a guess as confirmed for its form, if the planner has come to the same."""
    (base,), result = plan.call.operands, plan.results
    if (
        type(result) is Layout
        and plan.targets == [base]
        and not base.dtype.is_complex
        and rule_for(plan.call.op).__module__.startswith("dtensor._rules.")
        and guessed.geometry == (result.shape, result.stride, result.offset)
        and dict(zip([m for m, _ in base.splits], guessed.landings, strict=True))
        == {m: (shard.dim, shard.unit, shard.period) for m, shard in result.splits}
        and len({s.dim for _, s in base.splits}) == len({s.dim for _, s in result.splits})
    ):
        remember(_confirmed, guessed.key, result)


def is_confirmed(op: Operator, args: Sequence[Any]) -> bool:
    """Whether this view is known to need no move."""
    return (guessed := guess(op, args)) is not None and recall(_confirmed, guessed.key) is not None


def step_for(
    guessed: Guess, cls: type[Sharded], op: Operator, args: Sequence[Any], rank: int
) -> Step | None:
    """This rank's step for a confirmed guess; None if the view must be planned."""
    like, base = recall(_confirmed, guessed.key), args[0]._layout
    if like is None or (coordinate := base.mesh.coordinate_of(rank)) is None:
        return None
    result, kernel = like.resized(*guessed.geometry), kernel_of(op)
    if (sized := _KINDS[id(op)].sized) is not None:
        kernel = functools.partial(_with_shape, sized, result.local_shape(coordinate))
    if op is aten._unsafe_view.default:
        return DirectStep(cls, kernel, result)
    return bind_view(Plan(Call(op, (base, *args[1:]), {}), [base], result, _RULED), kernel)


def _with_shape(make: Any, shape: tuple[int, ...], local: Tensor, *_: Any) -> Any:
    return make(local, shape)
