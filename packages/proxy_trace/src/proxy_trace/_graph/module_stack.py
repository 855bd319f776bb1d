"""Finds the modules that are running, for `meta["nn_module_stack"]`."""

import sys
from types import FrameType
from typing import Any

from torch import nn

from proxy_trace._errors import TRACING_MODULES
from subclass_core._internals import MODULE_CALL


def running_modules() -> list[nn.Module]:
    """Innermost first. It reads the stack, since hooks would change the path of some modules."""
    modules = []
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") not in TRACING_MODULES:
        if frame.f_code is MODULE_CALL:
            modules.append(frame.f_locals["self"])
        frame = frame.f_back
    return modules


class ModuleStack:
    """Names the running modules."""

    def __init__(self, fn: Any) -> None:
        root = getattr(fn, "__self__", fn)
        self._root = root if isinstance(root, nn.Module) else None
        self._paths: dict[int, tuple[nn.Module, str]] = {}
        self._outsiders: list[type] = []
        if self._root is not None:
            self._name(self._root, "")

    def current(self) -> dict[str, tuple[str, str]]:
        """PyTorch's form: a unique key, then the module's path and class, outermost first."""
        modules = running_modules()
        if self._root is not None:
            modules.append(self._root)
        stack = {}
        for module in reversed(modules):
            cls = type(module)
            if id(module) not in self._paths:
                count = self._outsiders.count(cls)
                self._outsiders.append(cls)
                self._name(module, f"{cls.__name__}_{count}" if count else cls.__name__)
            path = self._paths[id(module)][1]
            stack[f"L__self__{path}"] = (path, f"{cls.__module__}.{cls.__qualname__}")
        return stack

    def _name(self, top: nn.Module, prefix: str) -> None:
        for path, module in top.named_modules(prefix=prefix):
            self._paths.setdefault(id(module), (module, path))
