"""A digest of what Python functions do: their code, and all that they close over or call."""

import builtins
import dis
import enum
import functools
import hashlib
import operator
import sys
import types
import uuid
from collections import deque
from collections.abc import Iterator
from typing import Any, final

import torch

from subclass_core._internals import CustomOpDef, Operator, OperatorPacket

# The code of these, and of the standard library, is known by its name: a cache key holds releases.
_PACKAGES = frozenset({"torch", "subclass_core", "funcol", "dtensor"})
_LIBRARIES = _PACKAGES | sys.stdlib_module_names
# Those that read nothing but their arguments, unlike `os` or `random`.
_SELF_CONTAINED = _PACKAGES | {
    *("abc", "builtins", "cmath", "collections", "contextlib", "copy", "dataclasses", "enum"),
    *("functools", "itertools", "math", "operator", "reprlib", "string", "types", "typing"),
    *("_functools", "_operator", "_thread"),
}
_REACHING_OUTSIDE = frozenset({"open", "input", "eval", "exec", "globals", "__import__"})
_READING_ANY_ATTRIBUTE = frozenset({"getattr", "vars", "__dict__", "attrgetter"})

_SPELLED = {
    *(type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range),
    *(slice, torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Tag),
    *(CustomOpDef, types.GenericAlias, types.UnionType, types.GetSetDescriptorType),
    *(types.MemberDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType),
}
_OWNERS = (types.ModuleType, type, type(None))
_PARTS: dict[type, tuple[str, ...]] = {
    types.CodeType: (
        *("co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_exceptiontable"),
        *("co_argcount", "co_kwonlyargcount", "co_flags"),
    ),
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__name__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    type(functools.cache(len)): ("__wrapped__",),
    functools.cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}
_CONTAINERS = (tuple, list, dict, set, frozenset)
_IMMUTABLE = (tuple, frozenset, types.CodeType, types.MethodType, types.BuiltinMethodType)
_MOST_OBJECTS = 2000


@final
class Fingerprint:
    """Tells whether functions still do what they did, for a compiler's cache keys and guards.

    It covers their code and defaults, and follows the variables and attributes that they name,
    through other functions, classes and modules. Where that leads to something whose content it
    cannot read, such as a tensor or a file, the digest is one that no other process has.

    Args:
        *roots: Functions, or any objects that hold some.
    """

    def __init__(self, *roots: Any) -> None:
        self._roots, self._own = roots, uuid.uuid4().hex
        self._walk: _Walk | None = None

    def digest(self) -> str:
        """The digest as of now. While nothing has changed, a call only compares references."""
        if (walk := self._walk) is None or not walk.is_current():
            walk = _Walk(self._roots, frozenset())
            # A name in the last function may reach further attributes of the first object.
            while not walk.mentioned <= walk.names:
                walk = _Walk(self._roots, walk.names | walk.mentioned)
            self._walk = walk
        return walk.digest if walk.is_complete else f"{walk.digest} {self._own}"


@final
class _Walk:
    """One pass over all that `roots` reach, by way of the attributes in `names`."""

    def __init__(self, roots: Any, names: frozenset[str]) -> None:
        self.names, self.is_complete = names, True
        self.mentioned: set[str] = set()
        self._takes_all = not names.isdisjoint(_READING_ANY_ATTRIBUTE)
        self._watched: list[tuple[Any, tuple[Any, ...]]] = []
        text, numbers, pending = [], dict[int, tuple[int, Any]](), deque([roots])
        while pending and len(numbers) < _MOST_OBJECTS:
            value = pending.popleft()
            if (spelling := self._spelling(value)) is not None:
                text.append(spelling)
            elif id(value) in numbers:
                text.append(f"#{numbers[id(value)][0]}")
            else:
                numbers[id(value)] = len(numbers), value
                if isinstance(value, types.CodeType):
                    self._mention(value)
                parts = self._parts(value)
                if _may_change(value):
                    self._watched.append((value, parts))
                text.append(f"{type(value).__name__} of {len(parts)}")
                pending += parts
        self.is_complete &= not pending
        self.digest = hashlib.blake2b(repr(text).encode(), digest_size=16).hexdigest()

    def is_current(self) -> bool:
        for value, before in self._watched:
            now = self._parts(value)
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                return False
        return True

    def _mention(self, code: types.CodeType) -> None:
        self.mentioned.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
        if not _REACHING_OUTSIDE.isdisjoint(code.co_names):
            self.is_complete = False

    def _spelling(self, value: Any) -> str | None:
        """The text that says all that can be known about `value`; None if it has parts."""
        kind: Any = type(value)
        if kind in _SPELLED or isinstance(value, Operator | OperatorPacket):
            return repr(value)
        if isinstance(value, types.ModuleType):
            return self._named(value.__name__, "")
        if isinstance(value, type):
            return self._named(value.__module__, value.__qualname__)
        if kind is types.FunctionType:
            # `__module__` may be copied from another function, and a closure may hold the user's.
            name = f"{value.__qualname__} {value.__code__.co_firstlineno}"
            named = self._named(value.__globals__.get("__name__"), name)
            return None if value.__closure__ else named
        if kind is types.BuiltinFunctionType and isinstance(value.__self__, _OWNERS):
            if named := self._named(value.__module__ or "builtins", value.__qualname__):
                return named
        elif isinstance(value, enum.Enum):
            return self._named(kind.__module__, str(value))
        elif kind.__module__.startswith("subclass_core."):  # What a class keeps in its tables.
            return str(kind.__name__)
        elif kind in _PARTS or (_is_made_in_python(kind) and not isinstance(value, torch.Tensor)):
            return None
        self.is_complete = False
        return f"at {id(value)}"

    def _named(self, module: str | None, name: str) -> str | None:
        if (package := _package(module)) not in _LIBRARIES:
            return None
        self.is_complete &= package in _SELF_CONTAINED
        return f"{module}.{name}"

    def _parts(self, value: Any) -> tuple[Any, ...]:
        """What `value` refers to. The same objects come back until it changes."""
        kind: Any = type(value)
        if kind is types.FunctionType:
            return tuple(self._function_parts(value))
        if kind in _PARTS:
            return tuple(getattr(value, name) for name in _PARTS[kind])
        if kind in _CONTAINERS:
            return _items(value)
        if isinstance(value, types.ModuleType):
            self.is_complete &= "__getattr__" not in vars(value)
            return self._attributes(vars(value), ())
        if isinstance(value, type):
            # Python calls special methods with no mention of their names, and a base class others.
            methods = [name for name, member in vars(value).items() if hasattr(member, "__get__")]
            called = [name for name in methods if name[:2] == "__" or _has_unread_base(value)]
            return (*value.__bases__, *self._attributes(vars(value), called))
        state = {name: getattr(value, name, None) for name in _slots(kind)}
        state.update(getattr(value, "__dict__", {}))
        items = _items(value) if isinstance(value, _CONTAINERS) else ()
        return (kind, *items, *self._attributes(state, state if _has_unread_base(kind) else ()))

    def _function_parts(self, function: types.FunctionType) -> Iterator[Any]:
        code = function.__code__
        for cell in function.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:  # It is not assigned yet.
                yield None
        yield from (function.__defaults__, function.__kwdefaults__)
        if _package(function.__globals__.get("__name__")) in _LIBRARIES:
            yield code.co_qualname
            return
        yield code
        yield from self._attributes(vars(function), ())
        variables, imported = _names_in(code)
        for name in variables:
            yield function.__globals__.get(name, vars(builtins).get(name))
        for name in imported:
            self.is_complete &= _package(name) in _SELF_CONTAINED  # It may not be loaded yet.
            yield from (sys.modules.get(name), sys.modules.get(name.partition(".")[0]))

    def _attributes(self, namespace: Any, always: Any) -> tuple[Any, ...]:
        return tuple(
            part
            for name, value in list(namespace.items())
            if name in self.names or name in always or (self._takes_all and name[:2] != "__")
            for part in (name, value)
        )


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _may_change(value: Any) -> bool:
    if isinstance(value, types.FunctionType):
        return _package(value.__globals__.get("__name__")) not in _LIBRARIES
    parameters = getattr(type(value), "__dataclass_params__", None)
    return not (isinstance(value, _IMMUTABLE) or getattr(parameters, "frozen", False))


def _items(container: Any) -> tuple[Any, ...]:
    if isinstance(container, dict):
        return (*container, *container.values())
    # The order of a set's strings differs between processes.
    return tuple(
        sorted(container, key=repr) if isinstance(container, set | frozenset) else container
    )


@functools.lru_cache(maxsize=1024)
def _has_unread_base(kind: type) -> bool:
    """Whether code that is known only by its name may use any attribute."""
    return any(_package(base.__module__) in _PACKAGES for base in kind.__mro__)


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> list[str]:
    members = [item for base in kind.__mro__ for item in vars(base).items() if item[0][:2] != "__"]
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


@functools.lru_cache(maxsize=1024)
def _is_made_in_python(kind: type) -> bool:
    """Whether an instance has no state but its attributes and items."""
    known = (object, types.SimpleNamespace, *_CONTAINERS)
    return all(
        base in known or not isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        for base in kind.__mro__
    )


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The global variables that `code` and its inner functions read, and what they import."""
    instructions = list(dis.get_instructions(code))
    variables = [i.argval for i in instructions if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    imported = [i.argval for i in instructions if i.opname == "IMPORT_NAME"]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            variables += _names_in(constant)[0]
            imported += _names_in(constant)[1]
    return variables, imported
