"""The errors and the warning that funcol raises."""


class CollectiveError(RuntimeError):
    """A collective, or the set-up for one, failed. The base of all of funcol's own errors."""


class NotInitializedError(CollectiveError):
    """This thread is not a rank of any job.

    Start the ranks with `spawn` or `simulate`, or call `torch.distributed.init_process_group`.
    """


class BackendError(CollectiveError):
    """The back end that was asked for cannot be had, or the ranks asked for different ones."""


class CollectiveMismatchError(CollectiveError):
    """The ranks of a group made calls that do not fit together.

    Every rank raises it, and the message shows each one's call. With CPU tensors the group stays
    usable. The calls of `dtensor` also differ if they carry different tensors.

    Example:
        >>> import torch, funcol
        >>> def main():
        ...     funcol.all_reduce(torch.ones(2 + funcol.get_rank()), "sum", [0, 1])
        >>> try:
        ...     funcol.simulate(main, 2)
        ... except funcol.CollectiveMismatchError as error:
        ...     print(error)
        collective 1 of group [0, 1] differs between ranks.
          rank 0: all_reduce(sum) float32[2]    ...
          rank 1: all_reduce(sum) float32[3]    ...
        Every rank must call the same collectives in the same order.
    """


class ReplicaMismatchError(CollectiveMismatchError):
    """A plain tensor or a number that counts as replicated differs between ranks.

    Every rank of the group raises it, at the group's next collective or before a value is read.
    """


class PeerLostError(CollectiveError):
    """A rank ended, or left its group, while another waited for it."""


class CollectiveTimeoutError(CollectiveError):
    """A rank did not arrive within the group's timeout, or a job ran past its time limit."""


class RankFailedError(CollectiveError):
    """A rank started by `spawn` raised or died.

    The rank's exception is the `__cause__`, if it can be pickled.

    Args:
        message: What happened, with the rank's traceback.
        rank: The rank that failed first, kept as the attribute `rank`. None if the process that
            starts the ranks died.
    """

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class CollectiveWarning(RuntimeWarning):
    """A peer is slow, or collectives take a slower path than they could."""
