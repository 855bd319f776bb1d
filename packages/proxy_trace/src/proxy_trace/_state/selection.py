"""Picks the entries that a traced function may have read."""

import collections
import itertools
from collections.abc import Callable, Collection, Container, Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple, final

from torch import Tensor, nn

from proxy_trace._formulas import SYMBOLIC
from proxy_trace._state.holders import (
    Attributes,
    Autograd,
    Holder,
    Memory,
    Parts,
    Randomness,
)
from proxy_trace._state.reach import ATOMS, Reach, is_ours
from proxy_trace._torch import MODULE_HOOKS, MODULE_REGISTRIES, redispatches

_BOOKKEEPING = {*vars(nn.Module()), "_convention"}


@dataclass
class Usage:
    """What a trace has done with the objects around it."""

    constants: dict[int, Tensor]
    """By id, the tensors that the graph refers to."""
    ran: Collection[int]
    """The ids of the modules that ran."""
    is_computed: Callable[[Tensor], bool]
    """Whether the function made this tensor, and would not find it the same at each call."""
    follows_autograd: bool
    """Whether the operators depend on which tensors require grad, and on their hooks."""


@dataclass
class Watch:
    """The entries of one holder that a graph depends on."""

    holder: Holder
    path: str
    is_named: bool
    is_closed: bool
    """Every entry matters, and so would a new one."""
    keys: set[Any]
    """The entries that matter."""
    names: Container[str]
    """The names under which a new entry would matter."""
    filled: dict[Any, Any] = field(default_factory=dict)
    """The entries that the function fills as a cache, each with the kind of value it put there."""

    def is_filling(self, key: Any, new: Any) -> bool:
        """Whether a call of the function may have put `new` there."""
        if self.is_closed and key not in self.holder.before:
            return kind_of(new) in self.filled.values()
        return key in self.filled and self.filled[key] in (kind_of(new), SYMBOLIC)

    def matters(self, key: Any) -> bool:
        return key in self.keys or (
            key not in self.holder.before and (self.is_closed or key in self.names)
        )

    def label(self, key: Any) -> str:
        if type(self.holder) is Memory or key == "__class__":
            return f"type({self.path})" if key == "__class__" else self.path
        if not self.is_named or not isinstance(key, str):
            return f"{self.path}[{key!r}]" if type(key) in ATOMS else f"{self.path}[...]"
        return f"{self.path}.{key}" if self.path else key


def kind_of(value: Any) -> Any:
    """What the values have in common that the same line of code makes in different calls."""
    if type(value) in ATOMS:
        return type(value), repr(value)
    if type(value) is FunctionType:
        return value.__code__
    if issubclass(type(value), SYMBOLIC):
        return SYMBOLIC
    return Tensor if issubclass(type(value), Tensor) else type(value)


def is_module(holder: Holder) -> bool:
    return type(holder) is Attributes and issubclass(type(holder.owner), nn.Module)


def _is_passed(holder: Holder) -> bool:
    """Whether it is a library's own, and matters only for the functions and modules in it."""
    return holder.is_foreign or (is_ours(holder) and not issubclass(type(holder.owner), Tensor))


class _Step(NamedTuple):
    path: str
    value: Any
    is_read: bool = True
    """If not, the code only writes to it: a container is then a log, whose content is free."""
    module: nn.Module | None = None
    """The one whose parameters, buffers or children these are."""


@final
class Selection:
    """Follows the names that the code reads, from the function on."""

    def __init__(self, reach: Reach, usage: Usage) -> None:
        self._reach, self._usage = reach, usage
        self._seen: set[tuple[Holder, bool]] = set()
        self._involved = dict.fromkeys((*usage.constants, *usage.ran), True)

    def watches(self, roots: list[tuple[str, Any]]) -> Iterator[Watch]:
        for root in roots:
            queue = collections.deque([_Step(*root)])
            while queue:
                step = queue.popleft()
                for holder in self._holders_at(step):
                    if (watch := self._watch(holder, step)) is not None:
                        yield watch
                    queue += self._steps_from(holder, step, watch)

    def _holders_at(self, step: _Step) -> list[Holder]:
        """Those that no earlier step has taken. Only containers can be taken twice."""
        holders = self._reach.holders.get(id(step.value), ())
        new = [h for h in holders if (h, step.is_read or h.is_named) not in self._seen]
        self._seen.update((h, step.is_read or h.is_named) for h in new)
        return new

    def _steps_from(self, holder: Holder, step: _Step, watch: Watch | None) -> Iterator[_Step]:
        if not holder.is_searched or type(holder) is Autograd:
            return
        of_module, is_passed = is_module(holder), _is_passed(holder)
        for key, part in holder.before.items():
            if id(part) not in self._reach.holders or (is_passed and not callable(part)):
                continue
            if watch is None:
                yield _Step(step.path, part, step.is_read or is_passed)
            elif of_module and key in MODULE_REGISTRIES:
                yield _Step(step.path, part, True, step.value)
            elif key in watch.keys or key in self._reach.used:
                is_class = key == "__class__" and isinstance(part, type)  # A class may define it.
                name = part.__name__ if is_class else watch.label(key)
                yield _Step(name, part, key in watch.keys)

    def _watch(self, holder: Holder, step: _Step) -> Watch | None:
        before, read, path, module = holder.before, self._reach.read, step.path, step.module
        if type(holder) in (Parts, Randomness) or _is_passed(holder):
            return None
        if type(holder) is Autograd:
            if not (self._usage.follows_autograd and self._is_involved(holder.owner)):
                return None
            keys = before.keys() - {"grad", "is_leaf"}
            return Watch(holder, path, True, True, keys, ())
        is_small = holder.is_searched or type(holder) is Memory
        if not is_small or not (step.is_read or holder.is_named):
            return None
        if not holder.is_named and (module is None or hasattr(type(module), "__iter__")):
            return Watch(holder, path, module is not None, True, set(before), ())
        names: Container[str] = read if holder.read_names is None else holder.read_names
        if is_ours(holder):  # A tensor of ours, of which only the inner tensors matter.
            names = ()
        elif issubclass(type(holder.owner), Tensor) and redispatches(type(holder.owner)):
            names = before.keys()  # Its operators read them, in code that no name leads to.
        keys = {key for key, value in before.items() if key in names or self._is_involved(value)}
        if is_module(holder):
            keys.update(before.keys() & (*MODULE_HOOKS, *MODULE_REGISTRIES))
            if id(holder.owner) in self._usage.ran:
                # Code can also get at an attribute by a name that it computes.
                keys |= before.keys() - _BOOKKEEPING - self._reach.used | {"training"}
        is_variable = holder.read_names is not None
        return Watch(holder, "" if is_variable else path, True, False, keys, names)

    def _is_involved(self, value: Any) -> bool:
        """Whether it is or holds a constant of the graph, or a module that ran."""
        if id(value) not in self._involved and issubclass(type(value), nn.Module | Tensor):
            self._involved[id(value)] = False
            own = vars(value)
            holders = [own[name] for name in MODULE_REGISTRIES if name in own]
            parts = itertools.chain(own.values(), *(each.values() for each in holders))
            self._involved[id(value)] = any(map(self._is_involved, parts))
        return self._involved.get(id(value), False)
