"""Methods that skip PyTorch's dispatcher, where gradients are off and nothing listens.

A shortcut never decides anything. It repeats what the ordinary way did for the same metadata.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dtensor._layout.layout import Layout
from dtensor._planning.cache import new_table, remember
from dtensor._runtime.planned import plan_of
from dtensor._runtime.sharded import Sharded
from dtensor._torch import Operator, can_skip_dispatcher, is_ordinary
from funcol import get_rank

aten = torch.ops.aten

_as_strided = Tensor.as_strided
_all_ints = frozenset([int]).issuperset


def _direct_result(op: Operator, tensor: Sharded, *others: Any) -> Layout | bool:
    """The layout of the result, if `op` needs only to be run on the local tensors; else False."""
    plan = plan_of(type(tensor), op, (tensor, *others))
    # What integers give can depend on the default dtype.
    direct = tensor.dtype.is_floating_point and plan.targets == plan.call.operands
    return plan.results if direct and isinstance(plan.results, Layout) else False


def _unary(name: str, op: Operator) -> Callable[..., Any]:
    method, results = getattr(Tensor, name), new_table()

    def shortcut(self: Sharded) -> Any:
        if not can_skip_dispatcher() or self._mirror is not None:
            return method(self)
        if layout := results.get(self._layout):
            return self._wrap(method(self._local_tensor), layout)
        result = method(self)
        if layout is None:
            remember(results, self._layout, _direct_result(op, self))
        return result

    return shortcut


def _binary(name: str, op: Operator) -> Callable[..., Any]:
    method, results = getattr(Tensor, name), new_table()

    def shortcut(self: Sharded, other: Any) -> Any:
        if not can_skip_dispatcher() or self._mirror is not None:
            return method(self, other)
        kind, local = type(other), other
        key: tuple[Any, ...]
        if kind is type(self) and other._mirror is None:
            key, local = (self._layout, other._layout), other._local_tensor
        elif kind is Tensor and is_ordinary(other) and self._local_tensor.numel():
            key = (self._layout, other.shape, other.stride(), other.dtype)
        elif kind is float or kind is int:
            key = (self._layout, kind)
        else:
            return method(self, other)
        if layout := results.get(key):
            return self._wrap(method(self._local_tensor, local), layout)
        result = method(self, other)
        if layout is None:
            remember(results, key, _direct_result(op, self, other))
        return result

    return shortcut


def _viewing(name: str) -> Callable[..., Any]:
    method, results = getattr(Tensor, name), new_table()

    def shortcut(self: Sharded, *args: Any, **kwargs: Any) -> Any:
        if kwargs or not can_skip_dispatcher() or self._mirror is not None or self.requires_grad:
            return method(self, *args, **kwargs)
        described = args if _all_ints(map(type, args)) else _described(args)
        local = self._local_tensor
        key = (get_rank(), self._layout, local.stride(), described)
        geometries = results.get(key)
        if not geometries:
            result = method(self, *args)
            if geometries is None and described is not None:
                remember(results, key, _geometries(self, result))
            return result
        several, layout, shape, stride, shift = geometries[0]
        start = local.storage_offset()
        if not several:
            return self._loose_view(_as_strided(local, shape, stride, start + shift), layout)
        views = [
            self._loose_view(_as_strided(local, shape, stride, start + shift), layout)
            for _, layout, shape, stride, shift in geometries
        ]
        return tuple(views)

    return shortcut


def _described(value: Any) -> Any:
    """A key for arguments made of integers, slices, None and `...`; None for any others."""
    if isinstance(value, tuple | list | slice):
        items = (value.start, value.stop, value.step) if isinstance(value, slice) else value
        described = [_described(item) for item in items]
        return None if None in described else (type(value), *described)
    return value if type(value) is int else repr(value) if value is None or value is ... else None


def _geometries(base: Sharded, result: Any) -> Any:
    """Where each view in `result` lies, and whether it came in a tuple; False if one is no view."""
    local, found = base._local_tensor, []
    for view in result if isinstance(result, tuple) else (result,):
        if view is base or view._mirror is not None or view._memory is not base._shared_memory():
            return False
        inner = view._local_tensor
        if type(inner) is not Tensor or inner.numel() == 0 or inner.dtype != local.dtype:
            return False
        shift = inner.storage_offset() - local.storage_offset()
        found.append((isinstance(result, tuple), view._layout, inner.shape, inner.stride(), shift))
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
