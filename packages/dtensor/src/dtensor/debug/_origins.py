"""Who caused an operator: read off the Python stack, and in a backward pass off autograd's node.

Hooks on modules would be shared by all simulated ranks, and would end a module before its own
hooks, which is where styles communicate. The stack is right for those, and for calls that skip the
dispatcher. Autograd numbers its nodes, so each is matched with the stack that made it.
"""

import functools
import inspect
import os
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, Literal, NamedTuple, final

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

import dtensor
import funcol
import subclass_core
from dtensor._conversion import gradients
from dtensor._runtime import plain
from dtensor._tensor import DTensor
from dtensor._torch import (
    BACKWARD_CALL,
    MODULE_CALL,
    gradient_hooks,
    in_backward_pass,
    next_node_number,
    node_number,
    running_node,
    view_base,
)
from dtensor.debug._report import Line
from dtensor.parallel._experts.forward import ExpertForward
from dtensor.parallel._fsdp import module as sharded_module
from dtensor.parallel._fsdp.passes import Pass
from dtensor.parallel._fsdp.unit import Unit
from dtensor.parallel._tensor.forward import LayerForward
from dtensor.parallel._tensor.style import ParallelStyle


def _folder(file: Any) -> str:
    return os.path.join(os.path.dirname(file), "")


_DEBUG = _folder(__file__)
_FUNCOL, _FULLY_SHARD = _folder(funcol.__file__), _folder(sharded_module.__file__)
_OURS = (_folder(dtensor.__file__), _FUNCOL, _folder(subclass_core.__file__))
_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")

_EXPERTS = ExpertForward.forward.__code__
_DISPATCH = DTensor.__torch_dispatch__.__code__
_PREFETCH = Unit.prefetch.__code__
# Their hooks move a gradient for the module that took the tensor, not for the one that made it.
_HOOKS = (plain.__file__, gradients.__file__)

Phase = Literal["forward", "backward", "recomputation"]


@functools.cache
def _is_users(file: str | None) -> bool:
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
    phase: Phase = "forward"

    def at_call_of(self, modules: list[nn.Module]) -> "Origin":
        for depth, (module, inside) in enumerate(self.modules):
            if module in modules:
                outer = tuple((each, count - inside) for each, count in self.modules[depth:])
                return Origin(self.operator, outer, self.lines[inside:])
        return self


@final
class Origins:
    """Follows one rank's calls inside the frame `top`, or all. Make it on that rank's thread."""

    def __init__(self, top: FrameType | None = None) -> None:
        self.called: dict[nn.Module, None] = {}
        outside = (frame for frame in _outwards(top) if _is_users(frame.f_code.co_filename))
        self._top, self._caller = top, () if top is None else (_line(next(outside, top)),)
        self._thread = threading.get_ident()
        # Each thread numbers the nodes that it makes, in order.
        self._next = {self._thread: next_node_number()}
        self._makers: dict[tuple[int, int], Origin] = {}
        # The first use of each tensor that has a hook of ours, and what keeps its key unique.
        self._takers: dict[int, tuple[Origin, object]] = {}
        self._latest: Origin | None = None
        self._ways_down = functools.cache(_ways_down)

    def frames(self) -> Iterator[FrameType]:
        """Innermost first."""
        for frame in _outwards(sys._getframe(1)):
            if frame is self._top:
                return
            yield frame

    def note_operator(self, op: object, operands: Iterable[Any]) -> Origin:
        """Autograd makes a node just before the operator, or the function, that it stands for."""
        origin, thread, now = self.locate(str(op)), threading.get_ident(), next_node_number()
        self._makers.update(((thread, n), origin) for n in range(self._next.get(thread, now), now))
        self._next[thread] = now
        for operand in operands:
            if isinstance(operand, Tensor) and operand.requires_grad:
                base = plain.summing_point(operand)
                # Asking a view for its node may make a new one, which must not happen down here.
                if view_base(base) is None and (hooks := _our_hooks(base.grad_fn, base)):
                    self._takers.setdefault(id(hooks), (origin, hooks))
        return origin

    def locate(self, default: str) -> Origin:
        """The origin of the running call, whose operator is `default` unless it runs in ours."""
        modules: list[tuple[nn.Module, int]] = []
        lines: list[Line] = []
        ours: list[FrameType] = []
        phase: Phase = "backward"
        is_backward, thread = in_backward_pass(), self._thread
        for frame in self.frames():
            code = frame.f_code
            if is_backward and code is BACKWARD_CALL:
                # A device's own thread has no such frame: it runs the nodes of the rank's thread.
                thread = threading.get_ident()
                break
            if code is MODULE_CALL or code is sharded_module.UNIT_CALL:
                module = frame.f_locals[code.co_varnames[0]]
                self.called[module] = None
                if not modules or modules[-1][0] is not module:
                    modules.append((module, len(lines)))
            elif _is_users(code.co_filename):
                lines.append(_line(frame))
            elif not modules and (not lines or code is _DISPATCH) and _is_ours(code.co_filename):
                ours.append(frame)
            elif code.co_filename == checkpoint.__file__:
                phase = "recomputation"
        if is_backward:
            origin = self._in_backward(Origin(default, (*modules,), (*lines,), phase), ours, thread)
        else:
            origin = Origin(_operator(ours) or default, tuple(modules), (*lines, *self._caller))
        early = next((frame for frame in ours if frame.f_code is _PREFETCH), None)
        return origin if early is None else self._on_behalf(origin, locals_of(early)["self"])

    def _on_behalf(self, origin: Origin, unit: Unit) -> Origin:
        """A unit is charged with its collectives also when they are made in another's call."""
        if origin.modules and origin.modules[0][0] in unit.modules:
            return origin
        for depth, (outer, _) in enumerate(origin.modules):
            if way := self._ways_down(outer).get(unit.modules[0]):
                inner = tuple((module, 0) for module in way)
                return origin._replace(modules=inner + origin.modules[depth:])
        return origin._replace(modules=((unit.modules[0], 0),))

    def _in_backward(self, inner: Origin, ours: list[FrameType], thread: int) -> Origin:
        """`inner` has what the backward pass itself has called, as it does to recompute."""
        in_hook = any(frame.f_code.co_filename in _HOOKS for frame in ours)
        forward, operator = self._forward_of(running_node(), thread, in_hook), _operator(ours)
        if inner.modules:
            lines = inner.lines + forward.at_call_of([inner.modules[-1][0]]).lines
            return inner._replace(operator=operator or inner.operator, lines=lines)
        if operator == "fully_shard":
            uses = (x for frame in ours for x in locals_of(frame).values() if type(x) is Pass)
            if (use := next(uses, None)) is not None:
                forward = self._on_behalf(forward.at_call_of(use.unit.modules), use.unit)
        elif not (inner.lines or any(frame.f_code is _DISPATCH for frame in ours)):
            operator = forward.operator
        modules = tuple((module, n + len(inner.lines)) for module, n in forward.modules)
        return Origin(operator or inner.operator, modules, inner.lines + forward.lines, inner.phase)

    def _forward_of(self, node: Any, thread: int, in_hook: bool) -> Origin:
        if node is None:
            return self._latest or Origin("backward", (), self._caller)
        leaf = getattr(node, "variable", None)
        if in_hook or leaf is not None:
            hooks = _our_hooks(node if leaf is None else None, leaf)
            if id(hooks) in self._takers:
                return self._takers[id(hooks)][0]
        if leaf is None:
            self._latest = self._makers.get((thread, node_number(node)))
        # Autograd turns to a leaf as soon as the last of its users is done.
        return self._latest or Origin(node.name(), (), self._caller)


def _ways_down(top: nn.Module) -> dict[nn.Module, tuple[nn.Module, ...]]:
    """For each module inside `top`, the calls that lead to it, innermost first."""
    ways: dict[nn.Module, tuple[nn.Module, ...]] = {top: ()}
    for module in top.modules():
        for child in module.children():
            is_called = type(child).forward is not nn.Module.forward
            ways.setdefault(child, (child,) * is_called + ways[module])
    return ways


def _our_hooks(node: Any, leaf: Any) -> object | None:
    """The table that notes our hooks on `node`, or else on `leaf`. It holds no tensor."""
    if node is not None:
        return node.metadata or None
    hooks = gradient_hooks(leaf)
    return hooks if hooks and any(map(gradients.is_ours, hooks.values())) else None


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13 a frame keeps its `f_locals`, and with them tensors that it has let go."""
    kept = frame.f_locals
    found = dict(kept)
    # A fourth reference is the program's own, from `locals()`.
    is_snapshot = type(kept) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_snapshot and sys.getrefcount(kept) == 3:
        kept.clear()
    return found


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
        if frame.f_code is LayerForward.forward.__code__:
            owner = locals_of(frame)["self"]
            style = owner.prepare.func.__self__
            return f"{type(owner.layer).__name__.lower()} ({type(style).__name__})"
        if frame.f_code is _EXPERTS:
            return "ExpertParallel"
        if frame.f_code is _DISPATCH:
            return str(frame.f_locals["func"])
    for frame in reversed(ours):
        if frame.f_code.co_filename.startswith(_FULLY_SHARD):
            return "fully_shard"
        owner = locals_of(frame).get("self") if "self" in frame.f_code.co_varnames else None
        if isinstance(owner, ParallelStyle):
            return type(owner).__name__
    for frame in reversed(ours):
        if (name := frame.f_code.co_name).isidentifier():
            return f"funcol.{name}" if frame.f_code.co_filename.startswith(_FUNCOL) else name
    return None
