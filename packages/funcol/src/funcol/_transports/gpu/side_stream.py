"""The stream on which a group's collectives run beside the caller's work."""

from collections.abc import Callable
from typing import Any, final

import torch
from torch import Tensor

from funcol._transports.gpu.watch import raise_faults


@final
class SideStream:
    def __init__(self) -> None:
        self._streams: dict[torch.device, Any] = {}

    def start(self, job: Callable[[], None], *tensors: Tensor) -> Callable[[], None]:
        """Queue `job` after the current stream's work. Return what makes a stream wait for it."""
        device, cuda = tensors[0].device, torch.get_device_module("cuda")
        if device not in self._streams:
            self._streams[device] = cuda.Stream(device, priority=-1)
        side, done = self._streams[device], cuda.Event()
        side.wait_stream(cuda.current_stream(device))
        for tensor in tensors:
            # The caller may drop it with no wait, and the allocator would hand it out again.
            tensor.record_stream(side)
        with cuda.stream(side):
            job()
            done.record(side)

        def finish() -> None:
            cuda.current_stream(device).wait_event(done)
            raise_faults()

        return finish
