"""Collectives between the GPUs of one host, through our kernel and memory shared by CUDA IPC."""

import atexit
import contextlib
import os
import sys
import threading
import warnings
from typing import TYPE_CHECKING, NamedTuple, final

from torch import Tensor

from funcol._calls import Call
from funcol._check import refuse_fault
from funcol._coordination.deadline import name_collective
from funcol._coordination.rendezvous import Rendezvous
from funcol._errors import CollectiveError, CollectiveWarning
from funcol._transports.gpu.device import Gpu, KernelError
from funcol._transports.gpu.watch import Watch, watches
from funcol._transports.interface import Transport
from funcol._transports.plan import encode
from funcol._transports.segment import Segment, share_segment

if TYPE_CHECKING:
    from funcol._cuda import Link


class _Retired(NamedTuple):
    """A closed link. CUDA forbids freeing its memory while a peer still has that open."""

    gpu: Gpu
    link: "Link"
    mapping: Segment
    peers: list[int]


_retired: list[_Retired] = []
_retiring = threading.Lock()


@final
class KernelTransport(Transport):
    def __init__(self, meeting: Rendezvous, gpu: Gpu) -> None:
        """Connect all members, or raise the same error on every member."""
        _free_retired()
        self._gpu, self._ranks, self._process = gpu, meeting.ranks, os.getpid()
        self.timeout = meeting.deadline.timeout
        self._count = 0
        self._latest: Call | None = None
        self._closed = False
        # They hold no data: a rank is present in one while it launches, and in the other while it
        # has its peers' memory open.
        presence = share_segment(meeting, 0)
        self._mapping = share_segment(meeting, 0)
        self._link, handles = _allocate(meeting, gpu)
        self.watch = Watch(self._link, meeting, presence)
        # Ending the process would end its kernels, which the peers may still need.
        atexit.register(self._close_at_exit)
        problem = ""
        try:
            with gpu.current():
                self._link.connect(handles)
        except OSError as error:
            problem = str(error)
        try:
            meeting.raise_any(meeting.exchange(problem), KernelError)
        except BaseException:
            self.close()
            raise

    @property
    def activity(self) -> str:
        return name_collective(self._count, self._ranks, self._latest)

    def enter_service(self) -> None:
        """Number the calls afresh, and let any funcol call raise their faults."""
        self._count = 0
        watches.append(self.watch)

    def run(self, call: Call, tensor: Tensor) -> Tensor:
        if not call.plan:
            call.plan = encode(call)
        result = tensor.new_empty(call.result_shape)
        self._launch(call, call.plan, tensor.data_ptr(), result.data_ptr())
        refuse_fault(call)
        return result

    def compare(self, call: Call) -> None:
        """Take the place of a call that goes another way, for a peer that came this way to see."""
        self._launch(call, encode(call, with_data=False), 0, 0)

    def synchronize(self) -> None:
        with self._gpu.current():
            self._link.synchronize()

    def close(self) -> None:
        if self._closed or self._process != os.getpid():
            return
        self._closed = True
        atexit.unregister(self._close_at_exit)
        # After an error of the device, CUDA refuses every call.
        with contextlib.suppress(OSError, RuntimeError), self._gpu.current():
            self._link.disconnect()
        self.watch.stop()
        self._mapping.leave()
        unseen = self.watch.error() if self.watch.withdraw() else None
        _retired.append(_Retired(self._gpu, self._link, self._mapping, self.watch.peers))
        _free_retired()
        if unseen:
            message = f"A collective failed on the GPU, and no later call raised this: {unseen}"
            warnings.warn(message, CollectiveWarning, stacklevel=2)

    def _close_at_exit(self) -> None:
        # After an uncaught exception, a peer that has not arrived may be waiting for this rank.
        if hasattr(sys, "last_value") and self._process == os.getpid():
            self.watch.withdraw()
            for peer in self.watch.peers:
                self._link.give_up_on(peer)
        self.close()

    def _launch(self, call: Call, plan: bytes, source: int, target: int) -> None:
        self.watch.raise_fault()
        if not call.text:
            call.text = str(call)
        self._count += 1
        self._latest, gpu = call, self._gpu
        try:
            with gpu.current():
                self._link.launch(
                    plan, source, target, gpu.stream(), self.timeout, self._count, call.text
                )
        except OSError as error:
            raise CollectiveError(
                f"{self.activity}, could not be launched: {error}. An earlier error on this GPU "
                "can be the cause; CUDA_LAUNCH_BLOCKING=1 shows where it arose."
            ) from None


def _allocate(meeting: Rendezvous, gpu: Gpu) -> tuple["Link", list["bytes | Link"]]:
    link, handle, problem = None, b"", ""
    try:
        link = gpu.new_link(meeting.rank, len(meeting.ranks))
        with gpu.current():
            handle = link.handle()
    except (OSError, KernelError) as error:
        problem = str(error)
    handles, problems = zip(*meeting.exchange([handle.hex(), problem]), strict=True)
    if any(problems) and link is not None:
        with contextlib.suppress(OSError), gpu.current():
            link.free()
    meeting.raise_any(problems, KernelError)
    assert link is not None, "a rank with no link has given a problem"
    return link, [bytes.fromhex(text) for text in handles]


def _free_retired() -> None:
    # The collector can close a group at any moment, also within this.
    if not _retiring.acquire(blocking=False):
        return
    try:
        for retired in _retired.copy():
            if not any(map(retired.mapping.is_present, retired.peers)):
                _retired.remove(retired)
                with contextlib.suppress(OSError, RuntimeError), retired.gpu.current():
                    retired.link.free()
    finally:
        _retiring.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_retired.clear)
