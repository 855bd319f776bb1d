"""Collectives that have begun and may not have ended, and the queue that keeps them in order."""

import abc
import collections
import os
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import final

import torch

from funcol._check import origin, user_line
from funcol._errors import CollectiveError, CollectiveTimeoutError, PeerLostError
from funcol._extension import engine
from subclass_core._internals import unrecorded

Job = Callable[[], None]

# How long a group that closes, or a process that ends, goes on with what nobody has waited for.
_GRACE_SECONDS = 2.0


class Flight(abc.ABC):
    """A collective that has begun. Until `wait` returns, its tensors are not the caller's."""

    @abc.abstractmethod
    def wait(self) -> None:
        """Return once the output is filled, or raise the call's error; each time alike."""

    def wait_in_order(self) -> None:
        """First raise an earlier flight's error. A peer that has may never begin this one."""
        self.wait()

    def checked(self) -> "Flight":
        """Raise now if beginning has failed. The next call might then block with no peer."""
        return self


@final
class Deferred(Flight):
    """One that goes on without our help. The first wait calls `finish`."""

    def __init__(self, finish: Job | None = None) -> None:
        self._finish = finish
        self._error: Exception | None = None
        self._lock = threading.Lock()

    @classmethod
    def begun_by(cls, begin: Callable[[], Job | None]) -> "Deferred":
        """Keep a failure for the wait, which is where the other kinds of flight raise it."""
        flight = cls()
        try:
            flight._finish = begin()
        except CollectiveError as error:
            flight._error = error
        return flight

    def checked(self) -> Flight:
        if self._error is not None:
            raise self._error
        return self

    def wait(self) -> None:
        with self._lock:
            try:
                if self._finish is not None:
                    self._finish()
            except Exception as error:
                self._error = error
            self._finish = None
        if self._error is not None:
            raise self._error


@final
class Queued(Flight):
    def __init__(self, owner: "FlightQueue", job: Job, on_arrival: Job | None) -> None:
        self._owner = owner
        self._job: Job | None = job
        self._on_arrival = on_arrival
        self._line = user_line()
        self.error: BaseException | None = None
        self.is_done = False
        self._running = threading.Lock()
        self._running.acquire()

    def run(self) -> None:
        job, self._job = self._job, None
        assert job is not None, "a flight leaves its queue once"
        origin.line = self._line
        try:
            self._owner.refuse_if_abandoned()
            # Outputs may be leaves that need a gradient, or tensors made in inference mode.
            with unrecorded(), torch.inference_mode():
                job()
        except Exception as error:
            self.error = self._owner.cause_of(error)
        except BaseException:
            self.error = CollectiveError("The collective was interrupted. Restart the job.")
            raise
        finally:
            origin.line = ""
            self.is_done = True
            self._running.release()

    def wait(self, seconds: float | None = None) -> None:
        if seconds is None:
            self._owner.run_until(self)
        if not self.is_done:
            if not self._running.acquire(timeout=seconds or -1):
                raise CollectiveTimeoutError(
                    f"A collective of group {self._owner.ranks} did not finish within "
                    f"{seconds:g} s. It goes on: wait again, with a longer timeout."
                )
            self._running.release()
        self._owner.hear_of(self)
        if self.error is not None:
            raise self.error

    def wait_in_order(self) -> None:
        self._owner.land(before=self)
        self.wait()

    def arrive(self) -> None:
        on_arrival, self._on_arrival = self._on_arrival, None
        if on_arrival is not None and self.error is None:
            on_arrival()


@final
class FlightQueue:
    """Runs jobs one at a time, in order: in the thread that waits, or else in one of its own."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self.ranks = list(ranks)
        self._is_abandoned = False
        # In order, those whose outcome the program has yet to hear.
        self._unheard: dict[Queued, None] = {}
        self._pending: collections.deque[Queued] = collections.deque()
        self._turn = threading.Lock()
        # One True for each job that may find no waiter, and then False.
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None
        self._process = os.getpid()

    def submit(
        self, job: Job, on_arrival: Job | None = None, *, is_awaited: bool = False
    ) -> Queued:
        """With `on_arrival`, the outcome is kept until a wait or `land` has taken it.

        That calls `on_arrival` in the program's own order, which is the same on all ranks.
        """
        flight = Queued(self, job, on_arrival)
        if on_arrival is not None:
            self._unheard[flight] = None
        self._pending.append(flight)
        if is_awaited:
            self.run_until(flight)
        if not flight.is_done:
            self._wake()
        return flight

    def run_until(self, flight: Queued) -> None:
        """Run jobs up to `flight`, unless another thread is at it. That saves two switches."""
        while not flight.is_done and self._turn.acquire(blocking=False):
            try:
                if not flight.is_done:
                    self._pending.popleft().run()
            finally:
                self._turn.release()

    def hear_of(self, flight: Queued) -> None:
        """Take the outcomes up to that of `flight`, which is done. Errors stay for their waits."""
        for earlier in list(self._unheard) if flight in self._unheard else ():
            if earlier.error is None or earlier is flight:
                self._unheard.pop(earlier, None)
                earlier.arrive()
            if earlier is flight:
                return

    def cause_of(self, error: Exception) -> Exception:
        """Once a rank is lost or late, later jobs only find the group out of step."""
        if type(error) is CollectiveError:
            for flight in list(self._unheard):
                if isinstance(flight.error, PeerLostError | CollectiveTimeoutError):
                    return flight.error
        return error

    def refuse_if_abandoned(self) -> None:
        """A job asks before it begins, and while it waits for its peers."""
        if self._is_abandoned:
            raise CollectiveError(
                f"Group {self.ranks} was closed during a collective. "
                "Wait for every collective before destroying its group."
            )

    def land(self, before: Queued | None = None) -> None:
        """Wait for all flights, or those `before` one. Raise the first error that no wait has."""
        for flight in list(self._unheard) if before is None or before in self._unheard else ():
            if flight is before:
                return
            flight.wait()

    def finish(self) -> None:
        """Finish what has been submitted, however long it takes, and end the thread."""
        self._stop(None)

    def close(self) -> None:
        """End the thread. Jobs that then still wait for their peers fail."""
        self._stop(_GRACE_SECONDS)

    def _stop(self, seconds: float | None) -> None:
        if self._process != os.getpid():  # A forked child has no such thread.
            return
        with self._starting:
            thread, self._thread = self._thread, None
        if thread is not None:
            self._at_exit.detach()
            self._wakeups.put(False)
            if thread is not threading.current_thread():
                thread.join(seconds)
                self._is_abandoned = thread.is_alive()
                thread.join(seconds)

    def _wake(self) -> None:
        with self._starting:
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="funcol", daemon=True)
                self._thread.start()
                # A thread that is inside PyTorch when Python ends aborts the process.
                self._at_exit = weakref.finalize(self, self.close)
            self._wakeups.put(True)

    def _serve(self) -> None:
        if engine is not None:
            engine.wait_in_background()
        while self._wakeups.get():
            with self._turn:
                if self._pending:
                    self._pending.popleft().run()
