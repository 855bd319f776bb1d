"""Collectives over a `torch.distributed` process group.

Back ends differ in the dtypes that they take, and gloo loses NaN in `min` and `max`. So only plain
sums are left to the back end. All else travels as bytes and is reduced on arrival.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, final

import torch
import torch.distributed as dist
from torch import Tensor

from funcol import _torch
from funcol._arguments import with_length
from funcol._calls import Call, Kind
from funcol._check import (
    StampsDiffer,
    calls_agree,
    decode_reports,
    encode_report,
    mismatch_error,
    refuse_fault,
    stamps_agree,
)
from funcol._coordination.deadline import LONG_WAIT_SECONDS, Deadline, name_collective
from funcol._errors import CollectiveError
from funcol._transports.arithmetic import ACCUMULATORS, as_bytes, concatenate, reduce
from funcol._transports.interface import Finish, Transport

# The work in flight, and what turns its buffers into the result once it is done.
_Started = tuple[Any, Finish]

_SLICE = timedelta(seconds=LONG_WAIT_SECONDS)
_SUMMED_BY_BACKEND = (torch.float32, torch.float64, torch.int32, torch.int64)


@final
class ProcessGroupTransport(Transport):
    def __init__(
        self, name: str, ranks: tuple[int, ...], deadline: Deadline, *, check_calls: bool
    ) -> None:
        # Holding the process group itself would keep it alive after `destroy_process_group`.
        self._name = name
        self._ranks = ranks
        self._deadline = deadline
        self._check_calls = check_calls
        self._count = 0

    def run(self, call: Call, tensor: Tensor) -> Tensor:
        return self.start(call, tensor)()

    def start(self, call: Call, tensor: Tensor) -> Finish:
        group = _torch.find_process_group(self._name)
        if group is None:
            raise CollectiveError(
                f"The process group of ranks {list(self._ranks)} has been destroyed. "
                "Make a new one, or pass the ranks as the group."
            )
        group = _torch.beneath(group)
        if not tensor.is_cpu and is_staged(group, tensor.device):
            finish_on_cpu, device = self.start(call, tensor.cpu()), tensor.device
            return lambda: finish_on_cpu().to(device)
        if tensor.is_cpu and not _torch.serves_cpu(group):
            finish_there = self.start(call, tensor.to(torch.accelerator.current_accelerator()))
            return lambda: finish_there().cpu()
        self._count += 1
        number = self._count
        if self._check_calls:
            self._check(group, call, tensor.device, number)
        refuse_fault(call)
        work, assemble = _STARTERS[call.kind](group, call, tensor)
        on_cpu = tensor.is_cpu

        def finish() -> Tensor:
            self._wait(work, call, number, on_cpu)
            return assemble()

        return finish

    def _check(
        self, group: dist.ProcessGroup, call: Call, device: torch.device, number: int
    ) -> None:
        def gather(row: Tensor) -> Tensor:
            row = row if _torch.serves_cpu(group) else row.to(device)
            rows = row.new_empty(len(self._ranks), len(row))
            self._wait(group.allgather([list(rows)], [row]), call, number, row.is_cpu)
            return rows

        *words, stamps = gather(torch.tensor(call.signed_words(), device="cpu")).T.tolist()
        if not calls_agree(*words):
            raise mismatch_error(number, self._ranks, decode_reports(gather(encode_report(call))))
        if not stamps_agree(stamps):
            raise StampsDiffer

    def _wait(self, work: Any, call: Call, number: int, on_cpu: bool) -> None:
        # A wait that times out leaves gloo's work running, but aborts NCCL's.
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


def is_staged(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Tell whether a GPU's tensors go by way of the CPU. gloo would copy them there itself."""
    backend = _torch.backend_name(_torch.beneath(group), device)
    return device.type == "cuda" and backend in ("gloo", "") and _torch.serves_cpu(group)


def _all_reduce(group: dist.ProcessGroup, call: Call, tensor: Tensor) -> _Started:
    dtype, size = tensor.dtype, group.size()
    accumulator = ACCUMULATORS.get(dtype, dtype)
    if call.reduction in ("sum", "avg") and accumulator in _SUMMED_BY_BACKEND:
        total = tensor.to(accumulator, copy=True)
        work = group.allreduce([total.view(-1)])
        return work, lambda: (total.div_(size) if call.reduction == "avg" else total).to(dtype)
    work, parts = _gather_parts(group, tensor, [call.result_shape] * size)
    return work, lambda: reduce(parts, call.reduction)


def _all_gather(group: dist.ProcessGroup, call: Call, tensor: Tensor) -> _Started:
    shapes = [with_length(call.result_shape, call.dim, length) for length in call.received]
    work, parts = _gather_parts(group, tensor, shapes)
    return work, lambda: concatenate(parts, call.dim)


def _reduce_scatter(group: dist.ProcessGroup, call: Call, tensor: Tensor) -> _Started:
    parts = tensor.new_empty(group.size(), *call.result_shape)
    work = _exchange(group, tensor.split_with_sizes(call.sent, call.dim), parts, list(parts))
    return work, lambda: reduce(list(parts), call.reduction)


def _all_to_all(group: dist.ProcessGroup, call: Call, tensor: Tensor) -> _Started:
    result = tensor.new_empty(call.result_shape)
    pieces = tensor.split_with_sizes(call.sent)
    return _exchange(group, pieces, result, result.split_with_sizes(call.received)), lambda: result


def _broadcast(group: dist.ProcessGroup, call: Call, tensor: Tensor) -> _Started:
    result = tensor.clone() if call.operand.rank == call.source else torch.empty_like(tensor)
    return group.broadcast(as_bytes(result), call.source), lambda: result


def _gather_parts(
    group: dist.ProcessGroup, tensor: Tensor, shapes: Sequence[tuple[int, ...]]
) -> tuple[Any, list[Tensor]]:
    # gloo gathers only parts of one size.
    counts = [math.prod(shape) for shape in shapes]
    padded = tensor.new_zeros(max(counts) * tensor.element_size(), dtype=torch.uint8)
    padded[: tensor.nbytes] = as_bytes(tensor)
    rows = tensor.new_empty(len(shapes), max(counts))
    work = group.allgather([[as_bytes(row) for row in rows]], [padded])
    return work, [row[:n].view(shape) for row, n, shape in zip(rows, counts, shapes, strict=True)]


def _exchange(
    group: dist.ProcessGroup, pieces: Sequence[Tensor], result: Tensor, places: Sequence[Tensor]
) -> Any:
    """Send piece `i` to rank `i`, and fill `places`, which tile `result`, with what comes."""
    return group.alltoall_base(
        as_bytes(result),
        torch.cat([as_bytes(piece.contiguous()) for piece in pieces]),
        [place.nbytes for place in places],
        [piece.nbytes for piece in pieces],
    )


_STARTERS: dict[Kind, Callable[[dist.ProcessGroup, Call, Tensor], _Started]] = {
    Kind.ALL_REDUCE: _all_reduce,
    Kind.ALL_GATHER: _all_gather,
    Kind.REDUCE_SCATTER: _reduce_scatter,
    Kind.ALL_TO_ALL: _all_to_all,
    Kind.BROADCAST: _broadcast,
}
