"""Methods that skip PyTorch's dispatcher, where autograd has no work and nothing listens.

A shortcut never decides anything. It repeats what the ordinary way did for the same metadata.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from dtensor._layout.layout import Layout
from dtensor._layout.strides import may_overlap
from dtensor._planning.call import flattened
from dtensor._runtime.planned import direct_step_of
from dtensor._runtime.replay import Recipe, learn, run_if_unobserved, view_as_shape
from dtensor._runtime.sharded import Sharded
from dtensor._runtime.updates import updating
from dtensor._torch import Operator, autocast_enabled, kernel_of

aten = torch.ops.aten

Method = Callable[..., Any]


def _elementwise(name: str, op: Operator) -> Method:
    method = getattr(Tensor, name)

    def recipe(args: tuple[Any, ...]) -> Recipe | None:
        if not all(isinstance(arg, Tensor | int | float) for arg in args):
            return None
        step = direct_step_of(op, args)
        return Recipe(method, step.results) if step else None

    def shortcut(*args: Any) -> Any:
        found = not is_dynamo_compiling() and run_if_unobserved(name, True, args, None)
        if found is not None and found is not False:
            return found
        result = method(*args)
        if found is None:
            learn((name, True, args, None), lambda: recipe(args))
        return result

    return shortcut


def _computing(name: str, op: Operator, arguments: Callable[..., tuple[Any, ...] | None]) -> Method:
    """`arguments` turns the method's into those of `op`, or None if another operator runs."""
    method = getattr(Tensor, name)

    def recipe(args: tuple[Any, ...]) -> Recipe | None:
        if (operands := arguments(*args)) is None:
            return None
        step = direct_step_of(op, operands)
        return Recipe(method, step.results) if step and step.kernel is kernel_of(op) else None

    def shortcut(*args: Any, **kwargs: Any) -> Any:
        if kwargs or is_dynamo_compiling() or autocast_enabled():
            return method(*args, **kwargs)
        found = run_if_unobserved(name, False, args, None)
        if found is not None and found is not False:
            return found
        result = method(*args)
        if found is None:
            learn((name, False, args, None), lambda: recipe(args))
        return result

    return shortcut


def _matrices(*args: Any) -> tuple[Any, ...] | None:
    return args if all(isinstance(arg, Tensor) and arg.ndim == 2 for arg in args) else None


def _along_one_dim(tensor: Tensor, dim: Any = None, *rest: Any) -> tuple[Any, ...] | None:
    return (tensor, [dim], *rest) if type(dim) is int else None


def _viewing(name: str, reshapes: bool = False) -> Method:
    """`reshapes`: the method keeps the elements' order, and may copy them."""
    method = getattr(Tensor, name)

    def shortcut(*args: Any, **kwargs: Any) -> Any:
        if kwargs or is_dynamo_compiling() or args[0].requires_grad:
            return method(*args, **kwargs)
        found = run_if_unobserved(name, False, args, None)
        if found is not None and found is not False:
            return found
        result = method(*args)
        if found is None:
            learn((name, False, args, None), lambda: _view_recipe(method, reshapes, args, result))
        return result

    return shortcut


def _view_recipe(
    method: Method, reshapes: bool, args: tuple[Any, ...], result: Any
) -> Recipe | None:
    base, local = args[0], args[0]._local_tensor
    views = list(result) if isinstance(result, tuple) else [result]
    if not _is_literal(args[1:]) or not all(
        view is not base and view._mirror is None and view._memory is base._shared_memory()
        for view in views
    ):
        return None
    layouts = tuple(view._layout for view in views) if isinstance(result, tuple) else result._layout
    wanted = [_geometry(view._local_tensor) for view in views]
    if any(view._local_tensor.numel() == 0 for view in views):
        return None
    if reshapes:
        return view_as_shape(layouts, result._local_tensor.shape)
    if may_overlap(local.shape, local.stride()):
        return None  # Different elements could then have the same geometry.
    try:
        same = [_geometry(view) for view in flattened(method(local, *args[1:]))] == wanted
    except (IndexError, RuntimeError):
        return None
    return Recipe(method, layouts, True) if same else None


def _is_literal(value: Any) -> bool:
    """Whether `value` is made of integers and of basic indices."""
    if isinstance(value, tuple):
        return all(map(_is_literal, value))
    return type(value) in (int, slice) or value is None or value is ...


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


subscript = _viewing("__getitem__")
"""`tensor[index]`. Only the compiled module can install it; see its `set_subscript`."""


class Shortcuts(Sharded):
    __neg__ = _elementwise("__neg__", aten.neg.default)
    __add__ = _elementwise("__add__", aten.add.Tensor)
    __sub__ = _elementwise("__sub__", aten.sub.Tensor)
    __mul__ = _elementwise("__mul__", aten.mul.Tensor)
    __truediv__ = _elementwise("__truediv__", aten.div.Tensor)
    sqrt = _elementwise("sqrt", aten.sqrt.default)
    add_ = updating("add_", aten.add_.Tensor)
    addcdiv_ = updating("addcdiv_", aten.addcdiv_.default)
    addcmul_ = updating("addcmul_", aten.addcmul_.default)
    div_ = updating("div_", aten.div_.Tensor)
    lerp_ = updating("lerp_", aten.lerp_.Tensor, aten.lerp_.Scalar)
    mul_ = updating("mul_", aten.mul_.Tensor)
    sub_ = updating("sub_", aten.sub_.Tensor)
    __matmul__ = _computing("__matmul__", aten.mm.default, _matrices)
    mm = _computing("mm", aten.mm.default, _matrices)
    sum = _computing("sum", aten.sum.dim_IntList, _along_one_dim)
    chunk = _viewing("chunk")
    permute = _viewing("permute")
    reshape = _viewing("reshape", reshapes=True)
    transpose = _viewing("transpose")
    unsqueeze = _viewing("unsqueeze", reshapes=True)
    view = _viewing("view", reshapes=True)
