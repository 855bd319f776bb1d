"""The handle of a process group's collective, and its future."""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any, final

import torch
from torch import Tensor

from funcol import _torch
from funcol._world.flights import FlightQueue, Job
from subclass_core._internals import in_backward_pass


@final
class Work(_torch.Work):
    """What `async_op=True` returns."""

    def __init__(
        self,
        queue: FlightQueue,
        job: Job,
        outputs: list[Tensor],
        timeout: timedelta | None,
        *,
        blocking: bool,
    ) -> None:
        super().__init__()
        self._queue, self._outputs, self._timeout = queue, outputs, timeout
        self._flight = queue.submit(job, is_awaited=blocking and not timeout)
        if blocking:
            self.wait()

    def wait(self, timeout: timedelta | None = None) -> bool:
        # PyTorch passes zero for no limit.
        limit = timeout or self._timeout
        self._flight.wait(limit.total_seconds() if limit else None)
        return True

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        """Return at once in a backward pass, which then waits at its end. Elsewhere, wait now.

        Python cannot put an error into a future that C++ reads, as DDP's reducer does. So the
        future completes in any case, and the backward pass raises before the reducer looks.
        """
        future = _Future(self.wait)
        complete = functools.partial(future.set_result, self._outputs)
        if in_backward_pass():
            _torch.at_end_of_backward_pass(self.wait)
            self._queue.submit(complete)
        else:
            self.wait()
            complete()
        return future

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self._flight.is_done

    def is_success(self) -> bool:
        return self._flight.error is None

    def exception(self) -> BaseException | None:
        return self._flight.error


@final
class _Future(torch.futures.Future[list[Tensor]]):
    """Waits before it takes a callback from Python.

    Callbacks, such as those of PowerSGD, make collectives of their own. Only if they run at once,
    in the caller's thread, do these come in the same order on every rank.
    """

    def __init__(self, wait: Callable[[], object]) -> None:
        super().__init__()
        self._wait = wait

    def wait(self) -> list[Tensor]:
        self._wait()
        return super().wait()

    def value(self) -> list[Tensor]:
        return self.wait()

    def then(self, callback: Callable[..., Any]) -> Any:
        self.wait()
        return super().then(callback)

    def add_done_callback(self, callback: Callable[..., None]) -> None:
        self.wait()
        super().add_done_callback(callback)
