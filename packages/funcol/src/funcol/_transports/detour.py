"""Tensors that must go by way of another device."""

from typing import final

import torch
from torch import Tensor

from funcol._calls import Call
from funcol._transports.interface import Finish, Transport


@final
class Detour(Transport):
    def __init__(self, transport: Transport, device: torch.device | str) -> None:
        self._transport, self._device = transport, device

    def run(self, call: Call, tensor: Tensor) -> Tensor:
        return self._transport.run(call, tensor.to(self._device)).to(tensor.device)

    def start(self, call: Call, tensor: Tensor) -> Finish:
        finish, device = self._transport.start(call, tensor.to(self._device)), tensor.device
        return lambda: finish().to(device)

    def close(self) -> None:
        self._transport.close()
