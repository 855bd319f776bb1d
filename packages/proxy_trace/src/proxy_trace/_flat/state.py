"""The state around a function that a replay stands in for.

`make_fx` lets a function keep logs and caches, since its graph is asked only for the results. A
replay has to do all that the call would. So here any change is refused, and each entry that the
code names is watched, whether it reads or writes it.
"""

import array
import contextvars
import itertools
import operator
import queue
import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType
from typing import Any, final

from torch import Tensor

from proxy_trace._errors import TraceError
from proxy_trace._graph.builder import GraphBuilder
from proxy_trace._recording.surroundings import Surroundings, packages_in
from proxy_trace._state.guard import StateGuard, changed, is_same_value
from proxy_trace._state.holders import (
    ABSENT,
    LONGEST,
    Attributes,
    Elements,
    Holder,
    Items,
    Randomness,
    Scope,
)
from proxy_trace._state.names import Author, ReadNames, author_of, names_in
from proxy_trace._state.reach import ATOMS, Reach
from proxy_trace._state.selection import Usage

HoldsItems = Callable[[tuple[Any, ...], tuple[Any, ...]], bool]
"""A quick `items_of(containers) == expected`, by identity."""

_OUTSIDE_FUNCTIONS = frozenset({"print", "input", "open"})
_OUTSIDE_NAMES = """
    environ getenv stdout stderr save load read_text read_bytes write_text write_bytes
    Random SystemRandom RandomState default_rng urandom initial_seed storage_offset data_ptr
""".split()  # noqa: SIM905
_OUTSIDE_PACKAGES = {"time", "datetime", "uuid", "secrets"}
_OPAQUE = (
    *(Iterator, bytearray, memoryview, array.array, contextvars.ContextVar, threading.local),
    *(queue.Queue, queue.SimpleQueue, threading.Event),
)


class StateChangedError(TraceError):
    """The function has changed Python state, as many do at their first call only."""


@final
class WholeSurroundings(Surroundings):
    def __init__(self, builder: GraphBuilder, fn: Callable[..., Any], others: list[Any]) -> None:
        super().__init__(builder, fn, {f"argument{i}": other for i, other in enumerate(others)})

    @property
    def reaches(self) -> list[Reach]:
        return [state._reach for state, _ in self._states]

    @property
    def asks_about_gradients(self) -> bool:
        return self._reads_requires_grad

    def refuse_changes(self, other: TraceError | None) -> None:
        """`other` is a refusal from the run, which may be a part of such a change."""
        for state, roots in self._states:
            if (what := _first_change(state._reach, [root for _, root in roots])) is not None:
                raise StateChangedError(
                    other
                    or f"It changes {what}, which a replay would not do. Write to a tensor in "
                    "place, or pass that object as an argument."
                )

    def guard(self, constants: dict[int, Tensor], holds_items: HoldsItems | None) -> "WholeGuard":
        """Call it when the function has returned."""
        usage = Usage(constants, self._ran.keys(), self._is_computed, follows_autograd=False)
        if reason := self._python_draws() or self._unseen_work(usage) or self.draws.refusal():
            raise TraceError(reason)
        for reach in self.reaches:
            _refuse_unseen_state(reach)
            reach.read = ReadNames(reach.used)
            for holder in _holders(reach):
                holder.read_names = None if holder.read_names is None else reach.used
        scopes = [h for r in self.reaches for h in _holders(r) if type(h) is Scope and h.is_foreign]
        return WholeGuard(self._guards(usage), scopes, holds_items)


def _holders(reach: Reach) -> Iterable[Holder]:
    return itertools.chain.from_iterable(reach.holders.values())


def _first_change(reach: Reach, roots: list[Any]) -> str | None:
    if any(name in sys.modules for name in reach.unimported):
        return "`sys.modules`"
    changes = {h: new for h, new in reach.changes().items() if type(h) is not Randomness}
    for holder in reach.held_by(roots, into_ours=False) if changes else ():
        entries = changes.get(holder)
        keys = [
            k
            for k, new in (entries or {}).items()
            if not is_same_value(holder.before.get(k, ABSENT), new)
        ]
        if keys or entries == {}:
            name = keys[0] if holder.is_named and keys else reach.objects[id(holder.owner)][0]
            return f"`{name}`" if name else f"a {type(holder.owner).__name__} that it can reach"
    return None


def _refuse_unseen_state(reach: Reach) -> None:
    """What the user's own code can reach, and whose changes cannot be seen."""
    read = reach.read_by[Author.USER]
    named = [(name, value) for name, value in reach.objects.values() if name in read]
    found = [*read.among(_OUTSIDE_NAMES), *(name for name, value in named if _is_opaque(value))]
    found += packages_in(value for _, value in named) & _OUTSIDE_PACKAGES
    for _, function in reach.instances(FunctionType):
        if author_of(str(function.__globals__.get("__name__"))) is Author.USER:
            names = names_in(function.__code__)
            found += names.globals & _OUTSIDE_FUNCTIONS | names.imports & _OUTSIDE_PACKAGES
    if found:
        raise TraceError(
            f"Its code uses `{min(found)}`, which a replay would neither read nor change. Do that "
            "outside the captured function."
        )


def _is_opaque(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, dict | list | set | deque):
        return len(value) > LONGEST
    is_array = kind.__module__ == "numpy" and kind.__name__ == "ndarray"
    return issubclass(kind, _OPAQUE) or (is_array and value.size > LONGEST)


def items_of(containers: Iterable[Any]) -> tuple[Any, ...]:
    """Each container's items, and then the container itself."""
    items: list[Any] = []
    for container in containers:
        is_dict = isinstance(container, dict)
        items += itertools.chain.from_iterable(dict.items(container)) if is_dict else container
        items.append(container)
    return tuple(items)


@final
class WholeGuard:
    """Tells whether the state is as it was. While nothing at all has changed, that is quick."""

    def __init__(
        self, guards: list[StateGuard], scopes: Sequence[Scope], holds_items: HoldsItems | None
    ) -> None:
        self._guards, self._holds_items = guards, holds_items
        self.modules = [(module, flag) for guard in guards for _, module, flag in guard.modules]
        self._holders = [holder for guard in guards for holder in guard.holders]
        self._objects = [h.owner for h in self._holders if type(h) is Attributes]
        # A library's functions and classes, which a program may replace.
        members = [(scope.space, *entry) for scope in scopes for entry in scope.read().items()]
        self._getters = [space.get for space, _, _ in members]
        self._names = [name for _, name, _ in members]
        self._members = [member for _, _, member in members]
        self._remember()

    def _remember(self) -> None:
        containers, self._slow = [], []
        for holder in self._holders:
            owner = holder.owner
            if type(holder) is Attributes and holder.live() is not None:
                containers.append(holder.own)
            elif type(holder) in (Items, Elements):
                has_order = isinstance(owner, OrderedDict) and len(owner) > 1
                containers += [owner, OrderedDict.keys(owner)] if has_order else [owner]
            else:
                self._slow.append(holder)
        self._containers = tuple(containers)
        self._expected = items_of(containers) if self._holds_items else ()
        self._types = list(map(type, self._objects))

    def check(self) -> None:
        """Raise `TraceError` if an entry has changed."""
        members = list(map(operator.call, self._getters, self._names))
        if not all(map(operator.is_, members, self._members)):
            for name, old, new in zip(self._names, self._members, members, strict=True):
                if old is not new and not (type(old) in ATOMS and is_same_value(old, new)):
                    raise changed(name, old, new)
        is_known = self._holds_items and self._holds_items(self._containers, self._expected)
        is_known = is_known and list(map(type, self._objects)) == self._types
        if is_known and not any(holder.changes() for holder in self._slow):
            return
        for module, training in self.modules:
            if module.training != training:
                raise changed(f"{type(module).__name__}.training", training, not training)
        for guard in self._guards:
            guard.check()
        if self._holds_items and not is_known:
            self._remember()
