"""Recognising a function of PyTorch's on the stack, where it gives a subclass no hook.

Not finding it means that it has not called only if this release still has it. Otherwise the
feature that depends on it is refused. Nothing is imported or checked before that feature's use.
"""

import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType
from typing import Any, final

import torch

from subclass_core._errors import SubclassError


@final
@dataclass(eq=False)
class Caller:
    """A function of PyTorch's, and all that we assume of it.

    Attributes:
        feature: What would go wrong without it, as the subject of the refusal.
        packages: How the names of the modules start that hold it and the code around it.
        name: The last parts of its qualified name.
        reads: Its local variables that we use.
        calls: The global or attribute through which it reaches our code.
        is_sole: Whether nothing else in `packages` calls that code, so that what does is refused.
    """

    feature: str
    packages: str | tuple[str, ...]
    name: str
    reads: tuple[str, ...] = ()
    calls: str | None = None
    is_sole: bool = False
    _is_verified = False

    def find(self, depth: int = sys.maxsize) -> FrameType | None:
        """Its innermost frame, among the `depth` frames that lead to the caller of this method."""
        frame, is_near = sys._getframe(1).f_back, False
        while frame is not None and depth:
            code = frame.f_code
            if self.name in code.co_qualname and self._is_named(code):
                if not (self._is_verified or self._has_variables(code)):
                    raise self._refusal()
                self._is_verified = True
                return frame
            if (self.is_sole or not self._is_verified) and code is not MODULE_CALL:
                is_near |= str(frame.f_globals.get("__name__")).startswith(self.packages)
            frame, depth = frame.f_back, depth - 1
        if is_near:
            if self.is_sole:
                raise self._refusal()
            self.verify()
        return None

    def read(self, depth: int) -> list[Any] | None:
        """The values of `reads` in the frame that `find` would give. One with none yet is None."""
        frame = self.find(depth + 1)
        return None if frame is None else list(map(frame.f_locals.get, self.reads))

    def verify(self) -> None:
        """Refuse the feature unless the loaded modules of `packages` define such a function."""
        if not self._is_verified:
            if not any(map(self._matches, _code_in(self.packages))):
                raise self._refusal()
            self._is_verified = True

    def _is_named(self, code: CodeType) -> bool:
        return f".{code.co_qualname}".endswith(f".{self.name}")

    def _matches(self, code: CodeType) -> bool:
        reaches_us = self.calls is None or self.calls in code.co_names
        return self._is_named(code) and reaches_us and self._has_variables(code)

    def _has_variables(self, code: CodeType) -> bool:
        return set(self.reads) <= {*code.co_varnames, *code.co_cellvars, *code.co_freevars}

    def _refusal(self) -> SubclassError:
        return SubclassError(
            f"{self.feature} is not supported on torch {torch.__version__}. Shardwise has to "
            f"recognise PyTorch's `{self.name}` for it, which this release has renamed or changed. "
            "Upgrade Shardwise, or install a release of torch from 2.11 to 2.14."
        )


# The code of the frame that runs a module's hooks and `forward` (2.0+). It may lead to anything.
MODULE_CALL = torch.nn.Module._call_impl.__code__


def _code_in(packages: str | tuple[str, ...]) -> Iterator[CodeType]:
    """The code of the functions and methods of these modules, and all that is defined inside."""
    modules = [module for name, module in sys.modules.copy().items() if name.startswith(packages)]
    values = [value for module in modules if module for value in list(vars(module).values())]
    # `isinstance` would run a lazy proxy's `__class__`.
    values += [item for cls in values if issubclass(type(cls), type) for item in vars(cls).values()]
    functions = [v for v in values if type(v) in (FunctionType, staticmethod, classmethod)]
    pending = [getattr(inspect.unwrap(function), "__code__", None) for function in functions]
    while pending:
        if type(code := pending.pop()) is CodeType:
            yield code
            pending += code.co_consts
