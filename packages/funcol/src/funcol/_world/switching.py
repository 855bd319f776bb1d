"""Makes sure that the ranks of a group change back ends together.

A rank that changes says so in the store, with the number of collectives that it has begun, and
waits for the others. One that does not change is by then waiting in a transport that the first has
left. It looks into the store once that wait has grown long, so the usual call pays nothing.
"""

from typing import Any, NoReturn, final

from funcol._backend import Backend
from funcol._coordination.deadline import Deadline
from funcol._coordination.rendezvous import Rendezvous
from funcol._errors import BackendError
from funcol._world.groups import Group


@final
class Switching:
    def __init__(self, group: Group, first: Rendezvous) -> None:
        self._group = group
        self._next = first.aside("switch")
        self._failure = ""

    def agree(self, backend: Backend, timeout: float) -> None:
        """Return once every member has changed to `backend` before the same collective."""
        if self._failure:
            raise BackendError(self._failure)
        self._next.deadline = Deadline(timeout)
        own = [backend, self._group.begun + 1]
        choices = self._next.exchange(own)
        if any(choice != own for choice in choices):
            self._fail(choices)

    def watch(self) -> None:
        """Raise if a member has left the back end on which this rank has begun a collective."""
        if self._failure:
            raise BackendError(self._failure)
        self._group.flights.refuse_if_abandoned()
        if self._group.on_long_wait is not None:
            self._group.on_long_wait()
        choices = self._next.peek()
        for choice in choices:
            if choice and choice[0] != self._group.backend and choice[1] <= self._group.begun:
                choices[self._group.rank] = own = [self._group.backend, choice[1]]
                self._next.post(own)
                self._fail(choices)

    def _fail(self, choices: list[Any]) -> NoReturn:
        lines = [
            f"  rank {rank}: {choice[0]} for collective {choice[1]}\n"
            for rank, choice in zip(self._group.ranks, choices, strict=True)
            if choice
        ]
        self._failure = (
            f"The ranks of group {list(self._group.ranks)} chose different back ends, and are now "
            f"out of step.\n{''.join(lines)}Call use_backend on every rank at the same point."
        )
        # So that every later call comes to `agree`.
        self._group.backend = None
        raise BackendError(self._failure)
