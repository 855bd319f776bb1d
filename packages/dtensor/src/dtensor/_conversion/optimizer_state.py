"""Cutting whole tensors in an optimizer's state as their parameters are cut.

Loading converts a moment to its parameter's dtype and device, and asks the parameter nothing else.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from dtensor._conversion import boundary
from dtensor._runtime.sharded import Sharded

_watched: weakref.WeakSet[Optimizer] = weakref.WeakSet()


@functools.cache
def watch_optimizers() -> None:
    """An optimizer is first seen at a step, which `set_optimizer_state_dict` starts with."""
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, *arguments: Any) -> None:
    if not is_dynamo_compiling() and optimizer not in _watched:
        _watched.add(optimizer)
        optimizer.register_load_state_dict_post_hook(cut_state)
        cut_state(optimizer)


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
