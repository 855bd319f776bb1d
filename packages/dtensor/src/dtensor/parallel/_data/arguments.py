"""The tensors in a module's inputs and outputs."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    for item in _items(value).values():
        yield from tensors_in(item)


def converted(value: Any, dtype: torch.dtype | None) -> Any:
    """`value` with its floating-point tensors in `dtype`. What holds none is not copied."""
    if dtype is None:
        return value
    if isinstance(value, Tensor):
        return value.to(dtype) if value.is_floating_point() else value
    before = _items(value)
    after = {key: converted(item, dtype) for key, item in before.items()}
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
