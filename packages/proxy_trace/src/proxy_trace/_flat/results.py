"""How a replay makes a function's result, and its changes to the objects that it was given."""

import operator
from collections import OrderedDict
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any, NamedTuple, final

from torch import Tensor

from proxy_trace._errors import TraceError
from proxy_trace._flat.arguments import base_of, contents_of, is_constant

Maker = Callable[..., Any]
TakeApart = Callable[[Any], tuple[Maker, Sequence[Any]] | None]
"""For a value of a kind that the caller knows: a function that makes it, and its arguments."""


class _Given(NamedTuple):
    place: int


class _Output(NamedTuple):
    place: int


class _Made(NamedTuple):
    make: Maker
    parts: list[Any]


class _Kept(NamedTuple):
    value: Any


@final
class Results:
    """Made before the function runs.

    Attributes:
        outputs: The plain tensors that the program has to return.
        new_tensors: Those, and the subclasses that hold them.
        kept: What the results hold of the function's surroundings.
    """

    def __init__(self, objects: Sequence[Any]) -> None:
        self._known: dict[int, Any] = {id(x): _Given(index) for index, x in enumerate(objects)}
        self._before = [(x, _entries(x)) for x in objects if not isinstance(x, Tensor)]
        self._alive: list[Any] = []
        self._templates: list[Any] = []
        self.outputs: list[Tensor] = []
        self.new_tensors: list[Tensor] = []
        self.kept: list[Any] = []

    def take(self, result: Any, old: Container[int], take_apart: TakeApart) -> Callable[..., Any]:
        """The function from a call's objects and its program's outputs to its result.

        `old` has the ids of the objects that were there before the call.
        """
        self._old, self._take_apart = old, take_apart
        templates = [self._template(result)]
        for value, before in self._before:
            now = _entries(value)
            is_same = now[:2] == before[:2] and all(map(operator.is_, now[2:], before[2:]))
            if not is_same:
                templates.append(self._made(partial(_refill, *now[:2]), (value, *now[2:])))
        return lambda objects, outputs: _build(templates, objects, outputs, {})[0]

    def _made(self, make: Maker, parts: Sequence[Any]) -> _Made:
        self._alive.append(parts)  # Or their ids could be used again.
        return _Made(make, [self._template(part) for part in parts])

    def _template(self, value: Any) -> Any:
        if is_constant(value):
            return _Kept(value)
        if id(value) not in self._known:
            self._known[id(value)] = None
            self._known[id(value)] = self._new_template(value)
        if (template := self._known[id(value)]) is None:
            raise TraceError(f"It returns a {type(value).__name__} that holds itself.")
        return template

    def _new_template(self, value: Any) -> Any:
        kind: Any = type(value)
        if id(value) in self._old:
            self.kept.append(value)
            return _Kept(value)
        if isinstance(value, Tensor):
            self.new_tensors.append(value)
        if (found := self._take_apart(value)) is not None:
            return self._made(*found)
        if kind is Tensor and not vars(value):
            self.outputs.append(value)
            return _Output(len(self.outputs) - 1)
        if kind is slice:
            return self._made(slice, (value.start, value.stop, value.step))
        if isinstance(value, Tensor) or base_of(kind) is None:
            raise TraceError(f"It returns or stores a {kind.__name__}, which cannot be made again.")
        count, names, *parts = _entries(value)
        return self._made(partial(_make, count, names, kind), parts)


def _entries(value: Any) -> tuple[Any, ...]:
    """The number of its items, the names of its attributes, and then all their values."""
    items, attributes = contents_of(value)
    return len(items), tuple(attributes), *items, *attributes.values()


def _make(count: int, names: tuple[str, ...], kind: Any, *values: Any) -> Any:
    base = base_of(kind)
    if base is not tuple:
        return _refill(count, names, base.__new__(kind), *values)
    # `torch.Size` and PyTorch's named results refuse the constructor of `tuple`.
    is_compiled = not kind.__dictoffset__ and not hasattr(kind, "_make")
    made = kind(values[:count]) if is_compiled else tuple.__new__(kind, values[:count])
    if names:
        vars(made).update(zip(names, values[count:], strict=True))
    return made


def _refill(count: int, names: tuple[str, ...], target: Any, *values: Any) -> Any:
    """It goes past the methods of a subclass, which have had their say in the trace."""
    kind: Any = type(target)
    base = base_of(kind)
    if base is list:
        list.__setitem__(target, slice(None), values[:count])
    elif base is dict or base is OrderedDict:
        base.clear(target)
        for key, item in zip(values[: count // 2], values[count // 2 : count], strict=True):
            base.__setitem__(target, key, item)
    if kind.__dictoffset__:
        own = object.__getattribute__(target, "__dict__")
        own.clear()
        own.update(zip(names, values[count:], strict=True))
    return target


def _build(
    templates: list[Any], objects: Sequence[Any], outputs: Sequence[Tensor], made: dict[int, Any]
) -> list[Any]:
    values = []
    for template in templates:
        if (kind := type(template)) is _Kept:
            values.append(template.value)
        elif kind is _Made:
            if id(template) not in made:
                made[id(template)] = template.make(*_build(template.parts, objects, outputs, made))
            values.append(made[id(template)])
        else:
            values.append((objects if kind is _Given else outputs)[template.place])
    return values
