"""The private PyTorch names that checkpoints use, with the reason. Written against torch 2.13."""

from typing import Any

import torch
from torch import Tensor, nn

from subclass_core._internals import pytree as pytree

EXTRA_STATE_KEY = "_extra_state"
"""The name of what `get_extra_state` returns, in a module's state dict (1.10+)."""


def uncompiled(model: Any) -> Any:
    """The model inside a wrapper from `torch.compile`, which would show in every name (2.0+)."""
    return getattr(model, "_orig_mod", model) if isinstance(model, nn.Module) else model


def unsaved_buffers(module: nn.Module) -> dict[str, Tensor]:
    """The module's own buffers with `persistent=False`, which nothing public lists (2.0+)."""
    own = module.named_buffers(recurse=False, remove_duplicate=False)
    return {name: buffer for name, buffer in own if name in module._non_persistent_buffers_set}


def meta_double(module: nn.Module) -> nn.Module:
    """A copy with plain meta tensors. `deepcopy` would also copy the weights and hooks (2.0+)."""

    def stand_in(tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    double = object.__new__(type(module))
    vars(double).update(
        vars(module),
        _parameters={name: stand_in(tensor) for name, tensor in module._parameters.items()},
        _buffers={name: stand_in(tensor) for name, tensor in module._buffers.items()},
        _non_persistent_buffers_set=set(module._non_persistent_buffers_set),
        _modules={n: None if m is None else meta_double(m) for n, m in module._modules.items()},
    )
    return double
