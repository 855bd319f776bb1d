"""Finds the objects that code can get at, and the holders of each."""

import argparse
import collections
import functools
import importlib.util
import random
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, final

import torch
from torch import Tensor, nn

from proxy_trace._formulas import SYMBOLIC
from proxy_trace._state.holders import (
    LONGEST,
    Attributes,
    Autograd,
    Definition,
    Elements,
    Entries,
    Holder,
    Items,
    Memory,
    Parts,
    Randomness,
    Scope,
    Variable,
)
from proxy_trace._state.names import Author, ReadNames, author_of, names_in
from subclass_core._internals import FakeTensor

Way = tuple[tuple[Holder, Any], ...]
"""The entries through which an object was reached."""

ATOMS = frozenset({str, bytes, int, float, complex, bool, type(None), torch.dtype, torch.device})
CACHED_FUNCTION: Any = type(functools.cache(len))

_NAMESPACES = (
    types.SimpleNamespace,
    argparse.Namespace,
    collections.UserDict,
    collections.UserList,
    weakref.WeakKeyDictionary,
    weakref.WeakValueDictionary,
)
# Operators and graphs lead to all of PyTorch, and a mesh or a group to all of its job.
_CLOSED = (
    "torch._",
    "torch.fx.graph.",
    "torch.fx.node.",
    "torch.distributed.device_mesh.",
    "proxy_trace.",
    "funcol.",
    "dtensor._layout.",
    "dtensor._capture.table.",
)
# Members that run with no mention of their names.
_IMPLICIT = {"forward", "__class__", "__call__", "__getattr__", "__getattribute__", "__setattr__"}
_IMPLICIT |= {"__getitem__", "__setitem__", "__iter__", "__next__", "__len__", "__contains__"}
_IMPLICIT |= {"__enter__", "__exit__", "__torch_function__", "__torch_dispatch__"}


@final
class Reach:
    """A breadth-first search, so that each object has its shortest name.

    Of a class or a Python module it takes only the members that the code found so far names.
    """

    def __init__(self, earlier: "Reach | None" = None) -> None:
        """After an `earlier` search, this one looks only for new data, and reads no code."""
        self._known = earlier.objects if earlier else {}
        self._with_code = earlier is None
        self.objects: dict[int, tuple[str, Any]] = {}
        self.holders: dict[int, list[Holder]] = {}
        self.unimported: list[str] = []
        self.used = set(_IMPLICIT)
        self.read = ReadNames(_IMPLICIT)
        self.read_by = {author: ReadNames() for author in Author}
        self._queue: collections.deque[tuple[Any, Any]] = collections.deque()
        self._scopes: list[Scope] = []

    def search(self, named: Iterable[tuple[Any, Any]]) -> "Reach":
        """Add these values, and what they lead to."""
        self._queue += named
        while self._queue:
            while self._queue:
                name, value = self._queue.popleft()
                is_known = id(value) in self.objects or id(value) in self._known
                if not is_known and type(value) not in ATOMS:
                    self.objects[id(value)] = (name if type(name) is str else "", value)
                    self._visit(name, value)
            used = frozenset(self.used)
            for scope in self._scopes:
                self._add(scope, scope.widen(used))
        return self

    def instances(self, kind: Any) -> Iterator[tuple[str, Any]]:
        # `isinstance` would run a lazy proxy's `__class__`.
        return (pair for pair in self.objects.values() if issubclass(type(pair[1]), kind))

    def changes(self) -> dict[Holder, Entries]:
        """The holders that are not as they were found, with their entries that differ."""
        holders = (holder for each in self.holders.values() for holder in each)
        return {h: new for h in holders if (new := h.changes()) or h.is_reordered()}

    def held_by(
        self, roots: Iterable[Any], *, into_ours: bool = True, into_logs: bool = True
    ) -> dict[Holder, Way]:
        """The holders that `roots` lead to, but for a library's own, and the way to each.

        A log is a variable that its function only writes to.
        """
        pending: collections.deque[tuple[Any, Way]] = collections.deque((x, ()) for x in roots)
        seen, found = set(), {}
        while pending:
            value, way = pending.popleft()
            if id(value) in seen:
                continue
            seen.add(id(value))
            for holder in self.holders.get(id(value), ()):
                is_passed = holder.is_foreign or (not into_ours and is_ours(holder))
                if not is_passed:
                    found[holder] = way
                for key, part in holder.before.items() if holder.is_searched else ():
                    is_open = callable(part) if is_passed else into_logs or not holder.is_log(key)
                    if is_open and id(part) in self.holders:
                        pending.append((part, (*way, (holder, key))))
        return found

    def is_read_outside_torch(self, name: str) -> bool:
        return name in self.read_by[Author.USER] or name in self.read_by[Author.LIBRARY]

    def new_within(self, values: Iterable[Any]) -> "Reach":
        """The objects in `values` that this search has not found."""
        return Reach(self).search(enumerate(values))

    def _visit(self, name: str, value: Any) -> None:
        holders: list[Holder]
        if type(value) in (dict, collections.OrderedDict) and not value:  # A module has a dozen.
            self.holders[id(value)] = [Items(value)]
            return
        if type(value) is types.FunctionType:
            holders = list(self._of_function(value))
        elif issubclass(type(value), type | types.ModuleType):
            holders = list(self._of_namespace(value)) if self._with_code else []
        else:
            holders = list(_holders_of(value))
        self.holders[id(value)] = holders
        for holder in holders:
            if type(holder) is Parts and holder.is_searched:
                self._queue += ((name, part) for part in holder.before.values())
            elif holder.is_searched:
                self._add(holder, holder.before)

    def _add(self, holder: Holder, entries: Entries) -> None:
        if type(holder) is Scope and holder.is_foreign and type(holder.owner) is dict:
            # Through its imports, a library leads to all the others. Its own helpers are enough.
            package = (
                _package(holder.owner.get("__name__")) if holder.read_names is not None else None
            )
            entries = {
                name: value
                for name, value in entries.items()
                if not issubclass(type(value), type | types.ModuleType)
                and (type(value) is not types.FunctionType or _package(value.__module__) == package)
            }
        self._queue += (pair for pair in entries.items() if type(pair[1]) not in ATOMS)

    def _of_function(self, function: types.FunctionType) -> Iterator[Holder]:
        code = function.__code__
        cells = zip(function.__closure__ or (), code.co_freevars, strict=True)
        holders: list[Holder] = [Variable(*pair) for pair in cells]
        author = author_of(str(function.__globals__.get("__name__")))
        if self._with_code and author is not Author.SYSTEM:
            names = names_in(code)
            self.used |= names.used
            self.read.add(names)
            self.read_by[author].add(names)
            if author is not Author.TORCH:
                # Among a library's globals, one that is named like an attribute does no harm.
                named = names.globals if author is Author.USER else names.spelt
                holders.append(Scope(function.__globals__, named))
            for holder in holders:
                holder.read_names = names
            keywords = function.__kwdefaults__ or {}
            holders.append(Parts(function, (*(function.__defaults__ or ()), *keywords.values())))
            if author is Author.USER:
                holders += [Definition(function), Parts(function, self._imported_by(function))]
        for holder in (*holders, Attributes(function, {})):
            holder.is_foreign = author is not Author.USER
            yield holder

    def _imported_by(self, function: types.FunctionType) -> Iterator[types.ModuleType]:
        package = function.__globals__.get("__package__")
        for name in names_in(function.__code__).imports:
            if package or not name.startswith("."):
                name = importlib.util.resolve_name(name, package)
                self.unimported += [name] * (name not in sys.modules)
                yield from filter(None, map(sys.modules.get, {name, _package(name)}))

    def _of_namespace(self, space: Any) -> Iterator[Holder]:
        is_class = isinstance(space, type)
        author = author_of(str(space.__module__ if is_class else vars(space).get("__name__")))
        if author in (Author.USER, Author.LIBRARY) or _has_settings(space):
            scope = Scope(space if is_class else vars(space), frozenset(self.used))
            scope.is_foreign = author is not Author.USER
            self._scopes.append(scope)
            yield scope
        if is_class:
            yield Parts(space, space.__bases__)


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def is_ours(holder: Holder) -> bool:
    """Whether it is an object of these packages, such as a style, which keeps its own caches."""
    kind = type(holder.owner)
    is_open = issubclass(kind, (nn.Module, types.FunctionType, *_NAMESPACES))
    if is_open or type(holder) is not Attributes:
        return False
    return author_of(str(kind.__module__)) is Author.SYSTEM


def _has_settings(space: Any) -> bool:
    """Whether it is a class of PyTorch's whose methods read what a user may set, such as `p`."""
    name = f"{space.__module__}." if isinstance(space, type) else ""
    return name.startswith(("torch.nn.", "torch.optim.", "torch.ao.")) and space is not nn.Module


def _holders_of(value: Any) -> Iterator[Holder]:
    kind: Any = type(value)
    if issubclass(kind, dict):
        yield Items(value)
    elif issubclass(kind, list | set | collections.deque):
        yield Elements(value)
    elif issubclass(kind, tuple | frozenset):
        yield Parts(value, value)
    elif issubclass(kind, FakeTensor):
        return
    elif issubclass(kind, Tensor):
        if not nn.parameter.is_lazy(value) and value.is_leaf:
            yield Autograd(value)
    elif issubclass(kind, (torch.Generator, *python_generator_kinds())):
        if issubclass(kind, random.SystemRandom):  # It has no state.
            return
        yield Randomness(value)
    elif kind.__module__ == "numpy" and kind.__name__ == "ndarray":
        if value.size <= LONGEST and not value.dtype.hasobject:
            yield Memory(value)
    elif parts := _parts_of(value):
        yield Parts(value, parts)
    if (slots := slots_of(kind)) is not None:
        yield Attributes(value, slots)


def _parts_of(value: Any) -> tuple[Any, ...]:
    """What a wrapper of Python's own stands for."""
    kind = type(value)
    if kind is types.MethodType:
        return value.__self__, value.__func__
    if kind is types.BuiltinMethodType:
        return (value.__self__,)
    if issubclass(kind, functools.partial):
        return value.func, value.args, value.keywords
    if kind in (staticmethod, classmethod, CACHED_FUNCTION):
        return (value.__wrapped__,)
    if kind.__module__ == "proxy_trace._convention":  # A graph writes where its function did.
        return tuple(each.holder.owner for each in getattr(value, "assignments", ()))
    if kind is property:
        return value.fget, value.fset
    if kind is functools.cached_property:
        return (value.func,)
    if issubclass(kind, weakref.ref):
        return (value(),)
    return (value.start, value.stop, value.step) if kind is slice else ()


@functools.lru_cache(maxsize=1024)
def slots_of(kind: type) -> dict[str, types.MemberDescriptorType] | None:
    """The slots of a class whose instances are searched, or else None.

    Loggers, threads and the other objects of Python's library lead to all of the process.
    """
    module = f"{kind.__module__}."
    is_standard = _package(module) in sys.stdlib_module_names and author_of(module) is Author.SYSTEM
    is_closed = is_standard or module.startswith(_CLOSED) or issubclass(kind, SYMBOLIC)
    if is_closed and not issubclass(kind, (nn.Module, Tensor, *_NAMESPACES)):
        return None
    members = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return {
        name: member
        for space in members
        for name, member in space.items()
        if type(member) is types.MemberDescriptorType
    }


def python_generator_kinds() -> tuple[type, ...]:
    numpy = sys.modules.get("numpy.random")
    return random.Random, *((numpy.Generator, numpy.RandomState) if numpy else ())


def python_generators() -> list[Any]:
    """Those behind the functions of `random` and `numpy.random`."""
    modules = filter(None, map(sys.modules.get, ("random", "numpy.random")))
    return [module.shuffle.__self__ for module in modules]


def torch_generators() -> list[torch.Generator]:
    """The default ones. CUDA has none before its first use."""
    return [torch.default_generator, *torch.cuda.default_generators]
