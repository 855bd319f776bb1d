"""Takes a wrapper subclass apart into its inner tensors, and puts one together again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch

from proxy_trace._errors import TraceError
from proxy_trace._formulas import SYMBOLIC
from proxy_trace._objects import attributes_of, tensors_within
from subclass_core import make_shell
from subclass_core._internals import pytree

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
    computed: tuple[int, ...] = ()
    """The leaves of the geometry and the metadata that the graph computes."""

    def without_symbols(self) -> tuple["Shell", list[Any]]:
        """A shell with gaps for its symbolic numbers, and those numbers."""
        leaves, structure = self._leaves()
        gaps = tuple(index for index, leaf in enumerate(leaves) if isinstance(leaf, SYMBOLIC))
        if not gaps:
            return self, []
        kept = [None if index in gaps else leaf for index, leaf in enumerate(leaves)]
        return self._with_leaves(kept, structure, gaps), [leaves[index] for index in gaps]

    def with_numbers(self, numbers: Iterator[Any]) -> "Shell":
        if not self.computed:
            return self
        leaves, structure = self._leaves()
        for index in self.computed:
            leaves[index] = next(numbers)
        return self._with_leaves(leaves, structure, ())

    def _leaves(self) -> tuple[list[Any], pytree.TreeSpec]:
        return pytree.tree_flatten((self.size, self.stride, self.storage_offset, self.metadata))

    def _with_leaves(
        self, leaves: list[Any], structure: pytree.TreeSpec, computed: tuple[int, ...]
    ) -> "Shell":
        size, stride, offset, metadata = pytree.tree_unflatten(leaves, structure)
        geometry = {"size": size, "stride": stride, "storage_offset": offset}
        return replace(self, **geometry, metadata=metadata, computed=computed)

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
