"""Stand-ins for the tensors in what cannot be written to, which `PythonState.replace` leaves."""

import functools
import operator
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor

_METHODS = (types.MethodType, types.BuiltinMethodType)


def substituted(stand_in: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A tensor's stand-in, a copy of a tuple, partial or bound method that has one, or `value`."""
    kind, of = type(value), functools.partial(substituted, stand_in)
    if issubclass(kind, Tensor):
        return stand_in(value)
    if kind is functools.partial:
        given = (value.args, tuple(value.keywords.items()))
        if (new := of(given)) is not given:
            return functools.partial(value.func, *new[0], **dict(new[1]))
    if kind in _METHODS and issubclass(type(value.__self__), Tensor):
        return getattr(stand_in(value.__self__), value.__name__)
    if issubclass(kind, tuple) and not all(map(operator.is_, items := [*map(of, value)], value)):
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    return value
