"""The tensors in a module's inputs and outputs."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType, NoneType
from typing import Any

import torch
from torch import Tensor, nn

_NO_OUTPUTS = (nn.Module, type, ModuleType, FunctionType, str, int, float, NoneType)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    for item in _items(value).values():
        yield from tensors_in(item)


def tensors_held(value: Any, passed: Any) -> list[Tensor]:
    """The tensors in `value` and in the attributes of its objects, but for those also `passed`."""
    found = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    change_held(value, note, passed)
    return found


def change_held(value: Any, change: Callable[[Tensor], Tensor], passed: Any) -> Any:
    """Change the `tensors_held` by `value` in place. Only tuples are made anew."""
    # Each object is opened once, and none of what was `passed`, such as a cache.
    seen = {id(leaf): leaf for leaf in _leaves(passed)}
    waiting: list[Any] = []
    result = _changed(value, change, waiting)
    while waiting:
        if isinstance(holder := waiting.pop(), _NO_OUTPUTS) or id(holder) in seen:
            continue
        seen[id(holder)] = holder
        content = _items(holder) if isinstance(holder, Mapping | list) else _attributes(holder)
        for key, item in content.items():
            if (new := _changed(item, change, waiting)) is not item:
                _put(holder, key, new)
    return result


def _changed(item: Any, change: Callable[[Tensor], Tensor], waiting: list[Any]) -> Any:
    """As a closure that calls itself, this would keep the outputs until the next collection."""
    if isinstance(item, Tensor):
        return change(item)
    if isinstance(item, tuple):
        parts = [_changed(part, change, waiting) for part in item]
        is_same = all(map(operator.is_, parts, item))
        return item if is_same else getattr(item, "_make", type(item))(parts)
    waiting.append(item)
    return item


def _attributes(holder: object) -> dict[str, Any]:
    try:
        state: Any = object.__getstate__(holder)
    except TypeError:  # It is written in C, and has state of its own.
        return {}
    named, slots = state if isinstance(state, tuple) else (state, None)
    return {**(named or {}), **(slots or {})}


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for item in _items(value).values():
            yield from _leaves(item)
    else:
        yield value


def converted(value: Any, dtype: torch.dtype | None) -> Any:
    """`value` with its floating-point tensors in `dtype`."""
    if dtype is None:
        return value
    return _mapped(value, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)


def moved(value: Any, device_type: str) -> Any:
    """`value` with its plain CPU tensors on the device, as a data loader's batch must be."""
    if device_type == "cpu":
        return value
    return _mapped(value, lambda x: x.to(device_type) if type(x) is Tensor and x.is_cpu else x)


def _mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """What holds no changed tensor is not copied."""
    if isinstance(value, Tensor):
        return change(value)
    before = _items(value)
    after = {key: _mapped(item, change) for key, item in before.items()}
    if not (changed := {key: item for key, item in after.items() if item is not before[key]}):
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(after.values())
    result = copy.copy(value)
    for key, item in changed.items():
        _put(result, key, item)
    return result


def _put(holder: Any, key: Any, item: Any) -> None:
    if isinstance(holder, Mapping | list):
        holder[key] = item  # type: ignore[index]
    else:
        object.__setattr__(holder, key, item)  # A dataclass may be frozen.


def _items(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {}
