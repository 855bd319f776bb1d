"""Cutting whole tensors in an optimizer's state as their parameters are cut.

Loading converts a moment to its parameter's dtype and device, and asks the parameter nothing else.
"""

import functools
import threading
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from dtensor._conversion import boundary
from dtensor._conversion.boxes import is_held_packed
from dtensor._moves.packed import unpacked
from dtensor._runtime.sharded import Sharded

_MOMENTS = {"exp_avg": True, "exp_avg_sq": False, "max_exp_avg_sq": False}  # Whether it is signed.
_watched: weakref.WeakSet[Optimizer] = weakref.WeakSet()


class _Step(threading.local):
    is_running = False


_step = _Step()


@functools.cache
def watch_optimizers() -> None:
    """An optimizer is first seen at a step, which `set_optimizer_state_dict` starts with."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def is_stepping() -> bool:
    """Whether an optimizer is updating parameters, outside its closure."""
    return _step.is_running and not torch.is_grad_enabled()


def _after_step(*arguments: Any) -> None:
    if not is_dynamo_compiling():
        _step.is_running = False


def _before_step(optimizer: Optimizer, *arguments: Any) -> None:
    if is_dynamo_compiling():
        return
    _step.is_running = True
    if optimizer not in _watched:
        _watched.add(optimizer)
        optimizer.register_load_state_dict_post_hook(cut_state)
        if hasattr(optimizer, "_new_buffer"):
            _keep_packed_moments_sharded(optimizer)
        cut_state(optimizer)


def _keep_packed_moments_sharded(optimizer: Any) -> None:
    """torchao's low-bit optimizers make a moment for a part only for PyTorch's own DTensor."""
    make, loaded = weakref.WeakMethod(optimizer._new_buffer), list(optimizer.state)

    def new_moment(parameter: Tensor, signed: bool) -> Any:
        made: Any = make()
        if not isinstance(parameter, Sharded):
            return made(parameter, signed)
        return parameter._wrap(made(unpacked(parameter._local_tensor), signed), parameter._layout)

    def pack_loaded(optimizer: Optimizer, *arguments: Any) -> None:
        """A checkpoint has plain values. Packed before the step, they would be rounded twice."""
        while loaded:
            state = optimizer.state[parameter := loaded.pop()]
            for name in state.keys() & _MOMENTS.keys():
                if not is_held_packed(state[name]):
                    state[name] = new_moment(parameter, _MOMENTS[name]).copy_(state[name])

    optimizer._new_buffer = new_moment
    optimizer.register_load_state_dict_post_hook(lambda optimizer: loaded.extend(optimizer.state))
    optimizer.register_step_post_hook(pack_loaded)


def cut_state(optimizer: Optimizer) -> None:
    for parameter, state in optimizer.state.items():
        cut_moments(parameter, state)


def cut_moments(parameter: Tensor, state: Any) -> None:
    if isinstance(parameter, Sharded) and parameter.ndim and isinstance(state, dict):
        for name, value in state.items():
            if type(value) is Tensor and value.shape == parameter.shape:
                state[name] = cut_like(parameter, value)


def cut_like(held: Sharded, whole: Tensor) -> Any:
    """`whole`, which counts as replicated if it is plain, lying as `held` does. Nothing is sent."""
    with torch.no_grad():
        if not (isinstance(whole, Sharded) or whole.is_meta):
            whole = whole.to(held._layout.mesh.device_type)
        return boundary.like_gradient_of(held._layout, whole.detach())
