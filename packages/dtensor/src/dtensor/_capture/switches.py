"""What a call depends on beside its arguments and its function's state."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

import funcol
from dtensor._layout.mesh import entered_mesh
from dtensor._moves.events import is_heard, is_strict
from dtensor._rng.mode import is_counter_based
from dtensor._runtime.labels import active_ledger
from dtensor._torch import (
    GLOBAL_HOOKS,
    autocast_enabled,
    count_dispatch_modes,
    function_modes,
    is_jit_tracing,
    is_transformed,
)


def _autocast() -> Hashable:
    return autocast_enabled() and tuple(
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        for device in ("cpu", "cuda")
    )


def _devices() -> Hashable:
    gpu = torch.cuda.is_initialized() and torch.cuda.current_device()
    return gpu, *(mode.device for mode in function_modes())


def _kernel_choices() -> Hashable:
    cuda: Any = torch.backends.cuda
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    fused = cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled, cuda.cudnn_sdp_enabled
    return is_deterministic, *(is_enabled() for is_enabled in (*fused, cuda.math_sdp_enabled))


SWITCHES: list[Callable[[], Hashable]] = [
    *(torch.is_grad_enabled, torch.is_inference_mode_enabled, _autocast, _devices, _kernel_choices),
    *(torch.get_default_dtype, torch.get_num_threads, funcol.native_funcol_enabled),
    *(entered_mesh, is_strict, lambda: is_counter_based(None), lambda: active_ledger() is None),
]
"""Their values are a part of each key. A later layer adds its own."""


def is_watched() -> bool:
    """Whether something expects to see each operator or module that the function runs."""
    return bool(
        count_dispatch_modes()
        or is_transformed()
        or is_jit_tracing()
        or is_heard()
        or any(GLOBAL_HOOKS)
        or any(type(mode).__name__ != "DeviceContext" for mode in function_modes())
    )
