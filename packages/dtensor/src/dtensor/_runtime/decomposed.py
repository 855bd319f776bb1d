"""Running an operator with no rule as the operators that it is made of."""

from typing import Any

from dtensor._layout.layout import Layout
from dtensor._layout.strides import expanded_dims
from dtensor._moves.pieces import blank
from dtensor._planning.call import Call, flattened, map_nested
from dtensor._planning.metadata import Unknown
from dtensor._planning.plan import Plan, make_plan
from dtensor._planning.schema import functional_variant
from dtensor._planning.trial import have_form, results_if_cheaper, usable_decomposition
from dtensor._runtime.program import Effect, Program, execute
from dtensor._runtime.sharded import Sharded, replicated_layout


def decomposing(plan: Plan, gather: Program) -> Program | None:
    """The program that decomposes the call of `plan`, if that is cheaper than `gather`."""
    call = plan.call
    if call.schema.is_inplace:
        return _in_place(plan)
    decomposition, expected = usable_decomposition(call.op), results_if_cheaper(plan)
    if decomposition is None or expected is Unknown:
        return None

    def decompose(*args: Any, **kwargs: Any) -> Any:
        results = decomposition(*args, **kwargs)
        if not have_form(results, expected):  # It can depend on the device.
            return execute(gather, call.op, args, kwargs)
        operands = flattened((args, kwargs))
        items = iter(flattened(results))
        return map_nested(lambda like: _as_result(next(items), like, operands), expected)

    return Program(decompose, effect=Effect.COMPOSES)


def _in_place(plan: Plan) -> Program | None:
    call, variant = plan.call, functional_variant(plan.call.op)
    if variant is None or len(call.schema.written) != 1:
        return None
    written = call.operands[0]
    if expanded_dims(written.shape, written.stride):
        return None  # Only the operator's own kernel knows whether it may write to repeats.
    expected = results_if_cheaper(make_plan(Call(variant, call.args, call.kwargs)))
    if not isinstance(expected, Layout) or not have_form(expected, written):
        return None
    return Program(lambda *x, **named: x[0].copy_(variant(*x, **named)), effect=Effect.COMPOSES)


def _as_result(tensor: Any, like: Any, operands: list[Any]) -> Any:
    """`tensor` with the strides that the operator gives, and in memory that no operand shares."""
    if not isinstance(like, Layout):
        return tensor
    if isinstance(tensor, Sharded):
        local, layout = tensor._current(), tensor._layout
    else:
        local, layout = tensor, replicated_layout(tensor, like.mesh)
    wanted = like.placed(layout.placements, layout.order, layout.mesh)
    is_view = not isinstance(tensor, Sharded) or tensor._memory is not None
    if not wanted.same_as(layout) or is_view or any(tensor is operand for operand in operands):
        inside = layout.mesh.get_coordinate() is not None
        local = (
            blank(local, local.shape, wanted.stride).copy_(local) if inside else local.new_empty(0)
        )
    return Sharded._wrap(local, wanted)
