"""Collectives over a back end of `torch.distributed`: the user's NCCL, or a gloo of our own."""

import contextlib
import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any, final

import torch
import torch.distributed as dist
from torch import Tensor

from funcol import _calls, _torch
from funcol._calls import Call, Kind, Operand
from funcol._check import (
    StampsDiffer,
    calls_agree,
    decode_reports,
    encode_report,
    mismatch_error,
    refuse_fault,
    stamps_agree,
)
from funcol._coordination.deadline import LONG_WAIT_SECONDS, name_collective
from funcol._coordination.open_files import require_files
from funcol._coordination.rendezvous import Rendezvous
from funcol._errors import CollectiveError
from funcol._transports import over_any, over_nccl
from funcol._transports.interface import Finish, Transport

_SLICE = timedelta(seconds=LONG_WAIT_SECONDS)
# Up to here, all ranks' inputs together are cheaper to gather than a second collective is to make.
_GATHERED_BYTES = 2**20


@final
class ProcessGroupTransport(Transport):
    """Sends through the group that `find` returns.

    With a `control`, which takes CPU tensors and compares calls, the group carries only the data,
    and the host need not wait for a device.
    """

    def __init__(
        self,
        find: Callable[[], Any],
        meeting: Rendezvous,
        control: Transport | None = None,
        *,
        check_calls: bool,
    ) -> None:
        self._find, self._control, self._check_calls = find, control, check_calls
        self._ranks, self._rank, self._deadline = meeting.ranks, meeting.rank, meeting.deadline
        self._count = 0

    def run(self, call: Call, tensor: Tensor) -> Tensor:
        return self._begin(call, tensor, is_blocking=True)()

    def start(self, call: Call, tensor: Tensor) -> Finish:
        return self._begin(call, tensor, is_blocking=False)

    def close(self) -> None:
        self._find = functools.partial(_refuse_destroyed, self._ranks)
        if self._control is not None:
            self._control.close()

    def _begin(self, call: Call, tensor: Tensor, is_blocking: bool) -> Finish:
        group = self._find()
        self._count += 1
        wait = functools.partial(self._wait, group, call, self._count, tensor.is_cpu)
        if self._check_calls and self._control is not None:
            self._control.run(call.without_data(), torch.empty(0, dtype=torch.uint8, device="cpu"))
        elif self._check_calls:
            self._check(group, call, tensor.device, wait)
        refuse_fault(call)
        work, assemble = self._send(group, call, tensor, is_blocking, wait)

        def finish() -> Tensor:
            wait(work)
            return assemble()

        return finish

    def _send(
        self, group: Any, call: Call, tensor: Tensor, is_blocking: bool, wait: Callable[[Any], None]
    ) -> over_any.Started:
        is_nccl = tensor.is_cuda and _torch.backend_name(group, tensor.device) == "nccl"
        if is_nccl and over_nccl.takes(call, tensor, self._is_anywhere):
            return over_nccl.start(group, call, tensor, is_blocking)
        is_large = tensor.nbytes * len(self._ranks) > _GATHERED_BYTES
        if call.kind is not Kind.ALL_REDUCE or not is_large or over_any.is_plain_sum(call):
            return over_any.start(group, call, tensor, is_blocking)
        # Each rank reduces a share, and then all gather the shares. That sends what a ring does.
        flat = call.operand._replace(shape=(tensor.numel(),))
        lengths = [len(share) for share in tensor.view(-1).tensor_split(len(self._ranks))]
        scatter = _calls.reduce_scatter(flat, call.reduction, 0, lengths)
        work, assemble = over_any.start(group, scatter, tensor.view(-1), True)
        wait(work)
        share = assemble()
        del work, assemble  # They hold every rank's part of the share.
        gather = _calls.all_gather(flat._replace(shape=scatter.result_shape), 0, lengths)
        work, assemble = self._send(group, gather, share, is_blocking, wait)
        return work, lambda: assemble().resize_(call.result_shape)

    def _is_anywhere(self, holds: Callable[[], Tensor]) -> bool:
        """Whether any rank finds that something holds; and True if they cannot tell each other."""
        if self._control is None:
            return True
        operand = Operand(torch.bool, (), self._rank, len(self._ranks))
        return bool(self._control.run(_calls.all_reduce(operand, "max"), holds().cpu()))

    def _check(
        self, group: Any, call: Call, device: torch.device, wait: Callable[[Any], None]
    ) -> None:
        def gather(row: Tensor) -> Tensor:
            rows = row.new_empty(len(self._ranks), len(row), device=device)
            wait(group.allgather([list(rows)], [row.to(device)]))
            return rows

        number = self._count
        *words, stamps = gather(torch.tensor(call.signed_words(), device="cpu")).T.tolist()
        if not calls_agree(*words):
            raise mismatch_error(number, self._ranks, decode_reports(gather(encode_report(call))))
        if not stamps_agree(stamps):
            raise StampsDiffer

    def _wait(self, group: Any, call: Call, number: int, on_cpu: bool, work: Any) -> None:
        if work is None:  # NCCL has queued it on the current stream.
            return
        # A wait that times out leaves gloo's work running, but aborts NCCL's.
        with _torch.abandoning_on_error(group, work):
            while on_cpu and not work.is_completed():
                with contextlib.suppress(RuntimeError):  # A failure is raised again below.
                    work.wait(_SLICE)
                    break
                self._deadline.detect_failure()
        try:
            work.wait()
        except RuntimeError as error:
            raise CollectiveError(
                f"{name_collective(number, self._ranks, call)}, failed in the process group: "
                f"{error}\nLook for an earlier error on another rank."
            ) from error


def over_own_gloo(meeting: Rendezvous, *, check_calls: bool) -> Transport:
    """gloo matches calls by their order, and other threads use the user's, as `async_save` does."""
    require_files(meeting, len(meeting.ranks))
    timeout = timedelta(seconds=meeting.deadline.timeout)
    gloo = _torch.new_gloo(f"{meeting.key}/gloo", meeting.rank, len(meeting.ranks), timeout)
    transport = ProcessGroupTransport(lambda: gloo, meeting, check_calls=check_calls)
    transport.can_overlap = True
    return transport


def over(
    group: dist.ProcessGroup, meeting: Rendezvous, control: Transport | None, *, check_calls: bool
) -> Transport:
    # Holding the process group itself would keep it alive after `destroy_process_group`.
    name = group.group_name

    def find() -> dist.ProcessGroup:
        return _torch.beneath(_torch.find_process_group(name) or _refuse_destroyed(meeting.ranks))

    return ProcessGroupTransport(find, meeting, control, check_calls=check_calls)


def is_staged(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Tell whether a GPU's tensors go by way of the CPU. gloo would copy them there itself."""
    backend = _torch.backend_name(_torch.beneath(group), device)
    return device.type == "cuda" and backend in ("gloo", "")


def _refuse_destroyed(ranks: tuple[int, ...]) -> Any:
    raise CollectiveError(
        f"The process group of ranks {list(ranks)} has been destroyed. "
        "Make a new one, or pass the ranks as the group."
    )
