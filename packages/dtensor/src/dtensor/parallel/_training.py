"""A sharded `nn.Linear` as one node of autograd's graph, for calls with gradients on.

The ordinary way takes about twelve operators through Python, most of them views. This one follows
the plan of `aten.linear`, and is taken only where that leaves the input and the weight in place.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from dtensor._communication.moves import Move, move, mover
from dtensor._communication.oversight import counts_as_real
from dtensor._conversion import boundary
from dtensor._conversion.plain import keep_gradient_plain
from dtensor._dispatch.planned import plan_of
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import REPLICATE, Partial, Placement
from dtensor._planning.cache import new_table, remember
from dtensor._planning.route import communicates, route
from dtensor._runtime.sharded import replicated_layout
from dtensor._tensor import DTensor
from dtensor._torch import is_transformed
from dtensor.parallel._style import can_be_local, output_layout
from funcol import get_rank
from subclass_core import skip_dynamo


class _Pass(NamedTuple):
    """What one rank does, forward and backward."""

    move_bias: Move | None
    move_output: Move
    output: Layout
    is_local: bool
    product_gradient: Layout
    """Where the output's gradient must lie for the backward products."""
    gradients: list[Layout]
    """How those of the input, the weight and the bias then lie."""


_passes: dict[Any, _Pass | None] = new_table()


@skip_dynamo
def linear_with_gradients(
    operands: tuple[Any, ...], mesh: DeviceMesh, placement: Placement, local: bool
) -> Any:
    """The layer's placed output; or None if the call is to go the ordinary way."""
    tensor, weight, bias = operands
    if type(weight) is not DTensor or not (bias is None or type(bias) is DTensor):
        return None
    if is_transformed(tensor):
        return None
    if type(tensor) is DTensor:
        given = tensor._layout
    elif counts_as_real(tensor) and tensor.layout is torch.strided and not tensor.is_nested:
        given = replicated_layout(tensor, weight._layout.mesh)
        if tensor.requires_grad:
            keep_gradient_plain(tensor)
    else:
        return None
    bias_layout = None if bias is None else bias._layout
    key = (get_rank(), given, weight._layout, bias_layout, mesh, placement, local)
    try:
        found = _passes[key]
    except KeyError:
        found = remember(_passes, key, _find_pass(operands, mesh, placement, local))
    return None if found is None else _Linear.apply(tensor, weight, bias, found)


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
    if any(p.is_partial() for source, _ in pairs for p in source.placements):
        return None
    output = output_layout(product, mesh, placement)
    is_local = local and can_be_local(output, mesh)
    move_bias = mover(*pairs[2], rank) if len(pairs) == 3 else None
    gradients = [_gradient_layout(target, product) for target in plan.targets]
    return _Pass(
        move_bias, mover(product, output, rank), output, is_local, product.reduced(), gradients
    )


def _gradient_layout(operand: Layout, product: Layout) -> Layout:
    """Ranks that divide the product but share an operand each find a term of its gradient."""
    placements = [
        own if own.is_shard() else Partial() if other.is_shard() else REPLICATE
        for own, other in zip(operand.placements, product.placements, strict=True)
    ]
    return Layout.of(operand.mesh, placements, operand.shape, operand.dtype, order=operand.order)


def _local(tensor: Any) -> Any:
    return tensor._current() if type(tensor) is DTensor else tensor


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.size(-1))


class _Linear(torch.autograd.Function):
    apply: ClassVar[Callable[..., Any]]  # PyTorch leaves it without annotations.

    @staticmethod
    @skip_dynamo
    def forward(ctx: Any, tensor: Tensor, weight: Tensor, bias: Any, how: _Pass) -> Tensor:
        ctx.how, needs = how, ctx.needs_input_grad
        ctx.save_for_backward(tensor if needs[1] else None, weight if needs[0] else None)
        term = None if how.move_bias is None else how.move_bias(bias._current())
        output = how.move_output(torch.nn.functional.linear(_local(tensor), _local(weight), term))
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
            return *_gradients(grad, tensor, weight, needs), None
        grad = move(_local(grad), layout, how.product_gradient)
        found = _gradients(grad, _local(tensor), _local(weight), needs)
        pairs = zip(found, how.gradients, strict=False)
        wrapped = [None if local is None else DTensor._wrap(local, at) for local, at in pairs]
        return *wrapped, *[None] * (4 - len(wrapped))


def _gradients(grad: Tensor, tensor: Any, weight: Any, needs: Any) -> tuple[Any, Any, Any]:
    rows = _rows(grad)
    return (
        rows.mm(weight).view(*grad.shape[:-1], weight.size(1)) if needs[0] else None,
        rows.t().mm(_rows(tensor)) if needs[1] else None,
        rows.sum(0) if needs[2] else None,
    )
