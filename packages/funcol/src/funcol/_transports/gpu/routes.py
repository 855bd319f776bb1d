"""Which way a group's CUDA tensors go. All members choose alike, at the first such tensor."""

import math
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import final

import torch
import torch.distributed as dist
from torch import Tensor

from funcol import _calls, _torch
from funcol._backend import environment_flag
from funcol._calls import Call, Kind, Operand
from funcol._coordination.rendezvous import Rendezvous
from funcol._errors import CollectiveError, CollectiveWarning
from funcol._transports.gpu import device as devices
from funcol._transports.gpu.device import Gpu, KernelError
from funcol._transports.gpu.kernel import KernelTransport
from funcol._transports.gpu.trial import try_kernel
from funcol._transports.hosts import find_hosts
from funcol._transports.interface import Transport
from funcol._transports.process_group import ProcessGroupTransport, is_staged
from funcol._transports.segment import SegmentError
from funcol._transports.shared_memory import SharedMemoryTransport

DISABLE = "FUNCOL_DISABLE_CUDA_KERNEL"

# Above this NCCL is expected to win. It is the limit of PyTorch's symmetric memory.
LARGEST_KERNEL_BYTES = 10 * 2**20
_MAX_RANKS = 16  # `kMaxRanks` in `engine/cuda/job.h`


@final
class DeviceTransport(Transport):
    """Serves all tensors that are not on the CPU, on the native back end."""

    def __init__(self, meeting: Rendezvous, process_group: Callable[[], dist.ProcessGroup]) -> None:
        self._meeting = meeting
        self._process_group = process_group
        self._choosing = threading.Lock()
        self._device: torch.device | None = None
        self._gpus: Transport | None = None
        self._others: Transport | None = None
        # The route of CUDA tensors and the reason for it, once it has been chosen.
        self.route = ""

    def run(self, call: Call, tensor: Tensor) -> Tensor:
        device = tensor.device
        if self._gpus and device == self._device:
            return self._gpus.run(call, tensor)
        gpu = devices.find_gpu(device)
        with self._choosing:
            if gpu is None:
                self._others = transport = self._others or self._over(self._process_group())
            else:
                self._gpus = transport = self._gpus or self._choose(gpu)
                self._device = self._device or device
        # A rank joins a group with one GPU. Tensors of its others pass through that one.
        return transport.run(call, tensor.to(self._device) if gpu else tensor).to(device)

    def close(self) -> None:
        if self._gpus:
            self._gpus.close()

    def _choose(self, gpu: Gpu) -> Transport:
        meeting = self._meeting
        if gpu.is_capturing():
            raise CollectiveError(
                f"Group {list(meeting.ranks)} is set up at its first collective of a CUDA tensor, "
                "which cannot happen in a CUDA graph. Run one before the capture begins."
            )
        facts = meeting.exchange([gpu.identity, environment_flag(DISABLE)])
        identities, refusals = zip(*facts, strict=True)
        group = self._process_group()
        if len(set(identities)) < len(identities) and not is_staged(group, gpu.device):
            # NCCL refuses two ranks on one GPU.
            name = f"{meeting.key}/gloo"
            timeout = _torch.timeout_of(group)
            group = _torch.new_process_group(
                meeting.ranks, meeting.rank, name, meeting.key, timeout, "gloo"
            )
        try:
            obstacle = f"{DISABLE} is set" if any(refusals) else self._obstacle(gpu, identities)
            if not obstacle:
                return self._open_kernel(gpu, group)
        except (KernelError, SegmentError) as error:
            obstacle = str(error)
            warnings.warn(
                f"Group {list(meeting.ranks)} cannot use funcol's CUDA kernel ({obstacle}), so it "
                f"uses the process group. {DISABLE}=1 chooses that with no warning.",
                CollectiveWarning,
                stacklevel=2,
            )
        self.route = f"process group ({obstacle})"
        return self._over(group)

    def _obstacle(self, gpu: Gpu, identities: tuple[str, ...]) -> str:
        if len(identities) > _MAX_RANKS:
            return f"the kernel takes at most {_MAX_RANKS} ranks"
        if len(find_hosts(self._meeting)) > 1:
            return "the ranks are on several hosts"
        if not all(self._meeting.exchange(gpu.can_reach(identities))):
            return "the GPUs have no peer access"
        return ""

    def _open_kernel(self, gpu: Gpu, group: dist.ProcessGroup) -> Transport:
        unchecked = self._over(group, check_calls=False)
        kernel = KernelTransport(self._meeting, gpu)
        transport: Transport = kernel
        try:
            try_kernel(self._meeting, kernel, unchecked, gpu.device)
            if not is_staged(group, gpu.device):
                transport = _BySize(self._meeting, kernel, unchecked)
        except BaseException:
            kernel.close()
            raise
        kernel.enter_service()
        self.route = "kernel" if transport is kernel else "kernel, and NCCL for large messages"
        return transport

    def _over(self, group: dist.ProcessGroup, check_calls: bool = True) -> Transport:
        ranks, deadline = self._meeting.ranks, self._meeting.deadline
        return ProcessGroupTransport(group.group_name, ranks, deadline, check_calls=check_calls)


@final
class _BySize(Transport):
    """Sends large messages through NCCL, once the ranks' CPUs have found that their calls agree.

    NCCL would wait for ever for a rank whose call is another one, or small enough for the kernel.
    """

    def __init__(self, meeting: Rendezvous, kernel: KernelTransport, bulk: Transport) -> None:
        self._kernel, self._bulk = kernel, bulk
        self._ranks, self._deadline = meeting.ranks, meeting.deadline
        self._between_cpus = SharedMemoryTransport(meeting, self._oversee)
        operand = Operand(torch.int64, (1,), meeting.rank, len(meeting.ranks))
        self._gather_digests = _calls.all_gather(operand, 0, None)

    def run(self, call: Call, tensor: Tensor) -> Tensor:
        dtype, shape, _, _ = call.operand
        nbytes = max(call.result_bytes, math.prod(shape) * dtype.itemsize)
        # Sizes that differ by rank cannot choose a route, and those of an all-to-all may.
        if nbytes <= LARGEST_KERNEL_BYTES or call.kind is Kind.ALL_TO_ALL or call.fault:
            return self._kernel.run(call, tensor)
        self._kernel.compare(call)
        own = torch.tensor([call.digest >> 1], device="cpu")
        agreed = len(set(self._between_cpus.run(self._gather_digests, own).tolist())) == 1
        return (self._bulk if agreed else self._kernel).run(call, tensor)

    def close(self) -> None:
        self._kernel.close()
        self._between_cpus.close()

    def _oversee(
        self, waited: float, late: Callable[[], Sequence[int]], absent: Sequence[int]
    ) -> None:
        # The comparing kernel waits for the same peers, and is what finds one that came its way.
        self._kernel.watch.raise_fault()
        self._deadline.check_peers(waited, self._ranks, late(), absent, self._kernel.activity)
