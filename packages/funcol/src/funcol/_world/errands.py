"""Work that a rank leaves to a thread, which must end before the rank does and not fail unseen.

An errand's *owner* is the world of the simulated rank that began it, or None for the process.
"""

import atexit
import ctypes
import os
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, final


@final
class Errand(Future[Any]):
    """A future that knows whether the program has asked how it ended."""

    def __init__(self, name: str, owner: object) -> None:
        super().__init__()
        self.name, self.owner = name, owner
        self.thread: threading.Thread | None = None
        self.set_running_or_notify_cancel()  # One rank alone must not call it off.
        _unseen[self] = None

    def run(self, work: Callable[[], Any]) -> None:
        try:
            result = work()
        except BaseException as error:
            cause: BaseException | None = error
            while cause is not None:  # Their frames would keep the work's memory.
                traceback.clear_frames(cause.__traceback__)
                cause = cause.__cause__ or cause.__context__
            self.set_exception(error)
            if not isinstance(error, Exception):
                raise
        else:
            self.set_result(result)
            _unseen.pop(self, None)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if (error := super().exception(timeout)) is not None:
            _unseen.pop(self, None)
        return error

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()


_unseen: dict[Errand, None] = {}


def join(owner: object) -> None:
    for errand in list(_unseen):
        if errand.owner is owner and errand.thread not in (None, threading.current_thread()):
            errand.thread.join()


def take_failure(owner: object) -> BaseException | None:
    """The error of an errand that has ended unseen, which the caller now has to report."""
    for errand in list(_unseen):
        if errand.owner is owner and errand.done() and (error := errand.exception()) is not None:
            error.add_note(f"Raised by {errand.name}, whose result() was never asked for.")
            return error
    return None


def finish(owner: object) -> None:
    """For the end of a rank."""
    join(owner)
    if (error := take_failure(owner)) is not None:
        raise error


@atexit.register
def _report_at_exit() -> None:
    """The interpreter has joined the threads by now."""
    for errand in list(_unseen):
        if (error := take_failure(errand.owner)) is not None:
            traceback.print_exception(error)
            # A handler cannot set the exit status, and `os._exit` here would lose unflushed files.
            # The C library's handlers run once Python has closed all that.
            libc = ctypes.CDLL(None)
            libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unseen.clear)
