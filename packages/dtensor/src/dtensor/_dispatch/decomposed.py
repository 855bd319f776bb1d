"""Running an operator with no rule as the operators that it is made of."""

from collections.abc import Sequence
from typing import Any

from dtensor._layout.layout import Layout
from dtensor._layout.strides import expanded_dims
from dtensor._moves.pieces import blank
from dtensor._planning.call import Call, flattened, map_nested
from dtensor._planning.metadata import Unknown
from dtensor._planning.plan import Plan, make_plan
from dtensor._planning.schema import functional_variant
from dtensor._planning.trial import have_form, results_if_cheaper, usable_decomposition
from dtensor._runtime.sharded import Sharded, replicated_layout
from dtensor._runtime.views import Step


def bind_decomposition(cls: type[Sharded], plan: Plan, gather: Step) -> Step | None:
    """The step that decomposes the call of `plan`, if that is cheaper than `gather`."""
    call = plan.call
    if call.schema.is_inplace:
        return _in_place(plan)
    decomposition, expected = usable_decomposition(call.op), results_if_cheaper(plan)
    if decomposition is None or expected is Unknown:
        return None

    def step(args: Sequence[Any], kwargs: dict[str, Any], *local: Any) -> Any:
        results = decomposition(*args, **kwargs)
        if not have_form(results, expected):  # It can depend on the device.
            return gather(args, kwargs, *local)
        operands = flattened((args, kwargs))
        items = iter(flattened(results))
        return map_nested(lambda like: _as_result(cls, next(items), like, operands), expected)

    return step


def _in_place(plan: Plan) -> Step | None:
    call, variant = plan.call, functional_variant(plan.call.op)
    if variant is None or len(call.schema.written) != 1:
        return None
    written = call.operands[0]
    if expanded_dims(written.shape, written.stride):
        return None  # Only the operator's own kernel knows whether it may write to repeats.
    expected = results_if_cheaper(make_plan(Call(variant, call.args, call.kwargs)))
    if not isinstance(expected, Layout) or not have_form(expected, written):
        return None
    return lambda args, kwargs, *local: args[0].copy_(variant(*args, **kwargs))


def _as_result(cls: type[Sharded], tensor: Any, like: Any, operands: list[Any]) -> Any:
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
    return cls._wrap(local, wanted)
