"""Fake tensors in the place of a call's own, for as long as a prediction runs."""

from typing import Any, final

import torch
from torch import Tensor, nn

from dtensor._api.substitution import substituted
from dtensor._layout.launch import is_present
from dtensor._tensor import DTensor
from dtensor._torch import FakeTensor, attach_gradient_hooks, gradient_hooks, without_modes
from dtensor.debug._torch import copy_accumulation_hooks


@final
class StandIns:
    """One fake tensor of `mode` for each tensor, so that what was tied stays tied.

    Meta tensors become fakes of `device_type`: kernels and models choose their way by the device.
    """

    def __init__(self, mode: Any, device_type: str) -> None:
        self.mode, self.device_type = mode, device_type
        self._made: dict[int, tuple[Tensor, Tensor]] = {}

    def owns(self, tensor: Tensor) -> bool:
        local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
        return isinstance(local, FakeTensor) and local.fake_mode is self.mode

    def of(self, value: Any) -> Any:
        """`value`, or a copy of it with stand-ins if it is a tensor or cannot be written to."""
        return substituted(self._of_tensor, value)

    def hand_over(self) -> list[tuple[Tensor, Tensor]]:
        """Each tensor so far with its stand-in, which from now on only the program keeps alive."""
        made, self._made = self._made, {}
        return list(made.values())

    def _of_tensor(self, tensor: Tensor) -> Tensor:
        if self.owns(tensor) or nn.parameter.is_lazy(tensor):
            return tensor
        if id(tensor) not in self._made:
            self._made[id(tensor)] = tensor, self._leaf_like(tensor)
        return self._made[id(tensor)][1]

    def _leaf_like(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, DTensor):
            fake: Tensor = DTensor._wrap(self.like(tensor._local_tensor), tensor._layout)
        else:
            fake = self.like(tensor)
        if isinstance(tensor, nn.Parameter):
            fake = nn.Parameter(fake, tensor.requires_grad)
        fake.requires_grad_(tensor.requires_grad)
        if tensor.is_leaf and tensor.requires_grad:
            attach_gradient_hooks(fake, gradient_hooks(tensor) or {})
            copy_accumulation_hooks(tensor, fake)
            fake.grad = self.of(tensor.grad)
        if isinstance(tensor, nn.Parameter) and not isinstance(tensor, FakeTensor | DTensor):
            vars(fake).update(vars(tensor))
        return fake

    def like(self, plain: Tensor) -> Tensor:
        """A fake tensor with no history. A number keeps its value, as an optimizer's step must."""
        is_placed = not plain.is_meta and is_present(plain.device.type)
        device = plain.device if is_placed else self.device_type
        if type(plain) is Tensor and plain.ndim == 0 and plain.is_cpu:
            with without_modes():
                number = plain.item()
            return torch.tensor(number, dtype=plain.dtype, device=device)
        if plain.layout != torch.strided:
            return self.mode.from_tensor(plain).detach()  # type: ignore[no-any-return]
        return torch.empty_strided(plain.shape, plain.stride(), dtype=plain.dtype, device=device)
