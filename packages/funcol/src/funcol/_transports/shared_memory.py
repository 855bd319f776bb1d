"""Collectives between the processes of one host, through the compiled engine."""

import os
from collections.abc import Callable, Hashable, Sequence
from typing import NoReturn, final

import torch
from torch import Tensor

from funcol import _calls
from funcol._calls import Call, Operand
from funcol._check import REPORT_BYTES, StampsDiffer, decode_reports, encode_report, mismatch_error
from funcol._coordination.deadline import name_collective, out_of_step_error
from funcol._coordination.rendezvous import Rendezvous
from funcol._errors import CollectiveError
from funcol._extension import engine, instruction_set
from funcol._transports.cores import cpu_quota, judge_cores
from funcol._transports.interface import Repeater, Transport
from funcol._transports.plan import encode
from funcol._transports.results import allocator
from funcol._transports.segment import share_segment

# Judges waits for a larger group. It gets the seconds waited, a way to ask which peers are late,
# and the peers that have left.
Overseer = Callable[[float, Callable[[], Sequence[int]], Sequence[int]], None]


@final
class SharedMemoryTransport(Transport):
    can_overlap = True

    def __init__(self, meeting: Rendezvous, overseer: Overseer | None = None) -> None:
        self._overseer = overseer
        size, instructions = len(meeting.ranks), instruction_set()
        self._ranks = meeting.ranks
        self._deadline = meeting.deadline
        self._segment = share_segment(meeting, engine.segment_bytes(size))
        allowed = set().union(*meeting.exchange(sorted(os.sched_getaffinity(0))))
        cores = judge_cores(size, len(allowed), cpu_quota())
        self._channel = engine.Channel(
            self._segment.memory, meeting.rank, size, instructions, cores
        )
        self._gather_reports = encode(
            _calls.all_gather(Operand(torch.uint8, (REPORT_BYTES,), meeting.rank, size), 0, None)
        )
        # Gathers of reports, which the engine counts but the user did not make.
        self._asides = 0

    def run(self, call: Call, tensor: Tensor) -> Tensor:
        if call.allocate is None:
            call.plan = call.plan or encode(call)
            call.allocate = allocator(call.operand.dtype, call.result_shape)
        self.run_into(call, tensor, result := call.allocate())
        return result

    def run_into(self, call: Call, tensor: Tensor, out: Tensor) -> None:
        call.plan = call.plan or encode(call)
        source, target = tensor.data_ptr(), out.data_ptr()
        try:
            agreed = self._channel.run(call.plan, source, target, self._watch, call, call.stamp)
        except BaseException as error:
            self._fail(call, error)
        if agreed is None:
            raise StampsDiffer
        if not agreed:
            self._fail(call, None)

    def repeater(
        self, group: object, calls: dict[Hashable, Call], conditions: tuple[object, ...]
    ) -> Repeater | None:
        return self._channel.repeater(vars(group), calls, self._watch, self._fail, *conditions)

    def close(self) -> None:
        self._segment.leave()

    def _number(self) -> int:
        return self._channel.count() - self._asides

    def _watch(self, call: Call, waited: float) -> None:
        """Raise if a wait should end. The engine asks many times a second while it sleeps."""
        absent = [peer for peer in self._channel.late() if not self._segment.is_present(peer)]
        if self._overseer:
            self._overseer(waited, self._channel.late, absent)
            return
        activity = name_collective(self._number(), self._ranks, call)
        self._deadline.check_peers(waited, self._ranks, self._channel.late(), absent, activity)

    def _fail(self, call: Call, error: BaseException | None) -> NoReturn:
        """Raise for a run that `error` ended, or else in which the ranks' calls differed."""
        try:
            raise self._mismatch(call) if error is None else error
        except ConnectionAbortedError:
            raise out_of_step_error(self._ranks, call) from None
        finally:
            del error  # Its traceback holds this frame.
            if self._channel.broken():
                self.close()

    def _mismatch(self, call: Call) -> CollectiveError:
        # Every rank saw the mismatch at the same step, so they are in step to compare notes.
        number = self._number()
        own = encode_report(call)
        reports = own.new_zeros(len(self._ranks), REPORT_BYTES)
        self._asides += 1
        self._channel.run(
            self._gather_reports, own.data_ptr(), reports.data_ptr(), self._watch, call, 0
        )
        return mismatch_error(number, self._ranks, decode_reports(reports))
