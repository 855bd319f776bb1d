"""Methods that skip PyTorch's dispatcher, where gradients are off and nothing listens.

A shortcut never decides anything. It repeats what the ordinary way did for the same metadata.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from dtensor._layout.layout import Layout
from dtensor._planning.call import flattened
from dtensor._runtime.planned import plan_of
from dtensor._runtime.replay import Recipe, learn, run_if_unobserved
from dtensor._runtime.sharded import Sharded
from dtensor._torch import Operator

aten = torch.ops.aten


def _elementwise(name: str, op: Operator) -> Callable[..., Any]:
    method = getattr(Tensor, name)

    def recipe(args: tuple[Any, ...]) -> Recipe | None:
        if not all(isinstance(arg, Tensor | int | float) for arg in args):
            return None
        plan = plan_of(type(args[0]), op, args)
        direct = plan.targets == plan.call.operands and plan.call.mesh.get_coordinate() is not None
        return Recipe(method, plan.results) if direct and isinstance(plan.results, Layout) else None

    def shortcut(*args: Any) -> Any:
        found = not is_dynamo_compiling() and run_if_unobserved(name, True, args, None)
        if found is not None and found is not False:
            return found
        result = method(*args)
        if found is None:
            learn((name, True, args, None), lambda: recipe(args))
        return result

    return shortcut


def _viewing(name: str) -> Callable[..., Any]:
    method = getattr(Tensor, name)

    def shortcut(*args: Any, **kwargs: Any) -> Any:
        if kwargs or is_dynamo_compiling() or args[0].requires_grad:
            return method(*args, **kwargs)
        found = run_if_unobserved(name, False, args, None)
        if found is not None and found is not False:
            return found
        result = method(*args)
        if found is None:
            learn((name, False, args, None), lambda: _view_recipe(method, args, result))
        return result

    return shortcut


def _view_recipe(method: Callable[..., Any], args: tuple[Any, ...], result: Any) -> Recipe | None:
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
    if method in (Tensor.view, Tensor.reshape):
        return Recipe(Tensor.view, layouts, True, tuple(result._local_tensor.shape))
    try:
        same = [_geometry(view) for view in flattened(method(local, *args[1:]))] == wanted
    except (IndexError, RuntimeError):
        return None
    return Recipe(method, layouts, True) if same else None


def _is_literal(value: Any) -> bool:
    """Whether `value` is made of integers."""
    if isinstance(value, tuple):
        return all(map(_is_literal, value))
    return type(value) is int


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


class Shortcuts(Sharded):
    __neg__ = _elementwise("__neg__", aten.neg.default)
    __add__ = _elementwise("__add__", aten.add.Tensor)
    __sub__ = _elementwise("__sub__", aten.sub.Tensor)
    __mul__ = _elementwise("__mul__", aten.mul.Tensor)
    __truediv__ = _elementwise("__truediv__", aten.div.Tensor)
    # With a `__getitem__` in Python, `torch.tensor([scalar])` would take a scalar for a sequence.
    chunk = _viewing("chunk")
    permute = _viewing("permute")
    reshape = _viewing("reshape")
    transpose = _viewing("transpose")
    view = _viewing("view")
