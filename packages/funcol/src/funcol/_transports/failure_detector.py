"""Decides, for a group that spans hosts, when a wait must end and which rank is to blame."""

import math
import time
from collections.abc import Callable, Sequence
from typing import final

from funcol._coordination.deadline import name_collective, peer_lost_error
from funcol._coordination.rendezvous import Rendezvous
from funcol._errors import BackendError, CollectiveError, CollectiveTimeoutError, PeerLostError
from funcol._transports.heartbeats import Heartbeats

# A waiting rank says so this often. One that has been silent for longer is what holds the rest up.
_BEAT_SECONDS, _SILENT_SECONDS = 0.2, 1.0
# A rank that never waits must still empty its connections.
_READ_EVERY = 64
_ERRORS = {kind.__name__: kind for kind in (PeerLostError, CollectiveTimeoutError, CollectiveError)}


@final
class FailureDetector:
    """Peers are positions in the group. A note is `[what, the collective's number, details]`."""

    def __init__(self, meeting: Rendezvous, leaders: Sequence[int]) -> None:
        self._ranks, self._rank, self._deadline = meeting.ranks, meeting.rank, meeting.deadline
        self._others = [peer for peer in range(len(self._ranks)) if peer != self._rank]
        self._leaders = [peer for peer in leaders if peer != self._rank]
        self._leads = self._rank in leaders
        self._heartbeats = Heartbeats(meeting)
        self.number = 0
        # Whether the calls have been compared. No rank anywhere finishes before that.
        self.compared = False
        self._call: object = None
        self._last_beat = -math.inf
        self._heard = dict.fromkeys(self._others, (0, -math.inf))
        self._finished = dict.fromkeys(self._leaders, 0)
        self._failures: list[tuple[int, str, str]] = []
        self._gave_up = False

    @property
    def activity(self) -> str:
        return name_collective(self.number, self._ranks, self._call)

    def begin(self, call: object) -> None:
        self.number += 1
        self._call, self.compared, self._last_beat = call, False, -math.inf
        if self.number % _READ_EVERY == 0:
            self._read()

    def finish(self) -> None:
        if self._leads:
            self._heartbeats.post(["finished", self.number, None], self._leaders)

    def watch(
        self, waited: float, awaited: Callable[[], Sequence[int]], absent: Sequence[int] = ()
    ) -> None:
        """Raise if a wait should end. `absent` have left this host's memory."""
        self._read()
        # Asked last: a peer may have done its part and ended in the meantime.
        if not (late := awaited()):
            return
        try:
            self._raise_loss([peer for peer in absent if peer in late])
            now = time.monotonic()
            if now - self._last_beat >= _BEAT_SECONDS:
                self._last_beat = now
                self._heartbeats.post(["waiting", self.number, None], self._others, droppable=True)
            silent = [
                peer
                for peer, (number, when) in self._heard.items()
                if number < self.number or now - when > _SILENT_SECONDS
            ]
            blamed = [self._ranks[peer] for peer in silent or late]
            self._deadline.check(waited, blamed, f"{self.activity},")
        except BaseException as error:
            # Now, before this rank leaves its host's memory and is taken for the cause.
            self.give_up(error)
            raise

    def explain(self) -> None:
        """After the process group has failed, raise the cause if it shows within a second."""
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline:
            self._read()
            self._raise_loss([])
            time.sleep(0.01)

    def give_up(self, error: BaseException) -> None:
        """Tell all members why this collective will not finish."""
        # Each rank finds a change of back end in the store, where it must also answer it.
        if not self._gave_up and not isinstance(error, BackendError):
            self._gave_up = True
            if type(error) not in _ERRORS.values():
                error = peer_lost_error([self._ranks[self._rank]], self.activity)
            details = [type(error).__name__, str(error)]
            self._heartbeats.post(["failed", self.number, details], self._others)

    def close(self) -> None:
        self._heartbeats.close()

    def _read(self) -> None:
        for peer, (what, number, details) in self._heartbeats.receive():
            if what == "waiting":
                self._heard[peer] = (number, time.monotonic())
            elif what == "finished":
                self._finished[peer] = number
            else:
                self._failures.append((number, *details))

    def _raise_loss(self, absent: Sequence[int]) -> None:
        # First, because a rank that gave up and then ended is not the cause.
        for number, kind, message in self._failures:
            if number <= self.number:
                raise _ERRORS[kind](message)
        lost = set(self._heartbeats.ended)
        if self.compared:
            # Now a rank may have ended because it is done. Its own host can tell, and leaders say.
            lost &= {p for p in self._leaders if self._leads and self._finished[p] < self.number}
        if lost := lost.union(absent):
            raise peer_lost_error([self._ranks[peer] for peer in sorted(lost)], self.activity)
