"""The tree of modules as they call each other, by which `CommDebugMode` sorts what it counts."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, final

from torch import Tensor, nn

from dtensor._layout.layout import Layout
from dtensor._layout.placement import Placement
from dtensor._tensor import DTensor
from dtensor.debug._origins import Origin, Phase


class Operation(NamedTuple):
    operator: Any
    layouts: tuple[Layout, ...]
    phase: Phase


@final
class Scope:
    """A module, as called from one parent. The root stands for all code outside modules.

    It has the module's own operators and parameters, and the collectives of all that it called.
    Its name is such as "Llama.layers.0.mlp": the outermost module's class, then the path from it.
    """

    def __init__(self, name: str, module: nn.Module | None, parent: "Scope | None") -> None:
        self.name, self.module, self.parent = name, module, parent
        self.children: dict[nn.Module, Scope] = {}
        self.collectives: dict[str, Counter[str]] = {"forward": Counter(), "backward": Counter()}
        self.operations: list[Operation] = []
        self.parameters: dict[str, Tensor] = {}
        self.placements: dict[str, tuple[Placement, ...]] = {}

    def add_operator(self, operator: Any, operands: Sequence[Any], phase: Phase) -> None:
        """Keep the layouts of the DTensors among `operands`, and no tensor."""
        layouts = tuple(tensor._layout for tensor in operands if isinstance(tensor, DTensor))
        self.operations.append(Operation(operator, layouts, phase))

    def read_parameters(self) -> None:
        if self.module is not None:
            self.parameters = dict(self.module.named_parameters(recurse=False))
            named = self.parameters.items()
            self.placements = {name: p.placements for name, p in named if isinstance(p, DTensor)}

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
        self.root = Scope("Global", None, None)
        self._names: dict[nn.Module, str] = {}
        self._latest: dict[nn.Module, Scope] = {}

    def of(self, origin: Origin) -> Scope:
        scope, modules = self.root, [module for module, _ in origin.modules]
        # A module that runs again for a checkpoint has lost the callers that it had.
        if origin.phase != "forward" and modules and modules[-1] in self._latest:
            scope = self._latest[modules.pop()]
        for module in reversed(modules):
            scope = self._enter(scope, module)
        return scope

    def _enter(self, parent: Scope, module: nn.Module) -> Scope:
        if module not in self._names:
            for name, inner in module.named_modules(prefix=type(module).__name__):
                self._names.setdefault(inner, name)
        if module not in parent.children:
            parent.children[module] = Scope(self._names[module], module, parent)
        self._latest[module] = scope = parent.children[module]
        return scope
