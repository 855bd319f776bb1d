"""Who caused a collective: read off the Python stack, and in a backward pass off autograd's node.

The stack needs no hook on any module, and is right for hooks and for calls that skip the
dispatcher. Autograd numbers its nodes, so each is matched with the stack that made it.
"""

import functools
import os
import sys
import sysconfig
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple, final

import torch
from torch import Tensor, nn

import dtensor
import funcol
import subclass_core
from dtensor._conversion import gradients
from dtensor._runtime import plain
from dtensor._tensor import DTensor
from dtensor._torch import (
    BACKWARD_CALL,
    MODULE_CALL,
    Operator,
    next_node_number,
    node_number,
    running_node,
)
from dtensor.debug._report import Line
from dtensor.parallel._fsdp import module as sharded_module
from dtensor.parallel._fsdp.passes import Pass
from dtensor.parallel._tensor.forward import LayerForward
from dtensor.parallel._tensor.style import ParallelStyle


def _folder(file: Any) -> str:
    return os.path.join(os.path.dirname(file), "")


_DEBUG = _folder(os.path.dirname(__file__))
_FUNCOL, _FULLY_SHARD = _folder(funcol.__file__), _folder(sharded_module.__file__)
_OURS = (_folder(dtensor.__file__), _FUNCOL, _folder(subclass_core.__file__))
_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")

_DISPATCH = DTensor.__torch_dispatch__.__code__
_MODULE_CALLS = (MODULE_CALL, sharded_module._call.__code__)
_GRADIENT_HOOKS = (plain.made_plain.__code__, gradients._reduced.__code__)


@functools.cache
def is_users(file: str | None) -> bool:
    """Whether `file` is neither Python's, PyTorch's nor ours. A library of models counts."""
    if file is None or file.startswith((*_OURS, _folder(torch.__file__), "<frozen")):
        return False
    return not file.startswith(_STANDARD) or "-packages" in file


class Origin(NamedTuple):
    operator: str
    modules: tuple[tuple[nn.Module, int], ...]
    """Innermost first, each with the number of `lines` that lie inside its call."""
    lines: tuple[Line, ...]
    """The user's, innermost first."""

    def at_call_of(self, modules: list[nn.Module]) -> "Origin":
        for depth, (module, inside) in enumerate(self.modules):
            if module in modules:
                outer = tuple((each, count - inside) for each, count in self.modules[depth:])
                return Origin(self.operator, outer, self.lines[inside:])
        return self


@final
class Origins:
    """Follows the calls that are made inside the frame `top`."""

    def __init__(self, top: FrameType) -> None:
        self.called: dict[nn.Module, None] = {}
        self._top, self._next = top, next_node_number()
        outside = (frame for frame in _outwards(top) if is_users(frame.f_code.co_filename))
        self._caller = (_line(next(outside, top)),)
        self._by_node: dict[int, Origin] = {}
        self._by_hook: dict[int, tuple[Origin, Tensor | None]] = {}
        self._latest: Origin | None = None

    def frames(self) -> Iterator[FrameType]:
        """Innermost first."""
        for frame in _outwards(sys._getframe(1)):
            if frame is self._top:
                return
            yield frame

    def note_operator(self, op: Operator) -> None:
        """Autograd makes a node just before the operator, or the function, that it stands for."""
        origin = self.locate(str(op))
        numbers = range(self._next, next_node_number())
        self._by_node.update(dict.fromkeys(numbers, origin))
        self._next = numbers.stop

    def note_hook(self, tensor: Tensor, operator: str) -> None:
        leaf = tensor if tensor.grad_fn is None else None
        key = node_number(tensor.grad_fn) if leaf is None else -id(leaf)
        if key not in self._by_hook:
            self._by_hook[key] = self.locate(operator), leaf

    def locate(self, default: str) -> Origin:
        """The origin of the running call, whose operator is `default` unless it runs in ours."""
        modules: list[tuple[nn.Module, int]] = []
        lines: list[Line] = []
        ours: list[FrameType] = []
        for frame in self.frames():
            code = frame.f_code
            if code is BACKWARD_CALL:
                return self._in_backward(Origin(default, tuple(modules), tuple(lines)), ours)
            if code is _MODULE_CALLS[0] or code is _MODULE_CALLS[1]:
                module = frame.f_locals[code.co_varnames[0]]
                self.called[module] = None
                if not modules or modules[-1][0] is not module:
                    modules.append((module, len(lines)))
            elif is_users(code.co_filename):
                lines.append(_line(frame))
            elif not modules and (not lines or code is _DISPATCH) and _is_ours(code.co_filename):
                ours.append(frame)
        return Origin(_operator(ours) or default, tuple(modules), (*lines, *self._caller))

    def _in_backward(self, inner: Origin, ours: list[FrameType]) -> Origin:
        """`inner` has what the backward pass itself has called, as it does to recompute."""
        forward = self._forward_of(running_node(), any(f.f_code in _GRADIENT_HOOKS for f in ours))
        operator = _operator(ours)
        if inner.modules:
            lines = inner.lines + forward.at_call_of([inner.modules[-1][0]]).lines
            return Origin(operator or inner.operator, inner.modules, lines)
        if operator == "fully_shard":
            uses = (x for frame in ours for x in frame.f_locals.values() if type(x) is Pass)
            if (use := next(uses, None)) is not None:
                forward = forward.at_call_of(use.unit.modules)
        elif not (inner.lines or any(frame.f_code is _DISPATCH for frame in ours)):
            operator = forward.operator
        modules = tuple((module, n + len(inner.lines)) for module, n in forward.modules)
        return Origin(operator or inner.operator, modules, inner.lines + forward.lines)

    def _forward_of(self, node: Any, in_hook: bool) -> Origin:
        if node is None:
            return self._latest or Origin("backward", (), self._caller)
        leaf = getattr(node, "variable", None)
        key = node_number(node) if leaf is None else -id(leaf)
        if in_hook and key in self._by_hook:
            return self._by_hook[key][0]
        if leaf is None:
            self._latest = self._by_node.get(key)
        # Autograd turns to a leaf as soon as the last of its users is done.
        return self._latest or Origin(node.name(), (), self._caller)


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _line(frame: FrameType) -> Line:
    return Line(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)


@functools.cache
def _is_ours(file: str) -> bool:
    return file.startswith(_OURS) and not file.startswith(_DEBUG)


def _operator(ours: list[FrameType]) -> str | None:
    """What was asked of these packages, from their frames, innermost first."""
    for frame in reversed(ours):
        if frame.f_code is _DISPATCH:
            return str(frame.f_locals["func"])
    for frame in reversed(ours):
        if frame.f_code.co_filename.startswith(_FULLY_SHARD):
            return "fully_shard"
        owner = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None
        if type(owner) is LayerForward:
            style = owner.prepare.func.__self__  # type: ignore[attr-defined]
            return f"{type(owner.layer).__name__.lower()} ({type(style).__name__})"
        if isinstance(owner, ParallelStyle):
            return type(owner).__name__
    for frame in reversed(ours):
        if (name := frame.f_code.co_name).isidentifier():
            return f"funcol.{name}" if frame.f_code.co_filename.startswith(_FUNCOL) else name
    return None
