"""The tensors in a module's inputs and outputs."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    for item in _items(value).values():
        yield from tensors_in(item)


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
        if isinstance(value, Mapping | list):
            result[key] = item
        else:
            object.__setattr__(result, key, item)  # The dataclass may be frozen.
    return result


def _items(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {}
