"""`flex_attention` and its backward operator, which take functions and so have no schema.

Each rank runs them on its own batches and heads. The functions are given global indices.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, final

import torch
from torch import Tensor

from dtensor._conversion import boundary
from dtensor._layout.layout import Layout
from dtensor._layout.placement import REPLICATE, Partial
from dtensor._layout.positions import Positions
from dtensor._moves.moves import move
from dtensor._moves.pieces import blank_part, take
from dtensor._planning.call import flattened, map_nested
from dtensor._planning.declaring import rule
from dtensor._planning.plan import make_plan
from dtensor._planning.record import record_of
from dtensor._rules.library import define
from dtensor._runtime.calls import call_of
from dtensor._runtime.claims import sending
from dtensor._runtime.sharded import Sharded, replicated_layout
from dtensor._runtime.steps import labelled, step_of
from dtensor._torch import FLEX_ATTENTION, FLEX_ATTENTION_BACKWARD


def _outline(query: Tensor, key: Tensor, value: Tensor, others: Sequence[Tensor]) -> Tensor:
    return query.new_empty(*query.shape[:3], value.size(3))


# It never runs. It stands for both operators in a plan, and in labels.
_OUTLINE = define("flex(Tensor query, Tensor key, Tensor value, Tensor[] others)", _outline)
rule(_OUTLINE, "b (g r) _ _, b g _ _, b g _ _ -> b (g r) _ _")


def register(cls: type[Tensor]) -> None:
    for op, kernel in ((FLEX_ATTENTION, _forward), (FLEX_ATTENTION_BACKWARD, _backward)):
        op.py_impl(cls)(functools.partial(_with_labels, kernel))


def _with_labels(kernel: Callable[..., Any], /, *args: Any) -> Any:
    others = [item for item in flattened(args[3:]) if isinstance(item, Tensor)]
    record, operands = record_of(_OUTLINE), (args[0], args[1], args[2], others)
    step = step_of(record, operands, {})
    return labelled(step, record, lambda *_: kernel(_Heads(*operands), *args), operands, {})


@final
class _Heads:
    """Where a call's queries, keys and values are to lie, and which of them this rank has."""

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, others: list[Tensor]) -> None:
        operands = (query, key, value)
        mesh = next(x._layout.mesh for x in (*operands, *others) if isinstance(x, Sharded))
        if any(isinstance(x, Sharded) for x in operands):
            self.targets = make_plan(call_of(_OUTLINE, (*operands, []), {})).targets
        else:
            self.targets = [replicated_layout(x, mesh) for x in operands]
        self.queries = self.targets[0]
        for _, shard in self.queries.splits:
            int(query.size(shard.dim))  # Fixes it, since a function cannot take a symbolic offset.
        self.coordinate = self.queries.mesh.get_coordinate()
        self.own = {} if self.coordinate is None else self.queries.part(self.coordinate)

    def local(self, tensor: Any, like: Layout | None = None) -> Any:
        """The part of a tensor that is split as `like` is; by default all of it."""
        if not isinstance(tensor, Tensor) or (like is None and not isinstance(tensor, Sharded)):
            return tensor
        sharded = boundary.trusted(boundary.as_sharded(tensor.detach(), self.queries))
        source, lying = sharded._layout, like or self.queries.replicated()
        target = source.placed(lying.placements, lying.order, lying.mesh)
        moved = functools.partial(move, cause="flex_attention")
        local = sending(sharded, moved, sharded._current(), source, target)
        # The backward operator reads off a function's tensors which of them need a gradient.
        return local if like else local.detach().requires_grad_(tensor.requires_grad)

    def mask(self, block_mask: tuple[Any, ...]) -> tuple[Any, ...]:
        """Its tables start with the batch and the heads, which may have size 1."""
        tables = [
            take(table, {dim: held for dim, held in self.own.items() if table.size(dim) > 1})
            if isinstance(table, Tensor) and table.ndim > 2
            else table
            for table in map(self.local, block_mask[:-1])
        ]
        dense = [x.contiguous() if isinstance(x, Tensor) else x for x in tables]
        return *dense, self.shifted(block_mask[-1], 0)

    def shifted(self, function: Any, place: int) -> Any:
        """`function`, whose arguments from `place` on are a batch and a head of this rank's."""
        if function is None or not self.own:
            return function

        def globally(*args: Any) -> Any:
            given = list(args)
            for dim, held in self.own.items():
                given[place + dim] = _position(given[place + dim], held)
            return function(*given)

        return globally

    def result(self, local: Tensor, like: Layout, shape: Any, dtype: torch.dtype) -> Any:
        """A tensor that lies as `like`, with terms where only the queries are split.

        On a rank with no work, `local` only names the device.
        """
        pairs = zip(like.placements, self.queries.placements, strict=True)
        placements = [Partial() if p == REPLICATE and q.is_shard() else p for p, q in pairs]
        stride = like.stride if len(shape) == like.ndim else None
        layout = Layout.of(like.mesh, placements, shape, dtype, stride=stride, order=like.order)
        layout = layout.dense()
        return Sharded._wrap(blank_part(local, layout).zero_() if self.is_idle else local, layout)

    @property
    def is_idle(self) -> bool:
        return self.coordinate is None or 0 in self.queries.local_shape(self.coordinate)[:2]


def _position(index: Tensor, held: Positions) -> Tensor:
    """By arithmetic, since a kernel's function may read only the tensors that it is passed."""
    assert isinstance(held, tuple), "the numbers of heads and of batches are not symbolic here"
    position, count = index + held[0][0], 0
    for (start, stop), (following, _) in itertools.pairwise(held):
        count += stop - start
        position = position + (index >= count).to(index.dtype) * (following - stop)
    return position


def _forward(
    heads: _Heads,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any,
    block_mask: tuple[Any, ...],
    *rest: Any,
) -> tuple[Any, ...]:
    operands = list(map(heads.local, (query, key, value), heads.targets))
    mask, rest = heads.mask(block_mask), map_nested(heads.local, rest)
    if heads.is_idle:
        found = operands
    else:
        found = FLEX_ATTENTION(*operands, heads.shifted(score_mod, 1), mask, *rest)
    rows, wide = query.shape[:3], torch.promote_types(query.dtype, torch.float32)
    output = heads.result(found[0], heads.queries, (*rows, value.size(3)), query.dtype)
    return output, *(heads.result(x, heads.queries, rows, wide) for x in found[1:])


def _backward(heads: _Heads, *args: Any) -> tuple[Any, ...]:
    tensors, (score_mod, joint, block_mask, *rest) = args[:7], args[7:]
    operands = list(map(heads.local, tensors, [*heads.targets, *[heads.queries] * 4]))
    mask, buffers, rest = heads.mask(block_mask), rest[2], map_nested(heads.local, rest)
    if heads.is_idle:
        found = operands[:3]
        of_buffers = [x if getattr(x, "requires_grad", False) else None for x in rest[2]]
    else:
        functions = (heads.shifted(function, 1) for function in (score_mod, joint))
        *found, of_buffers = FLEX_ATTENTION_BACKWARD(*operands, *functions, mask, *rest)

    def gradient(local: Tensor | None, tensor: Tensor, like: Layout | None = None) -> Any:
        if local is None:
            return None
        like = like or replicated_layout(tensor, heads.queries.mesh)
        grad = heads.result(local, like, tensor.shape, tensor.dtype)
        return grad if isinstance(tensor, Sharded) else boundary.as_plain(grad)

    return *map(gradient, found, tensors, heads.targets), tuple(map(gradient, of_buffers, buffers))
