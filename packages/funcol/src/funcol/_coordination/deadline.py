"""What happens while a rank waits for others: a warning, then an error."""

import warnings
from collections.abc import Callable, Sequence
from typing import final

from funcol._errors import CollectiveError, CollectiveTimeoutError, CollectiveWarning, PeerLostError

LONG_WAIT_SECONDS = 0.25
_WARN_AFTER_SECONDS = 60.0


def name_ranks(ranks: Sequence[int]) -> str:
    return " and ".join(f"rank {rank}" for rank in ranks)


def name_collective(number: int, ranks: Sequence[int], call: object) -> str:
    """Return the `activity` of a rank that is in a collective, for errors and warnings."""
    return f"collective {number} of group {list(ranks)}, {call}"


def out_of_step_error(ranks: Sequence[int], call: object) -> CollectiveError:
    return CollectiveError(
        f"Group {list(ranks)} cannot run {call}: an earlier collective was cut short, so its ranks "
        "are out of step. Destroy the default process group and make it again, or restart the job."
    )


def peer_lost_error(lost: Sequence[int], activity: str) -> PeerLostError:
    return PeerLostError(
        f"{name_ranks(lost)} ended or left the group before finishing {activity}. Look for an "
        "earlier error there, and make sure that every rank calls the same collectives."
    )


@final
class Deadline:
    """How long each of one group's waits may take."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        # Raises if it finds that a wait cannot end. It may be slow, so short waits go without.
        self.detect_failure: Callable[[], None] = lambda: None
        self._warned_about = ""

    def check(self, waited: float, late: Sequence[int], activity: str) -> None:
        """Raise if the wait is past the timeout. Warn, once for each activity, if it is long."""
        if waited >= LONG_WAIT_SECONDS:
            self.detect_failure()
        if waited >= self.timeout:
            raise self.timeout_error(late, activity)
        self.warn(waited, late, activity)

    def check_peers(
        self,
        waited: float,
        ranks: Sequence[int],
        late: Sequence[int],
        absent: Sequence[int],
        activity: str,
    ) -> None:
        """Raise if a late peer has left, or else `check` the wait. Peers are positions in `ranks`.

        Find `late` after `absent`: a peer may have arrived, finished and ended in between.
        """
        if lost := [ranks[peer] for peer in absent if peer in late]:
            raise peer_lost_error(lost, activity)
        if late:
            self.check(waited, [ranks[peer] for peer in late], f"{activity},")

    def timeout_error(self, late: Sequence[int], activity: str) -> CollectiveTimeoutError:
        return CollectiveTimeoutError(
            f"{name_ranks(late)} did not reach {activity} within {self.timeout:g} s. Make sure "
            "that every rank calls the same collectives in the same order. If it is only slow, "
            "raise the process group's timeout or set FUNCOL_TIMEOUT."
        )

    def warn(self, waited: float, late: Sequence[int], activity: str) -> None:
        if waited >= min(_WARN_AFTER_SECONDS, self.timeout / 2) and activity != self._warned_about:
            self._warned_about = activity
            warnings.warn(
                f"Still waiting, after {waited:.1f} s, for {name_ranks(late)} to reach {activity}.",
                CollectiveWarning,
                stacklevel=3,
            )
