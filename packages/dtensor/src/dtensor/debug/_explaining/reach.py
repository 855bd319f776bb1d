"""What a call can get at: its arguments, and what its function refers to."""

import argparse
import collections
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, final

import torch
from torch import Tensor, nn

from dtensor._layout.mesh import DeviceMesh
from dtensor.debug._explaining.origins import is_users

# A longer container is taken for a data set, and is not searched.
_LONGEST = 20_000
_ATOMS = (str, bytes, int, float, bool, type(None), torch.dtype, torch.device)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, collections.UserDict)


class Holder(NamedTuple):
    """A dictionary, a list or a closure's cell, in which a tensor can be replaced."""

    container: Any
    is_state: bool
    """Whether it belongs to an argument, a module or an optimizer."""
    names: Sequence[str] | None = None
    """Of a dictionary of globals, the keys that the function uses."""


@final
class Reach:
    """A breadth-first search, so that each module has its shortest name."""

    def __init__(self, fn: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> None:
        self.modules: dict[nn.Module, str] = {}
        self.tensors: list[Tensor] = []
        self.meshes: list[DeviceMesh] = []
        self.holders: list[Holder] = []
        given = [(fn, "", False), *((x, "", True) for x in args)]
        self._queue = collections.deque(given + [(x, name, True) for name, x in kwargs.items()])
        seen: dict[int, Any] = {}
        while self._queue:
            value, name, is_state = self._queue.popleft()
            if id(value) not in seen:
                seen[id(value)] = value
                self._visit(value, name, is_state)

    def _add(self, named: Iterable[tuple[Any, Any]], is_state: bool) -> None:
        self._queue += (
            (value, name if type(name) is str else "", is_state)
            for name, value in named
            if type(value) not in _ATOMS
        )

    def _visit(self, value: Any, name: str, is_state: bool) -> None:
        kind = type(value)  # `isinstance` would run a lazy proxy's `__class__`.
        if issubclass(kind, Tensor):
            self.tensors.append(value)
        elif kind is DeviceMesh:
            self.meshes.append(value)
        elif issubclass(kind, dict | list | tuple):
            if len(value) <= _LONGEST:
                self._visit_container(value, is_state)
        elif kind is types.FunctionType:
            self._visit_function(value)
        elif kind is types.MethodType:
            self._add([(name, value.__self__), ("", value.__func__)], is_state)
        elif kind is types.BuiltinMethodType:
            self._add([(name, value.__self__)], is_state)
        elif kind is functools.partial:
            self._add(enumerate((value.func, value.args, value.keywords)), is_state)
        elif issubclass(kind, nn.Module):
            self.modules[value] = name
            self._visit_container(vars(value), True)
        elif issubclass(kind, _NAMESPACES) or _may_hold_tensors(kind):
            is_state = is_state or issubclass(kind, torch.optim.Optimizer)
            self._visit_container(getattr(value, "__dict__", ()), is_state)

    def _visit_container(self, container: Any, is_state: bool) -> None:
        if not isinstance(container, tuple):
            self.holders.append(Holder(container, is_state))
        self._add(
            container.items() if isinstance(container, dict) else enumerate(container), is_state
        )

    def _visit_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                self._add([(name, cell.cell_contents)], False)
            except ValueError:  # The variable has no value yet.
                continue
            self.holders.append(Holder(cell, False))
        if not is_users(code.co_filename):
            return
        self._add(enumerate((function.__defaults__, function.__kwdefaults__)), False)
        used = list(dict.fromkeys(_names_in(code)))
        imported = (function.__globals__.get(name) for name in used)
        scopes = [vars(x) for x in imported if isinstance(x, types.ModuleType)]
        for scope in (function.__globals__, *(s for s in scopes if is_users(s.get("__file__")))):
            names = [name for name in used if name in scope]
            self.holders.append(Holder(scope, False, names))
            self._add(((name, scope[name]) for name in names), False)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _may_hold_tensors(kind: type) -> bool:
    """Loggers, threads and the like lead to all of the process, and operators to all of PyTorch."""
    module = str(kind.__module__)
    return not (
        issubclass(kind, type | types.ModuleType)
        or module.partition(".")[0] in (*sys.stdlib_module_names, "funcol")
        or module.startswith(("torch._", "torch.distributed.device_mesh", "dtensor._layout"))
    )
