"""Methods that skip PyTorch's dispatcher, where gradients are off and nothing listens.

A shortcut never decides anything. It repeats what the ordinary way did for the same metadata.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dtensor._layout.layout import Layout
from dtensor._planning.cache import new_table, remember
from dtensor._planning.metadata import Unknown
from dtensor._runtime.planned import plan_of
from dtensor._runtime.sharded import Sharded
from dtensor._torch import Operator, can_skip_dispatcher, unobserved
from funcol import get_rank

aten = torch.ops.aten

_get_default_dtype = torch.get_default_dtype
_as_strided, _as_subclass = Tensor.as_strided, Tensor.as_subclass

# False marks the calls that have no shortcut.
_results: dict[Any, Any] = new_table()


def direct_result(op: Operator, *args: Any) -> Layout | None:
    """The layout of the result, if `op` needs only to be run on the local tensors."""
    plan = plan_of(op, args)
    direct = plan.targets == plan.call.operands and plan.call.mesh.get_coordinate() is not None
    return plan.results if direct and plan.results is not Unknown else None


def _unary(name: str, op: Operator) -> Callable[..., Any]:
    method = getattr(Tensor, name)

    def shortcut(self: Sharded) -> Any:
        if not can_skip_dispatcher() or self._mirror is not None:
            return method(self)
        key = (name, get_rank(), self._layout)
        if layout := _results.get(key):
            return self._wrap(method(self._local_tensor), layout)
        result = method(self)
        if layout is None:
            remember(_results, key, direct_result(op, self) or False)
        return result

    return shortcut


def _binary(name: str, op: Operator) -> Callable[..., Any]:
    method = getattr(Tensor, name)

    def shortcut(self: Sharded, other: Any) -> Any:
        if not can_skip_dispatcher() or self._mirror is not None:
            return method(self, other)
        kind, local = type(other), other
        if kind is type(self) and other._mirror is None:
            form, local = other._layout, other._local_tensor
        elif kind is Tensor and other.layout is torch.strided:
            form = (other.shape, other.stride(), other.dtype)
        elif kind is float or kind is int:
            form = kind
        else:
            return method(self, other)
        key = (name, get_rank(), _get_default_dtype(), self._layout, form)
        if layout := _results.get(key):
            return self._wrap(method(self._local_tensor, local), layout)
        result = method(self, other)
        if layout is None:
            remember(_results, key, direct_result(op, self, other) or False)
        return result

    return shortcut


def _viewing(name: str) -> Callable[..., Any]:
    method = getattr(Tensor, name)

    def shortcut(self: Sharded, *args: Any, **kwargs: Any) -> Any:
        if kwargs or not can_skip_dispatcher() or self._mirror is not None or self.requires_grad:
            return method(self, *args, **kwargs)
        described = args if _all_ints(map(type, args)) else _described(args)
        if described is None:
            return method(self, *args)
        local = self._local_tensor
        key = (name, get_rank(), self._layout, local.stride(), described)
        geometries = _results.get(key)
        if not geometries:
            result = method(self, *args)
            if geometries is None:
                remember(_results, key, _geometries(self, result))
            return result
        memory, start, views = self._memory or self._shared_memory(), local.storage_offset(), []
        for layout, shape, stride, shift in geometries[1:]:
            # Autograd thus knows the wrapper as a view, with its base's version counter.
            with unobserved():
                outer = _as_strided(self, layout.shape, layout.stride, layout.offset)
                view: Any = _as_subclass(outer, type(self))
            view._local_tensor = _as_strided(local, shape, stride, start + shift)
            view._layout, view._memory = layout, memory
            views.append(view)
        return tuple(views) if geometries[0] else views[0]

    return shortcut


_all_ints = frozenset([int]).issuperset


def _described(value: Any) -> Any:
    """A key for arguments made of integers, slices, None and `...`; None for any others."""
    if isinstance(value, tuple | list | slice):
        items = (value.start, value.stop, value.step) if isinstance(value, slice) else value
        described = [_described(item) for item in items]
        return None if None in described else (type(value), *described)
    return value if type(value) is int else repr(value) if value is None or value is ... else None


def _geometries(base: Sharded, result: Any) -> Any:
    """Whether `result` is a tuple, then where each view in it lies; False if one is no view."""
    local, found = base._local_tensor, [isinstance(result, tuple)]
    for view in result if found[0] else (result,):
        if view is base or view._mirror is not None or view._memory is not base._shared_memory():
            return False
        inner = view._local_tensor
        if type(inner) is not Tensor or inner.numel() == 0 or inner.dtype != local.dtype:
            return False
        shift = inner.storage_offset() - local.storage_offset()
        found.append((view._layout, inner.shape, inner.stride(), shift))
    return found


class Shortcuts(Sharded):
    __neg__ = _unary("__neg__", aten.neg.default)
    __add__ = _binary("__add__", aten.add.Tensor)
    __sub__ = _binary("__sub__", aten.sub.Tensor)
    __mul__ = _binary("__mul__", aten.mul.Tensor)
    __truediv__ = _binary("__truediv__", aten.div.Tensor)
    __getitem__ = _viewing("__getitem__")
    chunk = _viewing("chunk")
    permute = _viewing("permute")
    reshape = _viewing("reshape")
    transpose = _viewing("transpose")
    view = _viewing("view")
