"""Whether a call is real, traced or predicted: the one question for code that reads values."""

import contextlib
import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dtensor._torch import (
    FakeTensor,
    changed_thread_state,
    get_thread_state,
    is_fake,
    is_faking,
    is_traced,
)
from funcol._internals import user_line

_PREDICTING, _CAPTURING = "dtensor.predicting", "dtensor.capturing"


class Run(enum.Enum):
    """What becomes of the operators on a tensor."""

    REAL = enum.auto()
    """They compute values."""
    RECORDED = enum.auto()
    """They compute values, and a mode, a capture or a CUDA graph may keep them for other values."""
    TRACED = enum.auto()
    """They only go into a graph: the tensor is a stand-in of a tracer or a compiler."""
    PREDICTED = enum.auto()
    """The tensor is fake, and yet each call is to go the way that it goes for ordinary values."""
    META = enum.auto()
    """Nothing is computed, recorded or sent."""

    @property
    def has_values(self) -> bool:
        return self in _WITH_VALUES

    @property
    def is_recorded(self) -> bool:
        return self in _IN_A_GRAPH

    @property
    def may_branch(self) -> bool:
        """Whether values, or other ranks, may choose the way: no graph would keep the choice."""
        return self is _REAL or (self is Run.PREDICTED and not is_traced())


_REAL, _WITH_VALUES, _IN_A_GRAPH = Run.REAL, (Run.REAL, Run.RECORDED), (Run.RECORDED, Run.TRACED)


def run_of(tensor: Tensor) -> Run:
    """How the call that is given the local or plain `tensor` runs."""
    if tensor.is_meta:
        return Run.META
    if is_faking() or (type(tensor) is not Tensor and is_fake(tensor)):
        return Run.PREDICTED if get_thread_state(_PREDICTING) else Run.TRACED
    if is_traced() or present_capture() is not None:
        return Run.RECORDED
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return Run.RECORDED
    return _REAL


def is_bare(tensor: Any) -> bool:
    """Whether `tensor` is of no subclass, or is a prediction's stand-in for such a tensor."""
    return type(tensor) is Tensor or (
        type(tensor) is FakeTensor and bool(get_thread_state(_PREDICTING))
    )


def predicting() -> contextlib.AbstractContextManager[None]:
    """Take this thread's fake tensors for `Run.PREDICTED`."""
    return changed_thread_state(_PREDICTING, lambda _: True)


@dataclass(eq=False)
class Capturing:
    """What a captured call does that is no operator."""

    refusal: str | None = None
    """The first thing that a replay could not do."""
    confirmed: set[tuple[int, ...]] = field(default_factory=set)
    """The ranks that compare their claims, because a value is read."""
    meet: Callable[[Any], None] | None = None
    """Hears of each DTensor that is sent."""


@contextlib.contextmanager
def capturing() -> Iterator[Capturing]:
    """For a captured call that is not replayed. Other ranks may be replaying it, so it must make a
    graph's collectives even where it is not traced.
    """
    notes = present_capture() or Capturing()
    with changed_thread_state(_CAPTURING, lambda _: notes):
        yield notes


def present_capture() -> Capturing | None:
    notes: Capturing | None = get_thread_state(_CAPTURING)
    return notes


def refuse_capture(reason: str) -> None:
    """Say, to a captured call that this is a part of, that it cannot be replayed."""
    if (notes := present_capture()) is not None and notes.refusal is None:
        notes.refusal = f"{reason}\n  at {user_line()}"
