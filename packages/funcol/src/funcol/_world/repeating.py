"""When the engine may repeat a call by itself: see `engine/repeat.cpp`.

For a small message, the Python between a public function and the engine would take several times
as long as the collective. The conditions here are those under which that Python does nothing but
find the call and allocate its result. They include all of `can_skip_dispatcher`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from funcol import _torch
from funcol._backend import switch
from funcol._transports.gpu import watch
from subclass_core import _internals

# Namespaces, a variable in each, and the value that it must have.
_SETTINGS: tuple[tuple[dict[str, Any], str, object], ...] = (
    (vars(switch), "current", "native"),
    (vars(_torch.profiler_state), "_is_profiler_enabled", False),
    (vars(_torch.forward_ad_state), "_current_level", -1),
    (vars(watch), "watches", []),
)
# Functions that must return nothing true: of no argument, and of the tensor.
_LISTENERS = (
    _internals.count_dispatch_modes,
    _internals.function_mode_enabled,
    _internals.transforms_active,
    _torch.jit_tracing,
)
# The engine declines all complex tensors, so it need not ask `is_conj`.
_MARKS = (_torch.is_functional_tensor, Tensor.is_neg, _torch.is_zero_tensor)


def never_repeat(request: Any, tensor: Tensor) -> None:
    return None


def conditions_for(group: Any) -> tuple[object, ...]:
    """Return the last arguments of `Channel.repeater`."""
    exchange = getattr(Tensor, "__dlpack_c_exchange_api__", None)
    settings = (*_SETTINGS, (vars(group), "backend", "native"))
    described = exchange, torch.strided, torch.is_grad_enabled, (Tensor, Parameter)
    return group.audit and vars(group.audit), group.settle, *described, settings, _LISTENERS, _MARKS
