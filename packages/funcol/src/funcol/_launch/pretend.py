"""One rank of a job that does not exist, for code that traces collectives and runs none."""

import contextlib
from collections.abc import Iterator
from typing import final

from funcol._arguments import check_rank
from funcol._backend import Backend
from funcol._errors import CollectiveError
from funcol._launch.thread_world import ThreadWorld
from funcol._transports.interface import Transport
from funcol._world import context
from funcol._world.groups import Group


@contextlib.contextmanager
def pretend(rank: int, world_size: int) -> Iterator[None]:
    """Make this thread one rank of a job whose other ranks do not exist, within a `with` block.

    It is for code that traces collectives and runs none. Collectives on fake tensors give results
    of the right shape, and name their groups as a real job does. One that needs another rank's
    real tensor raises `CollectiveError`. A real process group is left alone.

    Args:
        rank: The global rank to be.
        world_size: The number of ranks.

    Raises:
        ValueError: `world_size` is not from 1 to 1,048,576, or `rank` is not one of its ranks.

    Example:
        >>> import funcol
        >>> with funcol.pretend(5, 64):
        ...     funcol.get_rank(), funcol.get_world_size()
        (5, 64)
    """
    check_rank(rank, world_size)
    with context.being(_LoneRank(rank, world_size)):
        yield


def is_pretending() -> bool:
    """Tell whether this thread is inside `pretend`."""
    return isinstance(context.thread.world, _LoneRank)


@final
class _LoneRank(ThreadWorld):
    def roll_call(self, group: Group, stamp: int) -> None:
        return None

    def connect(self, group: Group, backend: Backend, on_cpu: bool) -> Transport:
        raise CollectiveError(
            f"This thread only pretends to be rank {self.rank}, so group {list(group.ranks)} "
            "cannot exchange real tensors. Use fake tensors, or run all ranks with funcol.simulate."
        )
