"""The errors and the warning that funcol raises."""


class CollectiveError(RuntimeError):
    """A collective, or the set-up for one, failed."""


class NotInitializedError(CollectiveError):
    """This thread is not a rank of any job."""


class BackendError(CollectiveError):
    """The back end that was asked for cannot be had, or the ranks asked for different ones."""


class CollectiveMismatchError(CollectiveError):
    """The ranks of a group made calls that do not fit together."""


class PeerLostError(CollectiveError):
    """A rank ended, or left its group, while another waited for it."""


class CollectiveTimeoutError(CollectiveError):
    """A rank did not arrive within the group's timeout, or a job ran past its time limit."""


class RankFailedError(CollectiveError):
    """A rank started by `spawn` raised or died. Its exception, if any, is the `__cause__`."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class CollectiveWarning(RuntimeWarning):
    """A peer is slow, or collectives take a slower path than they could."""
