"""Giving a model fake CPU tensors for a while, wherever its own lie.

On the meta device, attention would be taken apart, and Transformers would read values.
"""

import functools
from typing import Any, final

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from dtensor._planning.call import map_nested
from dtensor._torch import FakeTensor, FakeTensorMode, Operator, fake_tensor, unrecorded


@final
class Fakes:
    """One fake for each tensor, so that what is tied stays so."""

    def __init__(self) -> None:
        self.mode = FakeTensorMode()
        self._made: dict[int, tuple[Tensor, Tensor]] = {}

    def of(self, tensor: Tensor) -> Tensor:
        """`tensor`, or its fake if it is a dense tensor that has not come from here."""
        is_own = type(tensor) is FakeTensor and tensor.fake_mode is self.mode
        if is_own or tensor.layout != torch.strided or is_lazy(tensor):
            return tensor
        if id(tensor) not in self._made:
            self._made[id(tensor)] = tensor, self.like(tensor).requires_grad_(tensor.requires_grad)
        return self._made[id(tensor)][1]

    def like(self, tensor: Tensor) -> Tensor:
        with unrecorded():
            meta = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"
            )
        return fake_tensor(self.mode, meta)

    def view(self, op: Operator, base: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """What the view operator `op` gives for the fake `base`."""
        geometry, dtype = (base.shape, base.stride(), base.storage_offset()), base.dtype
        with unrecorded():
            meta = torch.empty(2**56, dtype=dtype, device="meta").as_strided(*geometry)
            views = op(meta, *args, **kwargs)
        return map_nested(functools.partial(fake_tensor, self.mode), views)
