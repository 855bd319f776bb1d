"""A sharded `nn.Linear` as one node of autograd's graph, for calls with gradients on.

The ordinary way takes about twelve operators through Python, most of them views. This one follows
the plan of `aten.linear`, and is taken only where that leaves the input and the weight in place.

Each matrix product empties the processor's cache of the interpreter's code and data. A Python call
here therefore costs many times what it does in a loop, which is why there are few of them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtensor._caches import new_table, remember
from dtensor._conversion import boundary
from dtensor._dispatch.planned import plan_of
from dtensor._dispatch.products import fastest_linear, fastest_mm
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import REPLICATE, Partial, Placement
from dtensor._moves.events import counts_as_real
from dtensor._moves.moves import Move, move, mover
from dtensor._planning.route import communicates, route
from dtensor._runtime.plain import keep_gradient_plain
from dtensor._runtime.sharded import replicated_layout
from dtensor._tensor import DTensor
from dtensor._torch import autocast_enabled, bare_apply, is_ordinary, is_transformed
from dtensor.parallel._tensor.style import can_be_local, output_layout
from funcol import get_rank
from subclass_core import skip_dynamo


class _Pass(NamedTuple):
    """What one rank does, forward and backward."""

    linear: Callable[..., Tensor]
    mm: Callable[[Tensor, Tensor], Tensor]
    move_bias: Move | None
    move_output: Move | None
    output: Layout
    is_local: bool
    product_gradient: Layout
    """Where the output's gradient must lie for the backward products."""
    gradients: list[Layout]
    """How those of the input, the weight and the bias then lie."""
    operands: Sequence[Layout]


_passes: dict[Any, _Pass | None] = new_table()


@skip_dynamo
def linear_with_gradients(
    name: str, operands: tuple[Any, ...], mesh: DeviceMesh, placement: Placement, local: bool
) -> Any:
    """The layer's placed output; or None if the call is to go the ordinary way.

    Layers with the same `name` have the same `mesh`, `placement` and `local`.
    """
    tensor, weight, bias = operands
    if type(weight) is not DTensor or not (bias is None or type(bias) is DTensor):
        return None
    if is_transformed(tensor) or weight._data_mesh is not None:
        return None
    given: Any
    if type(tensor) is DTensor:
        if tensor._data_mesh is not None:
            return None
        given = tensor._layout
    elif counts_as_real(tensor) and is_ordinary(tensor) and not tensor.is_nested:
        given = (tensor.shape, tensor.stride(), tensor.dtype)
        if tensor.requires_grad:
            keep_gradient_plain(tensor)
    else:
        return None
    key = (get_rank(), name, given, weight._layout, None if bias is None else bias._layout)
    try:
        found = _passes[key]
    except (KeyError, TypeError):  # A symbolic size cannot be hashed.
        found = remember(_passes, key, _find_pass(operands, mesh, placement, local))
    return None if found is None else _apply(tensor, weight, bias, found)


def _find_pass(operands: Any, mesh: DeviceMesh, placement: Placement, local: bool) -> _Pass | None:
    try:
        plan, rank = plan_of(DTensor, torch.ops.aten.linear.default, operands), get_rank()
    except Exception:
        return None  # The ordinary way raises, in the words that one device has.
    product, pairs = plan.results, list(zip(plan.call.operands, plan.targets, strict=True))
    if plan.signature is None or placement.is_partial() or rank not in plan.call.mesh.ranks:
        return None
    if not product.dtype.is_floating_point or any(communicates(*pair) for pair in pairs):
        return None
    if any(route(*pair) for pair in pairs[:2]):
        return None
    if product.dtype == torch.float16:  # The ordinary way adds up its terms in float32.
        return None
    if any(p.is_partial() for source, _ in pairs for p in source.placements):
        return None
    output = output_layout(product, mesh, placement)
    is_local = local and can_be_local(output, mesh)
    move_bias = mover(*pairs[2], rank) if len(pairs) == 3 else None
    move_output = mover(product, output, rank) if route(product, output) else None
    gradients = [_gradient_layout(target, product) for target in plan.targets]
    linear, mm = fastest_linear(*plan.targets[:2]), fastest_mm(*plan.targets[:2])
    forward = (move_bias, move_output, output, is_local)
    return _Pass(linear, mm, *forward, product.reduced(), gradients, plan.call.operands)


def _gradient_layout(operand: Layout, product: Layout) -> Layout:
    """Ranks that divide the product but share an operand each find a term of its gradient."""
    placements = [
        own if own.is_shard() else Partial() if other.is_shard() else REPLICATE
        for own, other in zip(operand.placements, product.placements, strict=True)
    ]
    return Layout.of(operand.mesh, placements, operand.shape, operand.dtype, order=operand.order)


class _Linear(torch.autograd.Function):
    @staticmethod
    @skip_dynamo
    def forward(ctx: Any, tensor: Any, weight: Any, bias: Any, how: _Pass) -> Tensor:
        ctx.how, needs = how, ctx.needs_input_grad
        ctx.save_for_backward(tensor if needs[1] else None, weight if needs[0] else None)
        term = None if how.move_bias is None else how.move_bias(bias._current())
        local = tensor._current() if type(tensor) is DTensor else tensor
        output = how.linear(local, weight._current(), term)
        if how.move_output is not None:
            output = how.move_output(output)
        # As a view, autograd would refuse a write to it.
        return output.detach() if how.is_local else DTensor._wrap(output, how.output)

    @staticmethod
    @skip_dynamo
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        how, (tensor, weight), needs = ctx.how, ctx.saved_tensors, ctx.needs_input_grad
        if how.is_local and type(grad) is DTensor:  # The local tensor went on to meet a DTensor.
            grad = grad.full_tensor()
        if type(grad) is DTensor:
            layout = grad._layout
        else:
            layout = how.output if how.is_local else replicated_layout(grad, how.output.mesh)
        if torch.is_grad_enabled():  # A second derivative needs operators on DTensors.
            grad = grad if type(grad) is DTensor else boundary.from_local(DTensor, grad, layout)
            return *_gradients(grad, tensor, weight, needs, torch.mm), None
        grad = grad._current() if type(grad) is DTensor else grad
        if layout is not how.product_gradient:
            grad = move(grad, layout, how.product_gradient)
        tensor, weight = _as_saved(tensor, how.operands[0]), _as_saved(weight, how.operands[1])
        mm = torch.mm if is_transformed(grad) or autocast_enabled() else how.mm
        found = _gradients(grad, tensor, weight, needs, mm)
        for index, at in enumerate(how.gradients):
            if (local := found[index]) is not None:
                if local.dtype is not at.dtype:  # Autocast is on in the backward pass alone.
                    local = local.to(at.dtype)
                found[index] = DTensor._wrap(local, at)
        return *found, None


_apply = bare_apply(_Linear)


def _as_saved(tensor: Any, layout: Layout) -> Any:
    """The part under `layout` of a saved tensor, which hooks may have placed otherwise."""
    if type(tensor) is DTensor:
        local, now = tensor._current(), tensor._layout
        return local if now is layout else move(local, now, layout)
    if tensor is None or layout.is_replicated:
        return tensor
    return move(tensor, replicated_layout(tensor, layout.mesh), layout)


def _gradients(
    grad: Tensor, tensor: Any, weight: Any, needs: Any, mm: Callable[[Tensor, Tensor], Tensor]
) -> list[Any]:
    """Those of the input, the weight and the bias, or None for one that is not needed."""
    *leading, width = grad.shape
    count = math.prod(leading)
    rows = grad.reshape(count, width)
    of_weight = mm(rows.t(), tensor.reshape(count, tensor.shape[-1])) if needs[1] else None
    of_input = mm(rows, weight).view(*leading, weight.shape[1]) if needs[0] else None
    return [of_input, of_weight, rows.sum(0) if needs[2] else None]
