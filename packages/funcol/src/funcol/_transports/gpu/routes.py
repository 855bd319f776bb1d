"""Which way a group's CUDA tensors go. All members choose alike, at the first such tensor."""

import functools
import math
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import final

import torch
import torch.distributed as dist
from torch import Tensor

from funcol import _calls
from funcol._backend import environment_flag
from funcol._calls import Call, Kind, Operand
from funcol._coordination.rendezvous import Rendezvous
from funcol._errors import CollectiveError, CollectiveWarning
from funcol._transports.detour import Detour
from funcol._transports.gpu import device as devices
from funcol._transports.gpu.device import Gpu, KernelError
from funcol._transports.gpu.kernel import KernelTransport
from funcol._transports.gpu.trial import try_kernel
from funcol._transports.hosts import find_hosts
from funcol._transports.interface import Finish, Transport
from funcol._transports.process_group import is_staged, over
from funcol._transports.segment import SegmentError
from funcol._transports.shared_memory import SharedMemoryTransport

DISABLE = "FUNCOL_DISABLE_CUDA_KERNEL"

# Above this NCCL is expected to win. It is the limit of PyTorch's symmetric memory.
LARGEST_KERNEL_BYTES = 10 * 2**20
_MAX_RANKS = 16  # `kMaxRanks` in `engine/cuda/job.h`


@final
class DeviceTransport(Transport):
    """Serves all tensors that are not on the CPU.

    `between_cpus` opens a transport for CPU tensors. Beside NCCL it carries the comparison of
    calls, and in the place of gloo the data too.
    """

    def __init__(
        self,
        meeting: Rendezvous,
        process_group: Callable[[], dist.ProcessGroup],
        between_cpus: Callable[[], Transport],
        *,
        check_calls: bool,
        may_use_kernel: bool,
    ) -> None:
        self._meeting, self._process_group = meeting, process_group
        self._between_cpus = functools.cache(between_cpus)
        self._check_calls, self._may_use_kernel = check_calls, may_use_kernel
        self._choosing = threading.Lock()
        self._device: torch.device | None = None
        self._gpus: Transport | None = None
        self._others: Transport | None = None
        # The route of CUDA tensors and the reason for it, once it has been chosen.
        self.route = ""

    def run(self, call: Call, tensor: Tensor) -> Tensor:
        return self._for(tensor.device).run(call, tensor)

    def start(self, call: Call, tensor: Tensor) -> Finish:
        return self._for(tensor.device).start(call, tensor)

    def close(self) -> None:
        for transport in (self._gpus, self._others):
            if transport is not None:
                transport.close()

    def _for(self, device: torch.device) -> Transport:
        if self._gpus and device == self._device:
            return self._gpus
        gpu = devices.find_gpu(device)
        with self._choosing:
            if gpu is None:
                self._others = self._others or self._over(self._process_group())
                return self._others
            self._gpus = self._gpus or self._choose(gpu)
            self._device = self._device or device
        # A rank joins a group with one GPU. Tensors of its others pass through that one.
        return Detour(self._gpus, self._device)

    def _choose(self, gpu: Gpu) -> Transport:
        meeting = self._meeting
        if gpu.is_capturing():
            raise CollectiveError(
                f"Group {list(meeting.ranks)} is set up at its first collective of a CUDA tensor, "
                "which cannot happen in a CUDA graph. Run one before the capture begins."
            )
        facts = meeting.exchange([gpu.identity, environment_flag(DISABLE)])
        identities, refusals = zip(*facts, strict=True)
        # NCCL refuses two ranks on one GPU.
        group = self._process_group() if len(set(identities)) == len(identities) else None
        if group is not None and is_staged(group, gpu.device):
            group = None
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
        self.route = f"{'process group' if group else 'through the CPU'} ({obstacle})"
        return self._over(group)

    def _obstacle(self, gpu: Gpu, identities: tuple[str, ...]) -> str:
        if not self._may_use_kernel:
            return "the back end is legacy"
        if len(identities) > _MAX_RANKS:
            return f"the kernel takes at most {_MAX_RANKS} ranks"
        if len(find_hosts(self._meeting)) > 1:
            return "the ranks are on several hosts"
        if not all(self._meeting.exchange(gpu.can_reach(identities))):
            return "the GPUs have no peer access"
        return ""

    def _open_kernel(self, gpu: Gpu, group: dist.ProcessGroup | None) -> Transport:
        kernel = KernelTransport(self._meeting, gpu)
        transport: Transport = kernel
        try:
            try_kernel(self._meeting, kernel, gpu.device)
            if group is not None:
                transport = _BySize(self._meeting, kernel, group)
        except BaseException:
            kernel.close()
            raise
        kernel.enter_service()
        self.route = "kernel" if transport is kernel else "kernel, and NCCL for large messages"
        return transport

    def _over(self, group: dist.ProcessGroup | None) -> Transport:
        if group is None:
            return Detour(self._between_cpus(), "cpu")
        return over(group, self._meeting, self._between_cpus(), check_calls=self._check_calls)


@final
class _BySize(Transport):
    """Sends large messages through NCCL, once the ranks' CPUs have found that their calls agree.

    NCCL would wait for ever for a rank whose call is another one, or small enough for the kernel.
    """

    def __init__(
        self, meeting: Rendezvous, kernel: KernelTransport, group: dist.ProcessGroup
    ) -> None:
        self._kernel = kernel
        self._ranks, self._deadline = meeting.ranks, meeting.deadline
        self._between_cpus = SharedMemoryTransport(meeting, self._oversee)
        self._bulk = over(group, meeting, self._between_cpus, check_calls=False)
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
