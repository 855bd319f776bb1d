"""What a trace assumed beside its arguments: PyTorch's switches, and the state around it."""

import uuid
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from proxy_trace._errors import TraceError
from proxy_trace._specs import mismatch
from proxy_trace._state.guard import StateGuard, changed
from subclass_core import skip_dynamo
from subclass_core._internals import unrecorded

# A pickle names a module by a token, since the module itself may be large or unpicklable.
_PICKLED: weakref.WeakValueDictionary[str, nn.Module] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Flag:
    """The `training` flag of a module, for as long as that module lives."""

    label: str
    training: bool
    module: weakref.ref[nn.Module] | None
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def target(self) -> nn.Module | None:
        return None if self.module is None else self.module()

    def for_copy(self, memo: dict[int, Any]) -> "Flag":
        """It follows a module that is copied along with the graph."""
        copy = memo.get(id(self.target()))
        return self if copy is None else Flag(self.label, self.training, weakref.ref(copy))

    def __reduce__(self) -> tuple[Any, ...]:
        if (module := self.target()) is not None:
            _PICKLED[self.token] = module
        return loaded_flag, (self.label, self.training, self.token)


def loaded_flag(label: str, training: bool, token: str) -> Flag:
    module = _PICKLED.get(token)
    return Flag(label, training, None if module is None else weakref.ref(module), token)


@dataclass(frozen=True)
class Conditions:
    """What must hold at a call. None stands for something that the graph does not depend on."""

    refusal: str | None
    """Why no call would be right, though the graph shows one run of the function."""
    autocast: dict[str, torch.dtype | None]
    """For each device type in the graph, the dtype of autocast if it was on."""
    default_dtype: torch.dtype
    grad_enabled: bool | None
    requires_grad: tuple[bool, ...] | None
    """Of each leaf of the arguments."""
    training: bool | None
    """The graph module's own flag."""
    flags: tuple[Flag, ...]
    guards: tuple[StateGuard, ...]

    def for_copy(self, memo: dict[int, Any]) -> "Conditions":
        return replace(self, flags=tuple(flag.for_copy(memo) for flag in self.flags), guards=())

    @skip_dynamo
    def check(self, graph: nn.Module, paths: Sequence[str], leaves: Sequence[Any]) -> None:
        if self.refusal is not None:
            raise TraceError(self.refusal)
        for flag in self.flags:
            if (module := flag.target()) is not None and module.training != flag.training:
                raise changed(flag.label, flag.training, module.training)
        if self.training not in (None, graph.training):
            raise TraceError(
                f"The graph was traced in {'training' if self.training else 'evaluation'} mode, "
                "and train() or eval() cannot change its operators. Trace the model once in each "
                "mode."
            )
        for device, traced in self.autocast.items():
            if (dtype := autocast_dtype(device)) not in (None, traced):
                raise TraceError(
                    f"The graph is called under {dtype} autocast, but was traced "
                    f"{f'under {traced} autocast' if traced else 'without it'}. It holds only the "
                    "casts of its trace: trace again under this autocast."
                )
        if torch.get_default_dtype() != self.default_dtype:
            raise changed(
                "torch.get_default_dtype()", self.default_dtype, torch.get_default_dtype()
            )
        if self.grad_enabled not in (None, torch.is_grad_enabled()):
            raise changed("torch.is_grad_enabled()", self.grad_enabled, not self.grad_enabled)
        with unrecorded():
            for path, leaf, wanted in zip(paths, leaves, self.requires_grad or (), strict=False):
                if isinstance(leaf, torch.Tensor) and leaf.requires_grad != wanted:
                    raise mismatch(path, "requires_grad", wanted, not wanted)
            for guard in self.guards:
                guard.check()

    def without_recasting(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """`run`, with autocast off where the graph has its casts, and lacks some on purpose."""
        if not (devices := [device for device, dtype in self.autocast.items() if dtype]):
            return run

        def uncast(*flat: Any) -> Any:
            with ExitStack() as stack:
                for device in devices:
                    stack.enter_context(torch.autocast(device, enabled=False))
                return run(*flat)

        return uncast


def autocast_dtype(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
