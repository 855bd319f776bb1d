"""Products that take one sharded matrix twice, in an optimizer's step.

Such a product is a round of an iteration, as that of an orthogonalization or an inverse root. The
planner sees one call at a time, and would leave each result sharded or pending, to be sent again at
each use. Here the matrix is gathered and the result replicated, so that later rounds send nothing.
A long matrix that is split along its length stays so, and its small square is reduced at once.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from dtensor._conversion.optimizer_state import is_stepping
from dtensor._layout.layout import Layout
from dtensor._moves.moves import move
from dtensor._planning.declaring import declare
from dtensor._planning.record import Handler
from dtensor._runtime.claims import sending
from dtensor._runtime.labels import label_of
from dtensor._runtime.sharded import Sharded
from dtensor._torch import Operator

_ROUNDS = 5
"""How many rounds to reckon with."""


def _twins(args: Sequence[Any]) -> Iterator[tuple[Sharded, Sharded]]:
    """The operands that, by their layouts, may be one matrix, and no smaller than the result."""
    for one, other in itertools.combinations([x for x in args if isinstance(x, Sharded)], 2):
        a, b = one._layout, other._layout
        is_turned = (a.shape, a.stride) == (b.shape[::-1], b.stride[::-1]) and a.stride != b.stride
        is_alike = (a.mesh, a.dtype, a.offset) == (b.mesh, b.dtype, b.offset)
        is_large = one.numel() >= args[-2].shape[0] * args[-1].shape[1]
        if a.ndim == 2 and a.splits and is_alike and is_large and (a is b or is_turned):
            yield one, other


def _detour(args: Sequence[Any]) -> Callable[..., Any] | None:
    is_fixed = all(type(size) is int for x in args for size in (*x.shape, *x.stride()))
    are_matrices = args[-2].ndim == args[-1].ndim == 2 and args[-1].is_floating_point()
    return _multiply if is_fixed and are_matrices and any(_twins(args)) else None


def _multiply(planned: Handler, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    pairs = [pair for pair in _twins(args) if _are_aliases(*pair)] if is_stepping() else []
    if not pairs:
        return planned(op, args, kwargs)
    if _is_long(pairs[0][0]._layout):
        result = planned(op, args, kwargs)
        result._label = label_of(pairs[0][0])
        return _moved(result, result._layout.reduced(), op)
    wholes: dict[int, Any] = {}
    for one, other in pairs:
        if id(one) not in wholes:
            wholes[id(one)] = _moved(one, one._layout.replicated(), op)
        whole = wholes[id(one)]
        wholes[id(other)] = whole if one._layout is other._layout else whole.t()
    return op(*(wholes.get(id(arg), arg) for arg in args), **kwargs)


def _are_aliases(one: Sharded, other: Sharded) -> bool:
    return one is other or (one._memory is not None and one._memory is other._memory)


def _is_long(layout: Layout) -> bool:
    """Whether each round's square comes to less than the first round's two gathers."""
    short, long = sorted(layout.shape)
    is_lengthwise = all(layout.shape[shard.dim] == long for _, shard in layout.splits)
    return is_lengthwise and _ROUNDS * short <= 2 * long


def _moved(tensor: Sharded, layout: Layout, op: Operator) -> Sharded:
    send = functools.partial(move, cause=op)
    moved = tensor._wrap(sending(tensor, send, tensor._current(), tensor._layout, layout), layout)
    moved._label = label_of(tensor)
    return moved


declare([torch.ops.aten.mm.default, torch.ops.aten.addmm.default], detour=_detour)
