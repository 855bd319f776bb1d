"""A plan as one rank runs it: moves, then the local operator, then writes, then wrapping."""

import functools
from collections.abc import Sequence
from typing import Any, final

import torch
from torch import Tag, Tensor

from dtensor._layout.layout import Layout
from dtensor._layout.strides import expanded_dims
from dtensor._moves.events import CommEvent, announce
from dtensor._moves.moves import Move, mover
from dtensor._moves.pieces import blank, copy_into
from dtensor._planning.call import Call, map_nested
from dtensor._planning.metadata import Unknown
from dtensor._planning.plan import Plan
from dtensor._planning.route import communicates, route
from dtensor._runtime.dense import refuse_sparse
from dtensor._runtime.kernel import (
    Kernel,
    bind_kernel,
    check_results,
    kernel_communicates,
    results_outside_mesh,
)
from dtensor._runtime.replay import Recipe
from dtensor._runtime.sharded import Sharded, replicated_layout
from dtensor._runtime.views import Step, bind_view
from dtensor._torch.frames import blocking_stager_copies


def bind(cls: type[Sharded], plan: Plan, rank: int) -> tuple[Step, Step]:
    """The step for a plan's first call, which checks the rule's work, and that for later ones."""
    if plan.call.schema.is_view:
        step = bind_view(plan, bind_kernel(plan, plan.call.mesh.coordinate_of(rank)))
        return step, step
    general = _Step(cls, plan, rank)
    return functools.partial(general.run, check=True), general.shortened() or general.run


@final
class DirectStep:
    """The step of a call in which nothing moves and nothing is written."""

    def __init__(self, cls: type[Sharded], kernel: Kernel, results: Any) -> None:
        self.cls, self.kernel, self.results = cls, kernel, results

    def __call__(
        self, args: Sequence[Any], kwargs: dict[str, Any], local: list[Any], named: dict[str, Any]
    ) -> Any:
        return wrap_results(self.cls, self.kernel(*local, **named), self.results)

    def recipe(self) -> Recipe | None:
        layouts = self.results if type(self.results) is tuple else (self.results,)
        simple = all(isinstance(layout, Layout) for layout in layouts)
        return Recipe(self.kernel, self.results) if simple else None


def wrap_results(cls: type[Sharded], local: Any, layouts: Any) -> Any:
    if isinstance(layouts, Layout):
        return None if local is None else cls._wrap(local, layouts)
    if isinstance(layouts, list | tuple):
        return type(layouts)(
            [wrap_results(cls, *pair) for pair in zip(local, layouts, strict=True)]
        )
    return layouts


def _is_overwritten(call: Call, name: str, source: Layout) -> bool:
    """Whether the old values are terms that nothing will read, and so need no reduction."""
    return (
        call.op.overloadpacket in (torch.ops.aten.copy_, torch.ops.aten.fill_)
        and name == "self"
        and source.mesh == call.mesh
        and any(placement.is_partial() for placement in source.placements)
        and not expanded_dims(source.shape, source.stride)
    )


def _operand_mover(call: Call, name: str, source: Layout, target: Layout, rank: int) -> Move:
    if _is_overwritten(call, name, source) and (at := target.mesh.coordinate_of(rank)) is not None:
        return lambda local: blank(local, target.local_shape(at), target.stride)
    written, repeats = name in call.schema.written, expanded_dims(source.shape, source.stride)
    # A backward kernel may take what its forward pass saved to be dense, which a slice is not.
    trusting = "backward" in call.op.name() and Tag.pointwise not in call.op.tags
    move = mover(source, target, rank, trusting and not repeats)
    if not (written and repeats and rank in target.mesh.ranks):
        return move
    # Expanded again, so that the operator accepts or refuses it as on one device.
    first = tuple(slice(1 if dim in repeats else None) for dim in range(source.ndim))
    return lambda local: move(local)[first].expand(source.shape)


def _store(tensors: list[Tensor], homes: list[Tensor], values: list[Tensor]) -> None:
    """Give each written tensor's local tensor its new values, and tell its aliases."""
    if len(tensors) > 1 and any(isinstance(t, Sharded) and t._mirror is not None for t in tensors):
        # A mirror is published and refreshed whole, which would undo the other writes.
        values = [value.clone() for value in values]
    for tensor, home, value in zip(tensors, homes, values, strict=True):
        if value is not home:
            if isinstance(tensor, Sharded) and tensor._mirror is not None:
                tensor._mirror.refresh()
            copy_into(home, value)
        if isinstance(tensor, Sharded):
            tensor._note_write()


def _no_write_items(name: str, tensor: Tensor) -> list[Any]:
    return []


@final
class _Step:
    def __init__(self, cls: type[Sharded], plan: Plan, rank: int) -> None:
        call = plan.call
        self.plan, self.cls = plan, cls
        self.coordinate = call.mesh.coordinate_of(rank)
        self.kernel = bind_kernel(plan, self.coordinate)
        self.results = results_outside_mesh(plan) if self.coordinate is None else plan.results
        operands = list(zip(call.slots, call.operands, plan.targets, strict=True))
        self.moves = [
            (slot, _operand_mover(call, slot.name, source, target, rank))
            for slot, source, target in operands
            if route(source, target)
        ]
        written = [operand for operand in operands if operand[0].name in call.schema.written]
        self.writes = [
            (slot, mover(target, source, rank) if route(source, target) else None)
            for slot, source, target in written
        ]
        pairs = [(s, t) for slot, s, t in operands if not _is_overwritten(call, slot.name, s)]
        pairs += [(target, source) for _, source, target in written]
        sent = [pair for pair in pairs if communicates(*pair)]
        self.notice = None
        if sent or kernel_communicates(plan):
            self.notice = CommEvent(str(call.op), sent, plan.is_last_resort)

    def run(
        self,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        local_args: list[Any],
        local_kwargs: dict[str, Any],
        check: bool = False,
    ) -> Any:
        schema = self.plan.call.schema
        if schema.is_inplace and isinstance(args[0], Sharded) and args[0]._owner is not None:
            args[0]._check_recorded_write(args)
        if self.notice is not None:
            announce(self.notice)
        homes = [slot.get(local_args, local_kwargs) for slot, _ in self.writes]
        moved: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        for slot, move in self.moves:
            local = slot.get(local_args, local_kwargs)
            key = (id(local), id(move))  # One tensor given twice moves once.
            if key not in moved:
                moved[key] = (local, move(local))
            slot.set(local_args, local_kwargs, moved[key][1])
        result = self.kernel(*local_args, **local_kwargs)
        if check and self.results is not Unknown and self.coordinate is not None:
            check_results(self.plan, self.coordinate, result)
        by_rule = self.plan.signature is not None and self.coordinate is not None
        if by_rule and schema.is_inplace and result is not local_args[0]:
            local_args[0].copy_(result)  # A rule's local function need not work in place.
        if self.writes:
            tensors = [slot.get(args, kwargs) for slot, _ in self.writes]
            values = [
                home if move_back is None else move_back(slot.get(local_args, local_kwargs))
                for (slot, move_back), home in zip(self.writes, homes, strict=True)
            ]
            _store(tensors, homes, values)
            if self.coordinate is None and type(tensors[0]) is Tensor and blocking_stager_copies():
                # This rank has no value to give the copy, so the checkpoint must take another's.
                vars(tensors[0])["__create_write_items__"] = _no_write_items
        if schema.is_inplace:
            return args[0]
        wrapped = self._wrapped(result)
        if not any(schema.returned):
            return wrapped
        given = dict(zip(schema.names, args, strict=False)) | kwargs
        items = wrapped if len(schema.returned) > 1 else (wrapped,)
        items = [given[name] if name else x for name, x in zip(schema.returned, items, strict=True)]
        return tuple(items) if len(items) > 1 else items[0]

    def _wrapped(self, result: Any) -> Any:
        if self.results is Unknown:
            return map_nested(self._replicated, result)
        return wrap_results(self.cls, result, self.results)

    def _replicated(self, local: Any) -> Any:
        if not isinstance(local, Tensor):
            return local
        refuse_sparse(local, self.plan.call.op, "gives")
        local = local.resolve_conj().resolve_neg()
        return self.cls._wrap(local, replicated_layout(local, self.plan.call.mesh))

    def shortened(self) -> Step | None:
        """The common cases, without the questions that `run` asks."""
        if self.notice is not None or self.moves or self.coordinate is None:
            return None
        kernel, call = self.kernel, self.plan.call
        if not self.writes and self.results is not Unknown:
            return DirectStep(self.cls, kernel, self.results)
        if not self.writes:
            return lambda args, kwargs, local, named: self._wrapped(kernel(*local, **named))
        if not call.schema.is_inplace or len(self.writes) != 1 or call.slots[0].item is not None:
            return None

        def in_place(
            args: Sequence[Any], kwargs: dict[str, Any], local: list[Any], named: dict[str, Any]
        ) -> Any:
            if isinstance(tensor := args[0], Sharded) and tensor._owner is not None:
                tensor._check_recorded_write(args)
            if (result := kernel(*local, **named)) is not local[0]:
                local[0].copy_(result)
            if isinstance(tensor, Sharded):
                tensor._note_write()
            return tensor

        return in_place
