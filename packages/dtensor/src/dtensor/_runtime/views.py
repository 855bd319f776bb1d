"""Making views: of the local tensor where that is enough, else of a mirror."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dtensor._layout.launch import get_rank
from dtensor._layout.layout import Layout
from dtensor._layout.strides import may_overlap, span
from dtensor._moves.events import CommEvent
from dtensor._moves.moves import Move, mover
from dtensor._moves.pieces import copy_into
from dtensor._planning.call import map_nested
from dtensor._planning.metadata import Unknown
from dtensor._planning.plan import Plan
from dtensor._planning.route import communicates, route
from dtensor._runtime.aliases import Flips, Link, Mirror
from dtensor._runtime.kernel import Kernel
from dtensor._runtime.replay import Recipe, learn, view_as_shape
from dtensor._runtime.sharded import Sharded
from dtensor._runtime.view_chains import record
from dtensor._torch import FunctionalTensor

Step = Callable[[Sequence[Any], dict[str, Any], list[Any], dict[str, Any]], Any]
"""From a call's arguments, and the same with local tensors, to its result."""

_RESHAPES = (torch.ops.aten.view.default, torch.ops.aten.unsqueeze.default)


def bind_view(plan: Plan, kernel: Kernel) -> Step:
    """The step of a view operator, whose local views `kernel` makes."""
    op, source, target = plan.call.op, plan.call.operands[0], plan.targets[0]
    results, moves = plan.results, source is not target and bool(route(source, target))
    overlaps = moves and may_overlap(source.shape, source.stride)

    def mirrored(args: Sequence[Any], kwargs: dict[str, Any], rest: list[Any]) -> Any:
        base = args[0]
        if results is Unknown or overlaps:
            # A copy of overlapping elements would let them differ, so the root is copied.
            base = restrided(base, source, str(op))
            if results is not Unknown:
                return op(base, *args[1:], **kwargs)
            views = kernel(base._local_tensor, *rest, **kwargs)
            return map_nested(
                lambda v: base._view(v, Layout.like(v, source.mesh), base._mirror), views
            )
        mirror = mirror_of(base, target, str(op), is_last_resort=plan.is_last_resort)
        return wrap(base, kernel(mirror.local, *rest, **kwargs), mirror)

    def wrap(base: Sharded, views: Any, mirror: Mirror | None) -> Any:
        if isinstance(results, Layout):
            return base._view(views, results, mirror)
        return [base._view(view, r, mirror) for view, r in zip(views, results, strict=True)]

    def step(
        args: Sequence[Any],
        kwargs: dict[str, Any],
        local_args: list[Any],
        local_kwargs: dict[str, Any],
    ) -> Any:
        base = args[0]
        if not isinstance(base, Sharded):
            return kernel(*local_args, **local_kwargs)
        if moves or results is Unknown:
            return record(op, args, kwargs, mirrored(args, kwargs, local_args[1:]))
        try:
            views = kernel(*local_args, **local_kwargs)
        except RuntimeError:
            # The global strides allow this view, but the local tensor lies differently in memory.
            return record(op, args, kwargs, mirrored(args, kwargs, local_args[1:]))
        if type(local_args[0]) is FunctionalTensor:
            return record(op, args, kwargs, wrap(base, views, base._mirror))
        if type(local_args[0]) is Tensor:
            learn((id(op), False, tuple(args), kwargs), lambda: recipe(views))
        return wrap(base, views, base._mirror)

    def recipe(views: Any) -> Recipe | None:
        if not isinstance(results, Layout):
            return Recipe(kernel, tuple(results), True)
        if op in _RESHAPES and views.numel() > 0:
            return view_as_shape(results, views.shape)
        return Recipe(kernel, results, True)

    return step


def mirror_of(
    base: Sharded,
    target: Layout,
    cause: str,
    *,
    is_last_resort: bool = False,
    involution: Move | None = None,
) -> Mirror:
    """A mirror of `base` that lies as `target`, with `involution` applied to its values."""
    pull, push = _links(base._layout, target, cause, is_last_resort, involution, involution)
    flips = _flips_of(base, involution)
    return Mirror(base._shared_memory(), base._mirror, base._current(), pull, push, flips)


def restrided(
    tensor: Sharded, geometry: Layout, cause: str, involution: Move | None = None
) -> Sharded:
    """The replicated alias of `tensor` that reads its memory with any size, strides and offset."""
    memory, layout = tensor._shared_memory(), geometry.replicated()
    memory.collect_writes(None)
    root, flips = memory.layout, _flips_of(tensor, involution)
    if root.mesh.get_coordinate() is None:
        return tensor._view(memory.local.new_empty(0, dtype=layout.dtype), layout, None)
    encode, decode = (functools.partial(fn, root, flips) for fn in (_as_storage, _from_storage))
    pull, push = _links(root, root.replicated(), cause, True, encode, decode)
    mirror = Mirror(memory, None, memory.local, pull, push, flips)
    view = mirror.local.view(layout.dtype).as_strided(layout.shape, layout.stride, layout.offset)
    return tensor._view(view, layout, mirror)


def _flips_of(tensor: Sharded, involution: Move | None) -> Flips:
    flips = () if tensor._mirror is None else tensor._mirror.flips
    return flips if involution is None else (*flips, (involution, tensor.dtype))


def _as_storage(root: Layout, flips: Flips, whole: Tensor) -> Tensor:
    length = root.offset + span(root.shape, root.stride)
    # Rounded up so that it can be viewed as any dtype.
    storage = whole.new_zeros(length + -length % (16 // root.dtype.itemsize))
    copy_into(storage.as_strided(root.shape, root.stride, root.offset), whole)
    for flip, dtype in flips:
        storage = flip(storage.view(dtype))
    return storage


def _from_storage(root: Layout, flips: Flips, storage: Tensor) -> Tensor:
    for flip, dtype in reversed(flips):
        storage = flip(storage.view(dtype))
    return storage.view(root.dtype).as_strided(root.shape, root.stride, root.offset)


def _links(
    source: Layout,
    target: Layout,
    cause: str,
    is_last_resort: bool,
    encode: Move | None,
    decode: Move | None,
) -> tuple[Link, Link]:
    rank = get_rank()
    there, back = mover(source, target, rank, encode is None), mover(target, source, rank)
    reading = CommEvent(cause, [(source, target)], is_last_resort)
    writing = CommEvent(f"A write through the result of {cause}", [(target, source)])
    return (
        Link(
            there if encode is None else lambda local: encode(there(local)),
            reading if communicates(source, target) else None,
        ),
        Link(
            back if decode is None else lambda local: back(decode(local)),
            writing if communicates(target, source) else None,
        ),
    )
