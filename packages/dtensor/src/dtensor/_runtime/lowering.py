"""From a plan to one rank's program."""

import functools
from collections.abc import Sequence
from typing import Any, final

from torch import Tensor

from dtensor._layout.layout import Layout
from dtensor._layout.mesh import Coordinate
from dtensor._layout.placement import REPLICATE
from dtensor._layout.sizes import known
from dtensor._layout.strides import expanded_dims, may_overlap
from dtensor._moves.events import CommEvent, announce
from dtensor._moves.moves import Move, mover
from dtensor._moves.pieces import blank, copy_into
from dtensor._planning.call import Call, map_nested
from dtensor._planning.costs import without_repeats
from dtensor._planning.metadata import Unknown
from dtensor._planning.plan import Plan
from dtensor._planning.record import Record
from dtensor._planning.route import communicates, route
from dtensor._planning.schema import is_sole
from dtensor._runtime import view_chains
from dtensor._runtime.kernel import (
    Kernel,
    bind_kernel,
    checking_results,
    kernel_communicates,
    results_outside_mesh,
)
from dtensor._runtime.program import Effect, Program, refuse_sparse, unwrap, view, wrap
from dtensor._runtime.sharded import Sharded, replicated_layout
from dtensor._runtime.views import mirror_of, restrided
from dtensor._torch import binding_of, kernel_of
from dtensor._torch.frames import blocking_stager_copies


def lower(
    plan: Plan, rank: int, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Program, Program]:
    """The program of a call; and the same for its first run, which checks the rule's work."""
    call, coordinate = plan.call, plan.call.mesh.coordinate_of(rank)
    kernel = bind_kernel(plan, coordinate)
    if kernel is kernel_of(call.op) and plan.signature is not None:
        kernel = own_kernel(call.record, args, kwargs)
    if call.schema.is_view:
        program = _view_program(plan, kernel, coordinate, isinstance(args[0], Sharded))
        return program, program
    if plan.signature is None or coordinate is None:
        program = _program(plan, kernel, rank)
        return program, program
    checking = checking_results(kernel, plan, coordinate)
    return _program(plan, kernel, rank), _program(plan, checking, rank)


def own_kernel(record: Record, args: Sequence[Any], kwargs: dict[str, Any]) -> Kernel:
    """What does the operator's own work on local tensors. The global arguments choose it."""
    name, _, overload = record.op.__name__.partition(".")
    own = record.kernel and record.kernel(*args, **kwargs)
    if not own and (overload == record.binding or (record.is_pointwise and is_sole(record.op))):
        has_self = record.schema.names[0] == "self" and isinstance(args[0], Tensor)
        own = binding_of(name, record.is_pointwise and has_self)
    return own or kernel_of(record.op)


def _program(plan: Plan, kernel: Kernel, rank: int) -> Program:
    call = plan.call
    is_inside = rank in call.mesh.ranks
    if call.schema.is_inplace and is_inside and kernel is not kernel_of(call.op):
        kernel = functools.partial(_in_place, kernel)
    if any(map(route, call.operands, plan.targets)) or kernel_communicates(plan):
        kernel = Moving(kernel, plan, rank)
    results = plan.results if is_inside else results_outside_mesh(plan)
    written = [slot for slot in call.slots if slot.name in call.schema.written]
    if call.schema.is_inplace and is_inside and len(written) == 1 and written[0].item is None:
        return Program(kernel, None, Effect.UPDATES)
    if written or results is Unknown:
        results = functools.partial(_finish, call, results, written)
    return Program(kernel, results)


def _in_place(kernel: Kernel, first: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """A rule's local function need not work in place. NF4's `copy_` returns None."""
    result = kernel(first, *args, **kwargs)
    return first if result is first or result is None else first.copy_(result)


@final
class Moving:
    """A kernel, with the moves of its operands before it, and of those that it writes after it."""

    def __init__(self, kernel: Kernel, plan: Plan, rank: int) -> None:
        call, self.kernel = plan.call, kernel
        operands = zip(call.slots, call.operands, plan.targets, strict=True)
        moved = [(slot, s, t) for slot, s, t in operands if route(s, t)]
        written = [operand for operand in moved if operand[0].name in call.schema.written]
        self.moves_in = [(slot, _mover(call, slot.name, s, t, rank)) for slot, s, t in moved]
        self.moves_out = [(slot, mover(target, source, rank)) for slot, source, target in written]
        pairs = [(s, t) for slot, s, t in moved if not _is_overwritten(call, slot.name, s)]
        pairs += [(target, source) for _, source, target in written]
        sent = [pair for pair in pairs if communicates(*pair)]
        talks = sent or kernel_communicates(plan)
        self.event = CommEvent(str(call.op), sent, plan.is_last_resort) if talks else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.event is not None:
            announce(self.event)
        positional = list(args)
        homes = [slot.get(args, kwargs) for slot, _ in self.moves_out]
        moved: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        for slot, move in self.moves_in:
            local = slot.get(positional, kwargs)
            key = (id(local), id(move))  # One tensor given twice moves once.
            if key not in moved:
                moved[key] = (local, move(local))
            slot.set(positional, kwargs, moved[key][1])
        result = self.kernel(*positional, **kwargs)
        for (slot, move), home in zip(self.moves_out, homes, strict=True):
            if (value := move(slot.get(positional, kwargs))) is not home:
                copy_into(home, value)
        return result


def _is_overwritten(call: Call, name: str, source: Layout) -> bool:
    """Whether the old values are terms that nothing will read, and so need no reduction."""
    return (
        call.record.overwrites
        and name in call.schema.written
        and source.mesh == call.mesh
        and any(placement.is_partial() for placement in source.placements)
        and not expanded_dims(source.shape, source.stride)
    )


def _mover(call: Call, name: str, source: Layout, target: Layout, rank: int) -> Move:
    if _is_overwritten(call, name, source) and (at := target.mesh.coordinate_of(rank)) is not None:
        return lambda local: blank(local, target.local_shape(at), target.stride)
    written, repeats = name in call.schema.written, expanded_dims(source.shape, source.stride)
    if repeats and not written and (move := _reducing_once(source, target, rank)) is not None:
        return move
    move = mover(source, target, rank, call.record.trusts_strides and not repeats)
    if not (written and repeats and rank in target.mesh.ranks):
        return move
    # Expanded again, so that the operator accepts or refuses it as on one device.
    first = tuple(slice(1 if dim in repeats else None) for dim in range(source.ndim))
    return lambda local: move(local)[first].expand(source.shape)


def _reducing_once(source: Layout, target: Layout, rank: int) -> Move | None:
    """The move of expanded terms, which sends none of their repeats."""
    distinct, pairs = (
        without_repeats(source),
        zip(source.placements, target.placements, strict=False),
    )
    settled = [REPLICATE if p.is_partial() and p != wanted else p for p, wanted in pairs]
    is_inside = source.mesh == target.mesh and rank in source.mesh.ranks
    if not is_inside or distinct is source or tuple(settled) == source.placements:
        return None
    first = tuple(slice(1 if known(size == 1) else None) for size in distinct.shape)
    reduce = mover(distinct, distinct.placed(settled, source.order), rank)
    rest = mover(source.placed(settled, source.order), target, rank)
    return lambda local: rest(reduce(local[first]).expand(local.shape))


def _finish(
    call: Call, results: Any, written: list[Any], local: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    """End a call that writes to any operands, or whose results only its kernel could tell."""
    if written:
        _note_writes([slot.get(args, kwargs) for slot in written], call)
    if call.schema.is_inplace:
        return args[0]
    if results is Unknown:
        wrapped = map_nested(functools.partial(_replicated, call), local)
    else:
        wrapped = wrap(local, results)
    if not any(returned := call.schema.returned):
        return wrapped
    given = call.named(args, kwargs)
    items = wrapped if len(returned) > 1 else (wrapped,)
    items = [given[name] if name else item for name, item in zip(returned, items, strict=True)]
    return tuple(items) if len(items) > 1 else items[0]


def _note_writes(written: list[Tensor], call: Call) -> None:
    tensors = [tensor for tensor in written if isinstance(tensor, Sharded)]
    # A mirror is published and refreshed whole, which would undo the other writes.
    may_undo = len(tensors) > 1 and any(tensor._mirror is not None for tensor in tensors)
    values = [tensor._local_tensor.clone() for tensor in tensors] if may_undo else []
    for index, tensor in enumerate(tensors):
        if may_undo:
            if tensor._mirror is not None:
                tensor._mirror.refresh()
            copy_into(tensor._local_tensor, values[index])
        tensor._note_write()
    is_outside = call.mesh.get_coordinate() is None
    if is_outside and type(written[0]) is Tensor and blocking_stager_copies():
        # This rank has no value to give the copy, so the checkpoint must take another's.
        vars(written[0])["__create_write_items__"] = _no_write_items


def _no_write_items(name: str, tensor: Tensor) -> list[Any]:
    return []


def _replicated(call: Call, local: Any) -> Any:
    if not isinstance(local, Tensor):
        return local
    refuse_sparse(local, call.op, "gives")
    local = local.resolve_conj().resolve_neg()
    return Sharded._wrap(local, replicated_layout(local, call.mesh))


def local_view(
    record: Record, kernel: Kernel, results: Any, coordinate: Coordinate | None
) -> Program:
    """The program of a view that needs no move."""
    if record.local_view is None or coordinate is None or type(results) is not Layout:
        return Program(kernel, results, Effect.VIEWS)
    # Sizes are read faster one by one.
    return Program(
        record.local_view, results, Effect.VIEWS, results.local_shape(coordinate) or ((),)
    )


def _view_program(
    plan: Plan, kernel: Kernel, coordinate: Coordinate | None, has_sharded_base: bool
) -> Program:
    if not has_sharded_base:
        return Program(kernel, lambda views, *_: views)
    op, source, target = plan.call.op, plan.call.operands[0], plan.targets[0]
    direct = local_view(plan.call.record, kernel, plan.results, coordinate)
    if plan.results is not Unknown and not route(source, target):
        return direct

    def mirrored(base: Sharded, /, *rest: Any, **kwargs: Any) -> Any:
        if plan.results is not Unknown and not may_overlap(source.shape, source.stride):
            mirror = mirror_of(base, target, str(op), is_last_resort=plan.is_last_resort)
            return view(direct, op, (base, *rest), kwargs, mirror)
        # A copy of overlapping elements would let them differ, so the root is copied.
        base = restrided(base, source, str(op))
        if plan.results is not Unknown:
            return op(base, *rest, **kwargs)
        positional, named = unwrap((base, *rest), kwargs)
        views = kernel(*positional, **named)
        return map_nested(lambda v: base._view(v, Layout.like(v, source.mesh), base._mirror), views)

    return Program(
        lambda *args, **kwargs: view_chains.record(op, args, kwargs, mirrored(*args, **kwargs)),
        effect=Effect.COMPOSES,
    )
