"""Programs whose ranks differ. Each runs on two ranks, and asserts what must come of it."""

from diverging import allowed, made_true, on_processes, refused  # noqa: F401
from diverging.setting import ON_PROCESSES, PROGRAMS

__all__ = ["ON_PROCESSES", "PROGRAMS"]
