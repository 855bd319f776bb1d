"""Turns what goes wrong on a GPU into Python errors.

A launch returns before its kernel has met the peers, and the caller may next block on the GPU. So
a thread tells a waiting kernel of peers that have left, and every funcol call looks for faults.
"""

import contextlib
import os
import threading
from typing import TYPE_CHECKING, final

from funcol._check import mismatch_error
from funcol._coordination.deadline import Deadline, name_collective, peer_lost_error
from funcol._coordination.rendezvous import Rendezvous
from funcol._errors import CollectiveError, CollectiveWarning
from funcol._transports.segment import Segment

if TYPE_CHECKING:
    from funcol._cuda import Link

# The values of `Fault` in `engine/cuda/job.h`.
_MISMATCH, _PEER_LOST, _TIMEOUT = 1, 2, 3

_LOOK_EVERY_SECONDS = 0.05
_SECONDS_TO_COMPARE_NOTES = 10.0

# Those whose fault, if they get one, the next call raises. Empty in a process that uses no GPU.
watches: list["Watch"] = []


def raise_faults() -> None:
    """Raise, once, for a collective that has failed on a GPU since it was launched."""
    for watch in watches.copy():
        watch.raise_fault()


@final
class Watch:
    def __init__(self, link: "Link", meeting: Rendezvous, presence: Segment) -> None:
        self._link = link
        self._ranks, self._rank, self._deadline = meeting.ranks, meeting.rank, meeting.deadline
        self._presence = presence
        self._notes = meeting.aside("notes")
        self._notes.deadline = Deadline(_SECONDS_TO_COMPARE_NOTES)
        self._reports: list[str] | None = None
        self.peers = [peer for peer in range(len(self._ranks)) if peer != self._rank]
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._look_on, name="funcol watch", daemon=True)
        self._thread.start()

    def raise_fault(self) -> None:
        if self._link.fault() is not None and (error := self.error()):
            self.withdraw()
            raise error

    def error(self) -> CollectiveError | None:
        if (fault := self._link.fault()) is None:
            return None
        self.stop()
        kind, bits, number, text = fault
        blamed = [rank for peer, rank in enumerate(self._ranks) if bits >> peer & 1]
        activity = name_collective(number, self._ranks, text.decode())
        error: CollectiveError
        if kind == _MISMATCH:
            reports = [text.decode() if p == self._rank else "?" for p in range(len(self._ranks))]
            error = mismatch_error(number, self._ranks, self._reports or reports)
        elif kind == _PEER_LOST:
            error = peer_lost_error(blamed, activity)
        elif kind == _TIMEOUT:
            error = self._deadline.timeout_error(blamed, f"{activity},")
        else:
            error = CollectiveError(
                f"{activity}, ran beside another collective of its group. Order the streams on "
                "which CUDA graphs replay, or give each graph's collectives a tag of their own."
            )
        error.add_note(
            "This happened on the GPU after the call had returned. Its result, and those of the "
            "group's later calls, hold NaN or -1, and the group takes no more CUDA tensors."
        )
        return error

    def withdraw(self) -> bool:
        """Keep other groups' calls from raising the fault. Return whether they still would have."""
        with contextlib.suppress(ValueError):
            watches.remove(self)
            return True
        return False

    def stop(self) -> None:
        """Tell the peers that this rank will launch nothing more."""
        self._done.set()
        if self._thread is not threading.current_thread():
            self._thread.join(2 * _SECONDS_TO_COMPARE_NOTES)

    def _look_on(self) -> None:
        try:
            while not self._done.wait(_LOOK_EVERY_SECONDS) and self._link.fault() is None:
                self._look()
            if (fault := self._link.fault()) and fault[0] == _MISMATCH:
                # Every rank's kernel has seen it, so every rank's thread comes here.
                with contextlib.suppress(RuntimeError, CollectiveWarning):
                    self._reports = self._notes.exchange(fault[3].decode())
        finally:
            self._presence.leave()

    def _look(self) -> None:
        waits = {peer: self._link.wait_for(peer) for peer in self.peers}
        if late := [peer for peer, (seconds, _) in waits.items() if seconds]:
            for peer in self.peers:
                if not self._presence.is_present(peer):
                    self._link.give_up_on(peer)
            seconds, number = max(waits.values())
            activity = f"collective {number} of group {list(self._ranks)} on the GPU"
            # The kernel keeps the deadline. A warning that is an error has no caller to reach.
            with contextlib.suppress(CollectiveWarning):
                self._deadline.warn(seconds, [self._ranks[peer] for peer in late], activity)


if hasattr(os, "register_at_fork"):
    # A child has neither the threads nor the pinned memory.
    os.register_at_fork(after_in_child=watches.clear)
