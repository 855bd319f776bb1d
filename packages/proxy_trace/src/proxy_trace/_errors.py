"""The package's exception, and finding the user's line to name in it."""

import sys
import traceback
from types import FrameType

# A frame of these modules calls the traced function, so a walk up the stack ends there.
TRACING_MODULES = ("proxy_trace._make_fx", "proxy_trace._flat.recording")
_OURS = ("proxy_trace", "subclass_core", "funcol", "dtensor")
_LIBRARIES = frozenset({"torch", "contextlib", "triton", *_OURS})


class TraceError(RuntimeError):
    """A function cannot be traced faithfully, or a call breaks what its trace assumed."""


def user_stack() -> traceback.StackSummary:
    """The user's frames within the innermost trace, outermost first."""
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module in TRACING_MODULES:
            break
        if module.partition(".")[0] not in _LIBRARIES:
            frames.append((frame, frame.f_lineno))
        frame = frame.f_back
    return traceback.StackSummary.extract(reversed(frames))


def user_line() -> str:
    """Where the traced function is now, as `file:line (source)`."""
    return _last_line(user_stack())


def is_called_from(package: str) -> bool:
    """Whether the traced function has reached this point through code of `package`."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__") or ""
        if module in TRACING_MODULES or module.partition(".")[0] == package:
            return module not in TRACING_MODULES
    return False


def _last_line(stack: traceback.StackSummary) -> str:
    if not stack:
        return "PyTorch's own code"
    frame = stack[-1]
    return f"{frame.filename}:{frame.lineno}" + (f" ({frame.line})" if frame.line else "")


def refusal(cause: str, way_out: str) -> TraceError:
    return TraceError(f"{cause}\n  at {user_line()}\n{way_out}")


def line_of(error: BaseException) -> str:
    """The user's line at which `error` was raised."""
    frames = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
    ]
    return _last_line(traceback.StackSummary.extract(frames))
