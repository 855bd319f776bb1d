"""Giving a model fake CPU tensors for a while, wherever its own lie.

On the meta device, attention would be taken apart, and Transformers would read values.
"""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any, final

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dtensor._torch import fake_tensor, new_fake_mode


@final
class Fakes:
    """One fake for each tensor, so that what is tied stays so."""

    def __init__(self, model: nn.Module) -> None:
        self._mode = new_fake_mode()
        self._made: dict[int, tuple[Tensor, Tensor]] = {}
        self.holders: list[dict[str, Any]] = [
            holder
            for module in model.modules()
            for holder in (vars(module), module._parameters, module._buffers)
        ]

    def of(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._made:
            meta = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"
            )
            fake = fake_tensor(self._mode, meta).requires_grad_(tensor.requires_grad)
            self._made[id(tensor)] = tensor, fake
        return self._made[id(tensor)][1]

    def copied(self, value: Any) -> Any:
        """A deep copy that holds fakes; or `value` itself, if it cannot be copied."""
        try:
            with _CopyingTo(self):
                return copy.deepcopy(value)
        except Exception:
            return value

    def replace(self, tensors: Sequence[Tensor], stand_ins: Sequence[Tensor]) -> None:
        """Give the model these `stand_ins`, and fakes of its other tensors."""
        given = dict(zip(map(id, tensors), stand_ins, strict=True))
        for holder in self.holders:
            for name, value in holder.items():
                if id(value) in given:
                    holder[name] = given[id(value)]
                elif isinstance(value, Tensor):
                    holder[name] = self.of(value)
                elif type(value) in (list, dict) and name not in ("_parameters", "_buffers"):
                    holder[name] = copy.copy(value)  # It may be a cache, which would keep fakes.


@final
class _CopyingTo(TorchFunctionMode):
    def __init__(self, fakes: Fakes) -> None:
        super().__init__()
        self._fakes = fakes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return self._fakes.of(args[0])
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def faked(model: nn.Module) -> Iterator[Fakes]:
    """Afterwards every attribute of every module is what it was."""
    fakes = Fakes(model)
    before = [dict(holder) for holder in fakes.holders]
    try:
        yield fakes
    finally:
        for holder, items in zip(fakes.holders, before, strict=True):
            holder.clear()
            holder.update(items)
