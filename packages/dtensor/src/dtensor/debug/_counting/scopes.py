"""Which module an operator belongs to, in the forward pass and in the backward pass.

Modules are read off the call stack. Global hooks would be shared by all simulated ranks, and would
end a module before its own hooks, which is where styles communicate.
"""

import bisect
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Literal, NamedTuple, final

from torch import nn
from torch.utils import checkpoint

from dtensor._runtime import plain
from dtensor._torch import (
    BACKWARD_CALL,
    MODULE_CALL,
    in_backward_pass,
    next_node_number,
    node_number,
    running_node,
)

Phase = Literal["forward", "backward", "recomputation"]


@final
@dataclass(eq=False, repr=False)
class Scope:
    """A module, as called from one parent. The root stands for all code outside modules."""

    name: str
    """Such as "Llama.layers.0.mlp": the outermost module's class, then the path from it."""
    module: nn.Module | None = None
    parent: "Scope | None" = None
    children: dict[int, "Scope"] = field(default_factory=dict)

    def with_parents(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def with_children(self) -> Iterator["Scope"]:
        yield self
        for child in self.children.values():
            yield from child.with_children()


class Position(NamedTuple):
    scope: Scope
    phase: Phase


@final
class _Timeline:
    """The scopes in which one thread made its autograd nodes, which it numbers in order."""

    def __init__(self, root: Scope) -> None:
        self._starts, self._scopes, self._next = [-1], [root], next_node_number()

    def extend(self, scope: Scope) -> None:
        """Give `scope` the nodes since the last call: autograd makes one before its operator."""
        start, self._next = self._next, next_node_number()
        if start != self._next and scope is not self._scopes[-1]:
            self._starts.append(start)
            self._scopes.append(scope)

    def scope_of(self, number: int) -> Scope:
        return self._scopes[bisect.bisect(self._starts, number) - 1 if number < self._next else 0]


@final
class ModuleTracker:
    """Serves one rank. Make it on that rank's thread, and call `locate` at every operator."""

    def __init__(self) -> None:
        self.root = Scope("Global")
        self._timeline = _Timeline(self.root)
        self._timelines = {threading.get_ident(): self._timeline}
        # Each entry keeps its module alive, so that the id is not used again.
        self._names: dict[int, tuple[str, nn.Module]] = {}
        self._latest: dict[int, Scope] = {}
        self._owners: dict[int, Scope] = {}
        self._consumers: dict[int, Scope] = {}

    def locate(self) -> Position:
        """Where the caller runs. A backward node belongs to the module that made it."""
        if (timeline := self._timelines.get(threading.get_ident())) is None:
            timeline = self._timelines[threading.get_ident()] = _Timeline(self.root)
        is_backward = in_backward_pass()
        modules, namespaces = [], set()
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and not (is_backward and frame.f_code is BACKWARD_CALL):
            if frame.f_code is MODULE_CALL:
                modules.append(frame.f_locals["self"])
            elif is_backward:
                namespaces.add(frame.f_globals.get("__name__"))
            frame = frame.f_back

        scope = self.root
        phase: Phase = "forward"
        if is_backward:
            phase = "recomputation" if checkpoint.__name__ in namespaces else "backward"
            # A device's own thread has no caller: it runs the nodes of the rank's thread.
            made = self._timeline if frame is None else timeline
            scope = self._of_node(running_node(), made, is_input=plain.__name__ in namespaces)
            if modules and id(modules[-1]) in self._latest:
                scope = self._latest[id(modules.pop())]
        for module in reversed(modules):
            scope = self._enter(scope, module)
        timeline.extend(scope)
        return Position(scope, phase)

    def _of_node(self, node: Any, made: _Timeline, *, is_input: bool) -> Scope:
        if node is None:
            return self.root
        # The gradient of a plain input is summed just before the node that made that input, but on
        # behalf of the module that took it.
        if is_input and _key(node) in self._consumers:
            return self._consumers[_key(node)]
        if hasattr(node, "variable"):
            return self._owners.get(id(node.variable), self.root)
        scope = made.scope_of(node_number(node))
        for following, _ in node.next_functions:
            if following is not None:
                self._consumers[_key(following)] = scope
        return scope

    def _enter(self, parent: Scope, module: nn.Module) -> Scope:
        if (scope := parent.children.get(id(module))) is None:
            if id(module) not in self._names:
                self._name(module)
            scope = parent.children[id(module)] = Scope(self._names[id(module)][0], module, parent)
            self._owners.update((id(p), scope) for p in module.parameters(recurse=False))
        self._latest[id(module)] = scope
        return scope

    def _name(self, outermost: nn.Module) -> None:
        for name, module in outermost.named_modules(prefix=type(outermost).__name__):
            self._names.setdefault(id(module), (name, module))


def _key(node: Any) -> int:
    """All leaves have one number, and a node's Python object does not last."""
    return -id(node.variable) if hasattr(node, "variable") else node_number(node)
