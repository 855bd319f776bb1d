"""Refuses a group while there are still files to spare.

At the limit, gloo and the store fail on one rank, in the middle of a set-up that the rest wait in.
"""

import contextlib
import errno
import os

from funcol._coordination.rendezvous import Rendezvous
from funcol._errors import CollectiveError

# For the store, for a set-up's own sockets, and for what a gloo group has besides its connections.
_SPARE = 16


def require_files(
    meeting: Rendezvous, connections: int = 0, error: type[Exception] = CollectiveError
) -> None:
    """Raise the same error on every member, unless each can open that many connections."""
    count, problem = connections + _SPARE, ""
    if not _can_open(count):
        problem = (
            f"group {list(meeting.ranks)} needs room for {count} more open files. Raise the limit "
            "with `ulimit -n`, or use fewer groups and tags"
        )
    meeting.raise_any(meeting.exchange(problem), error)


def _can_open(count: int) -> bool:
    with contextlib.ExitStack() as stack:
        try:
            for _ in range(count):
                stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            return error.errno not in (errno.EMFILE, errno.ENFILE)
    return True
