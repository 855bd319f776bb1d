"""The transport of a group of one."""

from typing import final

from torch import Tensor

from funcol._calls import Call
from funcol._check import refuse_fault
from funcol._transports.arithmetic import evaluate
from funcol._transports.interface import Transport


@final
class SoloTransport(Transport):
    def run(self, call: Call, tensor: Tensor) -> Tensor:
        refuse_fault(call)
        return evaluate([call], [tensor])[0]
