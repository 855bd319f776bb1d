"""The tree of modules as they call each other, by which `CommDebugMode` sorts what it counts."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import final

from torch import nn

from dtensor.debug._origins import Origin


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


@final
class Scopes:
    """The tree, which grows as modules are called."""

    def __init__(self) -> None:
        self.root = Scope("Global")
        # Each entry keeps its module alive, so that the id is not used again.
        self._names: dict[int, tuple[str, nn.Module]] = {}
        self._latest: dict[int, Scope] = {}

    def of(self, origin: Origin) -> Scope:
        scope, modules = self.root, [module for module, _ in origin.modules]
        # A module that runs again for a checkpoint has lost the callers that it had.
        if origin.phase != "forward" and modules and id(modules[-1]) in self._latest:
            scope = self._latest[id(modules.pop())]
        for module in reversed(modules):
            scope = self._enter(scope, module)
        return scope

    def _enter(self, parent: Scope, module: nn.Module) -> Scope:
        if (scope := parent.children.get(id(module))) is None:
            if id(module) not in self._names:
                self._name(module)
            scope = parent.children[id(module)] = Scope(self._names[id(module)][0], module, parent)
        self._latest[id(module)] = scope
        return scope

    def _name(self, outermost: nn.Module) -> None:
        for name, module in outermost.named_modules(prefix=type(outermost).__name__):
            self._names.setdefault(id(module), (name, module))
