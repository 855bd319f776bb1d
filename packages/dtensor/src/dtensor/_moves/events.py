"""Telling whoever listens about communication that the user did not ask for."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from dtensor._errors import GatherWarning, ShardingError
from dtensor._layout.layout import Layout
from dtensor._torch import FakeTensor, get_thread_state, set_thread_state
from dtensor._torch.symbols import size_hint

_LISTENERS = "dtensor.listeners"
_AUDITOR = "dtensor.auditor"
_LARGE = 2**20
_warned: set[str] = set()


class CommEvent(NamedTuple):
    """Communication that is about to start."""

    cause: str
    """The operator, or what else needs it."""
    moves: Sequence[tuple[Layout, Layout]]
    """From where to where operands move. There are none if the operator itself communicates."""
    is_last_resort: bool = False


class ControlCollective(NamedTuple):
    """A small collective that keeps the ranks in step. Dispatch modes do not see it."""

    purpose: str
    kind: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    ranks: Sequence[int]


class Auditor(Protocol):
    """What accounts for every collective, as `debug.explain` does."""

    is_predicting: bool
    """Whether tensors are fake, and yet each call is to go the way that it goes on real ones."""

    def note_upkeep(self, upkeep: ControlCollective) -> None: ...

    def note_hook(self, tensor: Tensor) -> None:
        """The current call is the reason for a hook that may move the gradient of `tensor`."""


@contextlib.contextmanager
def audited_by(auditor: Auditor) -> Iterator[None]:
    before = current_auditor()
    set_thread_state(_AUDITOR, auditor)
    try:
        yield
    finally:
        set_thread_state(_AUDITOR, before)


def current_auditor() -> Auditor | None:
    auditor: Auditor | None = get_thread_state(_AUDITOR)
    return auditor


def is_predicting() -> bool:
    return (auditor := current_auditor()) is not None and auditor.is_predicting


def counts_as_real(tensor: Any) -> bool:
    """Whether `tensor` is of no subclass, or is a prediction's stand-in for such a tensor."""
    return type(tensor) is Tensor or (type(tensor) is FakeTensor and is_predicting())


def declare(upkeep: ControlCollective) -> None:
    if (auditor := current_auditor()) is not None:
        auditor.note_upkeep(upkeep)


def listening(listener: Callable[[CommEvent], None]) -> contextlib.AbstractContextManager[None]:
    """Call `listener` for this thread's notices, those of its backward passes included."""
    return _listeners(lambda before: (*before, listener))


def asked_for() -> contextlib.AbstractContextManager[None]:
    """Let operators communicate in strict mode, on behalf of a call that plainly asks for it."""
    return _listeners(lambda before: tuple(x for x in before if x is not _refuse))


@contextlib.contextmanager
def _listeners(change: Callable[[tuple[Any, ...]], tuple[Any, ...]]) -> Iterator[None]:
    before = get_thread_state(_LISTENERS)
    set_thread_state(_LISTENERS, change(before or ()))
    try:
        yield
    finally:
        set_thread_state(_LISTENERS, before)


def announce(notice: CommEvent) -> None:
    """Tell the listeners, of which strict mode's raises, and warn of a large last resort."""
    for listener in get_thread_state(_LISTENERS) or ():
        listener(notice)
    if notice.is_last_resort and notice.cause not in _warned:
        size = sum(math.prod(map(size_hint, t.shape)) * t.dtype.itemsize for _, t in notice.moves)
        if size >= _LARGE:
            _warned.add(notice.cause)
            warnings.warn(
                f"{notice.cause} has no sharding rule for this call, so every rank gathers "
                f"{size / 2**20:.1f} MiB and runs it whole. Give it one with dtensor.rule.",
                GatherWarning,
                stacklevel=2,
            )


def strict() -> contextlib.AbstractContextManager[None]:
    """A context, or decorator, in which an operator that needs communication raises instead.

    What asks for communication in so many words still works: `redistribute`, `full_tensor`,
    `distribute_tensor`, the parallel styles, their gradients, and reading a Python value.

    Raises:
        ShardingError: On every rank, before anything is sent, with the operator's name.

    Example:
        >>> import torch, funcol
        >>> from dtensor import Shard, distribute_tensor, init_device_mesh, strict
        >>> def main():
        ...     x = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (2,)), [Shard(0)])
        ...     with strict():
        ...         return (x * 2).flip(0)
        >>> funcol.simulate(main, 2)  # doctest: +IGNORE_EXCEPTION_DETAIL
        Traceback (most recent call last):
        ShardingError: aten.flip.default needs communication, which strict mode refuses: ...
    """
    return listening(_refuse)


def is_strict() -> bool:
    return _refuse in (get_thread_state(_LISTENERS) or ())


def _refuse(notice: CommEvent) -> None:
    moves = "; ".join(f"{source} must become {target}" for source, target in notice.moves)
    reason = moves or "it combines values across a sharded dimension"
    if notice.is_last_resort:
        reason = f"it has no sharding rule for this call, so {reason}"
    raise ShardingError(
        f"{notice.cause} needs communication, which strict mode refuses: {reason}. Call "
        "redistribute() on its operands first, or move it out of `with strict():`."
    )
