"""A call's arguments as a key and a list of tensors.

Containers and plain objects count by what they hold, so a new cache object finds the program of the
last one. Modules, functions and classes count by identity.
"""

import enum
import functools
import numbers
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Protocol, final

import torch
from torch import Tensor, nn

from proxy_trace._errors import TraceError
from proxy_trace._state.reach import slots_of

MOST_VALUES = 100_000

_EXACT = frozenset(
    {int, str, bytes, type(None), type(...), torch.dtype, torch.device, torch.layout}
    | {torch.memory_format, range}
)
_HEAP_TYPE = 1 << 9
_BASES = (OrderedDict, dict, list, tuple, types.SimpleNamespace, object)
_BY_IDENTITY = (nn.Module, type, enum.Enum, torch.Generator, types.ModuleType, functools.partial)


class Tensors(Protocol):
    """What is known of the kinds of tensor that a function may take and return."""

    def describe(self, tensor: Tensor, arguments: "Arguments") -> None:
        """Add to `arguments` all that a program may depend on, or raise `TraceError`."""

    def is_value(self, kind: type) -> bool:
        """Whether the instances of a class never change, and are equal if they mean the same."""


@final
class Same:
    """A part of a key that is equal only for the very object, which it keeps alive."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return type(other) is Same and other.value is self.value


@final
class Arguments:
    """Made anew for each call.

    Attributes:
        key: Equal for calls that differ in nothing but their tensors' values.
        objects: The tensors, and whatever else a function could change, each once.
        plain: The plain tensors among and inside those, each once.
    """

    __slots__ = ("_seen", "_tensors", "key", "objects", "plain")

    def __init__(self, tensors: Tensors, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.key: list[Any] = [len(args), *kwargs]
        self.objects: list[Any] = []
        self.plain: list[Tensor] = []
        self._tensors, self._seen = tensors, dict[int, int]()
        try:
            self.add((*args, *kwargs.values()))
        except RecursionError:
            raise TraceError("Its arguments are nested too deeply.") from None

    def add(self, values: Any) -> None:
        key, seen, objects = self.key, self._seen, self.objects
        if len(key) + len(values) > MOST_VALUES:
            raise TraceError(f"Its arguments hold more than {MOST_VALUES:,} values.")
        for value in values:
            kind: Any = type(value)
            if kind in _EXACT:
                key.append(value)
            elif kind is bool:
                key += (bool, value)
            elif (place := seen.get(id(value))) is not None:
                key += (Same, place)
            elif (way := _way_of(kind)) is _tensor or way is _mutable:
                seen[id(value)] = len(objects)
                objects.append(value)
                way(self, value)
            else:
                way(self, value)

    def add_plain(self, tensor: Tensor) -> None:
        """For a tensor inside another, which the call may also pass by itself."""
        self.key.append(place := self._seen.setdefault(-id(tensor), len(self.plain)))
        if place == len(self.plain):
            self.plain.append(tensor)


def _tensor(arguments: Arguments, tensor: Tensor) -> None:
    arguments._tensors.describe(tensor, arguments)


def _mutable(arguments: Arguments, value: Any) -> None:
    items, attributes = contents_of(value)
    arguments.key += (type(value), len(items), tuple(attributes))
    if items:
        arguments.add(items)
    if attributes:
        arguments.add(attributes.values())


def _tuple(arguments: Arguments, value: Any) -> None:
    """Unlike a list, it is not told apart from an equal one."""
    _mutable(arguments, value)


def _number(arguments: Arguments, value: Any) -> None:
    arguments.key += (type(value), repr(value))  # As numbers, 0.0 and -0.0 would be one key.


def _slice(arguments: Arguments, value: slice) -> None:
    arguments.key.append(slice)
    arguments.add((value.start, value.stop, value.step))


def _frozenset(arguments: Arguments, value: frozenset[Any]) -> None:
    arguments.key += (frozenset, len(value))
    arguments.add(value)


def _method(arguments: Arguments, value: types.MethodType) -> None:
    arguments.key += (types.MethodType, Same(value.__func__))
    arguments.add((value.__self__,))


def _itself(arguments: Arguments, value: Any) -> None:
    arguments.key.append(Same(value))


def _other(arguments: Arguments, value: Any) -> None:
    if arguments._tensors.is_value(type(value)):
        arguments.key += (type(value), value)
    elif callable(value):
        _itself(arguments, value)
    else:
        raise TraceError(
            f"It is given a {type(value).__name__}, whose changes cannot be followed. Pass "
            "tensors, numbers, strings, lists, tuples, dictionaries, or plain objects of those."
        )


@functools.lru_cache(maxsize=1024)
def _way_of(kind: Any) -> Callable[[Arguments, Any], None]:
    if issubclass(kind, Tensor):
        return _tensor
    if issubclass(kind, _BY_IDENTITY) or kind is object:
        return _itself
    if _is_number(kind):
        return _number
    if (base := base_of(kind)) is not None:
        return _tuple if base is tuple else _mutable
    ways: dict[type, Callable[..., None]] = {
        slice: _slice,
        frozenset: _frozenset,
        types.MethodType: _method,
    }
    return ways.get(kind, _other)


@functools.lru_cache(maxsize=1024)
def base_of(kind: Any) -> Any:
    """The built-in class that holds all the state of a `kind`, with its `__dict__`; or None."""
    base = next(base for base in _BASES if issubclass(kind, base))
    if kind is base or base is tuple:
        return base
    if issubclass(kind, _BY_IDENTITY) or slots_of(kind) != {}:
        return None
    # Room for more than a dictionary and weak references is a compiled class's.
    is_python = all(each.__flags__ & _HEAP_TYPE for each in kind.__mro__ if each not in _BASES)
    return base if is_python and kind.__basicsize__ <= base.__basicsize__ + 16 else None


def contents_of(value: Any) -> tuple[Any, dict[str, Any]]:
    """Its items, with a dictionary's keys before their values; and its attributes."""
    kind: Any = type(value)
    attributes = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else {}
    base = base_of(kind)
    if base is dict or base is OrderedDict:
        return [*base.keys(value), *base.values(value)], attributes
    return list(base.__iter__(value)) if base is list or base is tuple else (), attributes


def is_constant(value: Any) -> bool:
    """Whether it is the same in every call that has made it."""
    kind: Any = type(value)
    return (
        kind in _EXACT or issubclass(kind, type | enum.Enum) or _is_number(kind) or kind is object
    )


def _is_number(kind: type) -> bool:
    return issubclass(kind, numbers.Number) or (kind.__module__, kind.__name__) == ("numpy", "bool")
