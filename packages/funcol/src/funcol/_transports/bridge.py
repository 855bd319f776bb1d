"""The process groups of a group's leaders: the only way by which tensors leave a host."""

import contextlib
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, final

from torch import Tensor

from funcol import _torch
from funcol._coordination.rendezvous import Rendezvous
from funcol._errors import CollectiveError
from funcol._transports.arithmetic import as_bytes, concatenate
from funcol._transports.failure_detector import FailureDetector

# Up to here another trip between hosts costs more than copying or sending the whole message.
ONE_TRIP_BYTES = 64 * 1024
_WATCH_EVERY = timedelta(milliseconds=50)


@final
class Bridge:
    def __init__(
        self, meeting: Rendezvous, leaders: Sequence[int], detector: FailureDetector
    ) -> None:
        self._others = [peer for peer in leaders if peer != meeting.rank]
        self._host, self._detector = leaders.index(meeting.rank), detector
        # Longer than the failure detector's, whose error names the rank.
        timeout = timedelta(seconds=2 * meeting.deadline.timeout + 30)
        # gloo sends only once the receiver has said that it is ready, and that notice would queue
        # behind the receiver's own data. So large messages have a connection for each direction.
        self._up, self._down = (
            _torch.new_gloo(f"{meeting.key}/{name}", self._host, len(leaders), timeout)
            for name in ("leaders", "leaders down")
        )

    def swap(self, pieces: Sequence[Tensor], sizes: Sequence[int]) -> Sequence[Tensor]:
        """Send vector `i` to host `i`, and return the vectors, of `sizes`, that the hosts sent."""
        sent = concatenate(pieces)
        received, width = sent.new_empty(sum(sizes)), sent.element_size()
        lengths = [size * width for size in sizes], [piece.nbytes for piece in pieces]
        self._exchange((self._up, received, sent, *lengths))
        return received.split_with_sizes(list(sizes))

    def trade(self, pieces: Sequence[Tensor], targets: Sequence[Tensor], nbytes: int) -> None:
        """Send vector `i` to each other host `i`, and fill target `i` with what it sent.

        `nbytes` is a size of the whole message on which all hosts agree.
        """
        count, own = len(pieces), self._host
        if count > 2 and nbytes <= ONE_TRIP_BYTES:
            parts = self.swap(pieces, [len(target) for target in targets])
            for host in set(range(count)) - {own}:
                targets[host].copy_(parts[host])
            return
        # gloo takes one buffer each way. With one partner each way, those need no packing.
        for shift in range(1, count):
            to, of = (own + shift) % count, (own - shift) % count
            ways = [(self._up, targets[of], pieces[to])]
            if nbytes > ONE_TRIP_BYTES:
                ways = [
                    (group, _if(targets[of], (of < own) == up), _if(pieces[to], (own < to) == up))
                    for group, up in ((self._up, True), (self._down, False))
                ]
            self._exchange(
                *((g, x, y, _only(x, of, count), _only(y, to, count)) for g, x, y in ways)
            )

    def _exchange(self, *calls: tuple[Any, Tensor, Tensor, list[int], list[int]]) -> None:
        """Each is a group, a target, a source, and the bytes of those two for each host."""
        with contextlib.ExitStack() as stack:
            works = []
            for group, target, source, *lengths in calls:
                works.append(group.alltoall_base(as_bytes(target), as_bytes(source), *lengths))
                stack.enter_context(_torch.abandoning_on_error(group, works[-1]))
            for work in works:
                self._wait(work)

    def _wait(self, work: _torch.Work) -> None:
        start = time.monotonic()
        while not work.is_completed():
            try:
                work.wait(_WATCH_EVERY)
            except RuntimeError:
                waited = time.monotonic() - start
                self._detector.watch(waited, lambda: [] if work.is_completed() else self._others)
        try:
            work.wait()
        except RuntimeError as error:
            self._detector.explain()
            raise CollectiveError(
                f"{self._detector.activity}, failed between hosts: {error}\nCheck the network."
            ) from error


def _if(vector: Tensor, is_wanted: bool) -> Tensor:
    return vector if is_wanted else vector[:0]


def _only(vector: Tensor, host: int, count: int) -> list[int]:
    return [vector.nbytes * (each == host) for each in range(count)]
