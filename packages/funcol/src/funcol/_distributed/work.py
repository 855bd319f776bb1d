"""The order of one process group's collectives, and the handles of those that are not done."""

import collections
import queue
import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import final

import torch
from torch import Tensor

from funcol import _torch
from funcol._check import origin, user_line
from funcol._errors import CollectiveError, CollectiveTimeoutError
from subclass_core import _internals

Job = Callable[[], None]

# How long a process that ends waits for collectives that nobody waited for.
_SECONDS_AT_EXIT = 2.0


@final
class Work(_torch.Work):
    """What `async_op=True` returns."""

    def __init__(
        self, owner: "WorkQueue", job: Job, outputs: list[Tensor], timeout: timedelta | None
    ) -> None:
        super().__init__()
        self._owner = owner
        self._job: Job | None = job
        self._outputs = outputs
        self._timeout = timeout
        self._line = user_line()
        self._error: BaseException | None = None
        self._completed = False
        self._running = threading.Lock()
        self._running.acquire()

    def run(self) -> None:
        job, self._job = self._job, None
        assert job is not None, "a work leaves its queue once"
        origin.line = self._line
        try:
            # Outputs may be leaves that need a gradient, or tensors made in inference mode.
            with _internals.unrecorded(), torch.inference_mode():
                job()
        except Exception as error:
            self._error = error
        except BaseException:
            self._error = CollectiveError("The collective was interrupted. Restart the job.")
            raise
        finally:
            origin.line = ""
            self._completed = True
            self._running.release()

    def wait(self, timeout: timedelta | None = None) -> bool:
        # PyTorch passes zero for no limit.
        limit = timeout or self._timeout
        if not limit:
            self._owner.run_until(self)
        if not self._completed:
            seconds = limit.total_seconds() if limit else -1
            if not self._running.acquire(timeout=seconds):
                raise CollectiveTimeoutError(
                    f"A collective of group {self._owner.ranks} did not finish within "
                    f"{seconds:g} s. It goes on: wait again, with a longer timeout."
                )
            self._running.release()
        if self._error is not None:
            raise self._error
        return True

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        """Wait, and return a complete future.

        Callbacks, such as those of PowerSGD, make collectives of their own. Only if they run at
        once, in the caller's thread, do these come in the same order on every rank.
        """
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result(self.result())
        return future

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self._completed

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> BaseException | None:
        return self._error


@final
class WorkQueue:
    """Runs jobs one at a time, in order: in the thread that waits, or else in one of its own."""

    def __init__(self, ranks: list[int]) -> None:
        self.ranks = ranks
        self._pending: collections.deque[Work] = collections.deque()
        self._turn = threading.Lock()
        # One True for each job that may find no waiter, and then False.
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None

    def submit(
        self, job: Job, outputs: list[Tensor], timeout: timedelta | None, *, blocking: bool
    ) -> Work:
        work = Work(self, job, outputs, timeout)
        self._pending.append(work)
        if blocking and not timeout:
            self.run_until(work)
        if not work.is_completed():
            self._wake()
        if blocking:
            work.wait()
        return work

    def run_until(self, work: Work) -> None:
        """Run jobs up to `work`, unless another thread is at it. That saves two thread switches."""
        while not work.is_completed() and self._turn.acquire(blocking=False):
            try:
                if not work.is_completed():
                    self._pending.popleft().run()
            finally:
                self._turn.release()

    def close(self) -> None:
        """Finish what has been submitted, and end the thread."""
        with self._starting:
            thread, self._thread = self._thread, None
            if thread is not None:
                self._at_exit.detach()
                self._stop(thread, None)

    def _wake(self) -> None:
        with self._starting:
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="funcol", daemon=True)
                self._thread.start()
                # A thread that is inside PyTorch when Python ends aborts the process.
                self._at_exit = weakref.finalize(self, self._stop, self._thread, _SECONDS_AT_EXIT)
            self._wakeups.put(True)

    def _stop(self, thread: threading.Thread, seconds: float | None) -> None:
        self._wakeups.put(False)
        thread.join(seconds)

    def _serve(self) -> None:
        while self._wakeups.get():
            with self._turn:
                if self._pending:
                    self._pending.popleft().run()
