"""The transport under PyTorch's "fake" process group, whose other ranks do not exist."""

from typing import final

import torch
from torch import Tensor

from funcol._calls import Call
from funcol._check import refuse_fault
from funcol._transports.interface import Transport


@final
class FakeTransport(Transport):
    """A result has its real shape, and is filled with this rank's input over and over."""

    def run(self, call: Call, tensor: Tensor) -> Tensor:
        refuse_fault(call)
        if tensor.shape == call.result_shape:
            return tensor.clone()
        if (rows := tensor if tensor.ndim else tensor[None]).numel() == 0:
            return tensor.new_zeros(call.result_shape)
        places = torch.arange(call.result_shape[call.dim], device=tensor.device)
        return rows.index_select(call.dim, places % rows.size(call.dim))
