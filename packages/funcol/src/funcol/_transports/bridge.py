"""The process group of a group's leaders: the only way by which tensors leave a host."""

import time
from collections.abc import Sequence
from datetime import timedelta
from typing import final

from torch import Tensor

from funcol import _torch
from funcol._coordination.rendezvous import Rendezvous
from funcol._errors import CollectiveError
from funcol._transports.arithmetic import as_bytes, concatenate
from funcol._transports.failure_detector import FailureDetector

_WATCH_EVERY = timedelta(milliseconds=50)


@final
class Bridge:
    def __init__(
        self, meeting: Rendezvous, leaders: Sequence[int], detector: FailureDetector
    ) -> None:
        self._others = [peer for peer in leaders if peer != meeting.rank]
        self._detector = detector
        # Longer than the failure detector's, whose error names the rank.
        timeout = timedelta(seconds=2 * meeting.deadline.timeout + 30)
        self._group = _torch.new_gloo(
            f"{meeting.key}/leaders", leaders.index(meeting.rank), len(leaders), timeout
        )

    def swap(self, pieces: Sequence[Tensor], sizes: Sequence[int]) -> Sequence[Tensor]:
        """Send vector `i` to host `i`, and return the vectors, of `sizes`, that the hosts sent."""
        sent = concatenate(pieces)
        received, width = sent.new_empty(sum(sizes)), sent.element_size()
        work = self._group.alltoall_base(
            as_bytes(received),
            as_bytes(sent),
            [size * width for size in sizes],
            [piece.nbytes for piece in pieces],
        )
        with _torch.abandoning_on_error(self._group, work):
            self._wait(work)
        return received.split_with_sizes(list(sizes))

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
