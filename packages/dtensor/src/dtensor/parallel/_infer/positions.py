"""Answering a model's questions about its positions, which fake tensors cannot.

Rotary embeddings with a variable base compare the last position with a limit.
"""

import functools
from collections.abc import Callable
from typing import Any, final

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dtensor._planning.call import flattened, map_nested
from dtensor._torch import unrecorded, version_of, without_modes

_READS = (Tensor.__bool__, Tensor.__int__, Tensor.__index__, Tensor.item, Tensor.tolist)


@final
class KnownPositions(TorchFunctionMode):
    """Notes how tensors follow from `arange` alone, and computes those whose values are read."""

    def __init__(self) -> None:
        super().__init__()
        self._recipes: dict[int, tuple[Tensor, int, Callable[[], Any]]] = {}

    def _recipe(self, value: Any) -> Callable[[], Any] | None:
        if not isinstance(value, Tensor):
            return lambda: value
        _, version, recipe = self._recipes.get(id(value), (None, None, None))
        return recipe if recipe is not None and version == version_of(value) else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        recipes = map_nested(self._recipe, (args, kwargs))
        has_tensor = any(isinstance(arg, Tensor) for arg in flattened((args, kwargs)))
        if None in flattened(recipes) or not (has_tensor or func is torch.arange):
            return func(*args, **kwargs)

        @functools.cache
        def compute() -> Any:
            positional, named = map_nested(lambda recipe: recipe(), recipes)
            return func(*positional, **named)

        if func in _READS:
            with without_modes(), unrecorded():
                return compute()
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and not result.is_inference():  # Those count no writes.
            self._recipes.setdefault(id(result), (result, version_of(result), compute))
        return result
