"""Takes a wrapper subclass apart into its inner tensors, and puts one together again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch

from proxy_trace._errors import TraceError
from proxy_trace._objects import attributes_of, tensors_within
from proxy_trace._torch import pytree
from subclass_core import make_shell

_PARAMETER_MARK = "_is_param"


@dataclass(frozen=True)
class Shell:
    """All of a wrapper but its inner tensors."""

    cls: Any
    names: tuple[str, ...]
    metadata: Any
    size: tuple[int, ...]
    stride: tuple[int, ...]
    storage_offset: int
    dtype: torch.dtype
    device: torch.device

    def fill(self, inner: Sequence[torch.Tensor]) -> torch.Tensor:
        if _flattens(self.cls):
            tensors = dict(zip(self.names, inner, strict=True))
            size = torch.Size(self.size)
            unflatten = self.cls.__tensor_unflatten__
            return cast(torch.Tensor, unflatten(tensors, self.metadata, size, self.stride))
        structure, leaves = self.metadata
        remaining = iter(inner)
        leaves = [next(remaining) if leaf is torch.Tensor else leaf for leaf in leaves]
        geometry = (self.size, self.stride, self.storage_offset)
        wrapper: torch.Tensor = make_shell(
            self.cls, *geometry, dtype=self.dtype, device=self.device
        )
        for name, value in pytree.tree_unflatten(leaves, structure).items():
            setattr(wrapper, name, value)
        return wrapper


def take_apart(wrapper: Any) -> tuple[Shell, list[torch.Tensor]]:
    """Use the flatten protocol, or else look for tensors among the wrapper's attributes."""
    cls = type(wrapper)
    if _flattens(cls):
        names, metadata = wrapper.__tensor_flatten__()
        inner = [getattr(wrapper, name) for name in names]
    else:
        attributes = dict(sorted(attributes_of(wrapper).items()))
        attributes.pop(_PARAMETER_MARK, None)
        leaves, structure = pytree.tree_flatten(attributes)
        inner = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        names = [f"inner{index}" for index in range(len(inner))]
        others = [torch.Tensor if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        metadata = (structure, others)
        if not inner or tensors_within(others):
            raise TraceError(
                f"The tracer cannot find the data of a {cls.__name__}, so the graph would keep "
                "the example's. Hold it in attributes that are tensors, or containers of them, "
                "as a subclass of subclass_core.WrapperTensor does."
            )
    geometry = (tuple(wrapper.size()), wrapper.stride(), wrapper.storage_offset())
    return Shell(cls, tuple(names), metadata, *geometry, wrapper.dtype, wrapper.device), inner


def _flattens(cls: type) -> bool:
    return hasattr(cls, "__tensor_flatten__") and hasattr(cls, "__tensor_unflatten__")
