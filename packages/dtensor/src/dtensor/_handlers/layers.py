"""`linear` and `embedding`, each as one node of autograd's graph.

PyTorch takes `linear` and its backward pass apart into about twelve operators, most of them views.
Its backward operator of `embedding` is told only the size of the table, so no rule could know how
the table lies. The operators that stand in for these are in `_rules/linear.py` and `embedding.py`.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_exporting

from dtensor._handlers.composites import Onward, ahead_of_autograd
from dtensor._handlers.nested import is_ragged, nested, padded
from dtensor._moves.runs import is_bare
from dtensor._rules import embedding, linear
from dtensor._runtime import compiled
from dtensor._runtime.labels import make_opaque
from dtensor._runtime.sharded import Sharded
from dtensor._torch import (
    autocast_enabled,
    bare_apply,
    is_ordinary,
    is_traced,
    is_transformed,
    view_base,
)
from dtensor._torch.dynamo import in_compiler
from subclass_core import skip_dynamo

aten = torch.ops.aten

_requires_grad = operator.attrgetter("requires_grad")


def is_usual(tensor: Tensor) -> bool:
    """Whether an `autograd.Function` can take it. That would hide a rank's own batch."""
    if isinstance(tensor, Sharded):
        return tensor._data_mesh is None
    return (type(tensor) is torch.nn.Parameter or is_bare(tensor)) and is_ordinary(tensor)


@ahead_of_autograd(aten.linear.default)
def _linear(onward: Onward, tensor: Tensor, weight: Tensor, *bias: Tensor) -> Any:
    if is_ragged(tensor):
        dense, present = padded(tensor)
        return nested(onward.op(dense, weight, *bias), present)
    operands = (tensor, weight, *bias)
    # Autocast's kernel calls the operator again, with operands of one dtype.
    is_kept = not (autocast_enabled() or is_transformed() or is_exporting() or in_compiler())
    if not (is_kept and all(map(is_usual, operands)) and weight.is_floating_point()):
        return onward(*operands)
    if tensor.ndim == 0 or weight.ndim != 2 or (bias and bias[0].shape != weight.shape[:1]):
        return onward(*operands)
    if torch.is_grad_enabled() and any(map(_requires_grad, operands)):
        return _apply_linear(onward, *operands)
    return _product(onward, *operands)


def _product(onward: Onward, *operands: Tensor) -> Any:
    if (result := compiled.shortcut(onward.op, operands, None)) is not NotImplemented:
        return result
    # Other people's modes see the operators that they would on one device.
    return make_opaque(onward(*operands)) if is_traced() else onward.below_autograd(*operands)


class _Linear(torch.autograd.Function):
    @staticmethod
    @skip_dynamo
    def forward(ctx: Any, onward: Onward, tensor: Tensor, weight: Tensor, *bias: Tensor) -> Any:
        _, for_input, for_weight, *_ = ctx.needs_input_grad
        ctx.save_for_backward(tensor if for_weight else None, weight if for_input else None)
        result = _product(onward, tensor, weight, *bias)
        return (
            result if view_base(result) is None else result.detach()
        )  # A view would refuse writes.

    @staticmethod
    @skip_dynamo
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        tensor, weight = ctx.saved_tensors
        _, for_input, for_weight, *for_bias = ctx.needs_input_grad
        of_input, of_weight = linear.INPUT_GRADIENT, linear.WEIGHT_GRADIENT
        # Second derivatives, autocast, modes and transforms know only PyTorch's operators.
        if torch.is_grad_enabled() or autocast_enabled() or is_traced() or is_transformed():
            of_input, of_weight = linear.input_gradient, linear.weight_gradient
        products = (
            of_input(grad, weight) if for_input else None,
            of_weight(grad, tensor) if for_weight else None,
        )
        leading = tuple(range(grad.ndim - 1))
        return (
            None,
            *(map(make_opaque, products) if is_traced() else products),
            *[(grad.sum(leading) if leading else grad) if needed else None for needed in for_bias],
        )


@ahead_of_autograd(aten.embedding.default)
def _embedding(
    onward: Onward,
    weight: Tensor,
    index: Tensor,
    padding: int = -1,
    is_scaled: bool = False,
    is_sparse: bool = False,
) -> Any:
    has_rows = isinstance(weight, Sharded) and any(p.is_shard(0) for p in weight._layout.placements)
    is_tracked = weight.requires_grad and torch.is_grad_enabled()
    is_kept = not (is_sparse or is_transformed() or is_exporting())
    if has_rows and is_tracked and is_kept and is_usual(weight):
        return _apply_lookup(weight, index, padding, is_scaled)
    return onward(weight, index, padding, is_scaled, is_sparse)


class _Lookup(torch.autograd.Function):
    @staticmethod
    @skip_dynamo
    def forward(ctx: Any, weight: Sharded, index: Tensor, *options: Any) -> Tensor:
        ctx.save_for_backward(index)
        # A stand-in with the table's layout and no data, so that the table need not stay alive.
        local, ctx.options = weight._local_tensor, options
        ctx.table = weight._wrap(local.new_empty(()).expand(local.shape), weight._layout)
        return torch.embedding(weight, index, *options)

    @staticmethod
    @skip_dynamo
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        # Only PyTorch's operator has a derivative of its own.
        backward: Any = embedding.all_rows if torch.is_grad_enabled() else embedding.TABLE_GRADIENT
        return backward(grad, *ctx.saved_tensors, ctx.table, *ctx.options), None, None, None


_apply_linear, _apply_lookup = bare_apply(_Linear), bare_apply(_Lookup)
