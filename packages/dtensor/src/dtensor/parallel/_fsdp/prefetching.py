"""Guessing which unit comes next, so that its gather runs beside this one's computation.

A guess rests only on the order of earlier calls, which all ranks of a mesh share, so they make the
same collectives. A wrong one costs a gather. Each mesh has its own order, since the ranks of a
larger one need not agree on the calls of a smaller one.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, final

from dtensor._layout.mesh import DeviceMesh
from dtensor._torch import when_backward_ends
from dtensor.parallel._fsdp.gathering import Gathered
from funcol import CollectiveMismatchError

if TYPE_CHECKING:
    from dtensor.parallel._fsdp.unit import Unit


@final
class Schedule:
    """The calls of one mesh's units during a call of the outermost unit, and its backward pass."""

    def __init__(self, expected: Sequence["Unit"] = (), inside: Sequence["Unit"] = ()) -> None:
        self.expected, self._next, self._inside = expected, 0, inside
        self.called: list[Unit] = []
        self.freed: Unit | None = None
        """The latest to return of those that the backward pass will gather again."""
        self.turn: int | None = None
        """An autograd node of this number runs as the latest unit's gradients become complete."""
        self._guess: Unit | None = None
        self._asked_for: list[Unit] = []

    def forward(self, unit: "Unit", gathered: Gathered) -> None:
        """Begin the gather of `unit`, and then those that are to follow it."""
        if gathered.parameters:
            self.called.append(unit)
        with contextlib.suppress(ValueError):
            self._next = self.expected.index(unit, self._next) + 1
        following = self.expected[self._next] if self._next < len(self.expected) else None
        self._begin(unit, gathered, unit.forward_prefetch, following)

    def backward(self, unit: "Unit", gathered: Gathered, following: "Unit | None") -> None:
        asked_for = [other for other in unit.backward_prefetch if other.frees_after_forward()]
        self._begin(unit, gathered, asked_for, None if unit.backward_prefetch else following)
        when_backward_ends(self.end)

    def _begin(
        self, unit: "Unit", gathered: Gathered, asked_for: Sequence["Unit"], guess: "Unit | None"
    ) -> None:
        if self._guess is not unit and gathered.parameters and not unit.has_at_hand(gathered):
            self._forget_guess()
        unit.start(gathered)
        if self._guess is unit:
            self._forget_guess()
        self._asked_for += [other for other in asked_for if other.prefetch(gathered)]
        if not asked_for and guess is not None and guess is not self._guess:
            self._forget_guess()
            self._guess = guess if guess.prefetch(gathered) else None

    def _forget_guess(self) -> None:
        if (guess := self._guess) is not None:
            self._guess = None
            guess.forget_early()

    def end(self) -> None:
        """Free what was gathered in vain. What was asked for outside the call may yet be used."""
        self._forget_guess()
        while self._asked_for:
            unit = self._asked_for.pop()
            if unit in self._inside:
                unit.forget_early()


@final
class Schedules:
    """Those of an outermost unit, by mesh."""

    def __init__(self) -> None:
        self._orders: dict[DeviceMesh, list[Unit]] = {}
        self._latest: dict[DeviceMesh, Schedule] = {}

    def of(self, top: "Unit", data: DeviceMesh) -> Schedule:
        if data not in self._latest:
            # Modules are usually called in the order in which they were made.
            made = (unit for unit in (top, *top.nested) if unit.data == data and unit.slots)
            self._latest[data] = Schedule(self._orders.get(data) or list(made), top.nested)
        return self._latest[data]

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """A call that raises does not wait for its guesses, which other ranks may never make."""
        self.abandon()
        yield
        for data, schedule in self._latest.items():
            self._orders[data] = schedule.called
            schedule.end()

    def abandon(self) -> None:
        """Free what a pass that raised has left. If its ranks differed, that has been said."""
        while self._latest:
            with contextlib.suppress(CollectiveMismatchError):
                self._latest.popitem()[1].end()
