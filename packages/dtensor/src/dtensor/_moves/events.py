"""Telling whoever listens about communication that the user did not ask for."""

import contextlib
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from dtensor._errors import GatherWarning, ShardingError
from dtensor._layout.layout import Layout
from dtensor._torch import changed_thread_state, get_thread_state
from dtensor._torch.symbols import size_hint

_LISTENERS = "dtensor.listeners"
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
    group: Any


Event = CommEvent | ControlCollective


def listening(listener: Callable[[Event], None]) -> contextlib.AbstractContextManager[None]:
    """Call `listener` for this thread's events, those of its backward passes included."""
    return changed_thread_state(_LISTENERS, lambda before: (*(before or ()), listener))


def asked_for() -> contextlib.AbstractContextManager[None]:
    """Let operators communicate in strict mode, on behalf of a call that plainly asks for it."""
    return changed_thread_state(_LISTENERS, lambda old: [x for x in old or () if x is not _refuse])


def announce(event: Event) -> None:
    """Tell the listeners, of which strict mode's raises, and warn of a large last resort."""
    for listener in get_thread_state(_LISTENERS) or ():
        listener(event)
    if isinstance(event, CommEvent) and event.is_last_resort and event.cause not in _warned:
        size = sum(math.prod(map(size_hint, t.shape)) * t.dtype.itemsize for _, t in event.moves)
        if size >= _LARGE:
            _warned.add(event.cause)
            warnings.warn(
                f"{event.cause} has no sharding rule for this call, so every rank gathers "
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


def is_heard() -> bool:
    """Whether anything but strict mode listens."""
    return any(listener is not _refuse for listener in get_thread_state(_LISTENERS) or ())


def _refuse(event: Event) -> None:
    if isinstance(event, ControlCollective):
        return
    moves = "; ".join(f"{source} must become {target}" for source, target in event.moves)
    reason = moves or "it combines values across a sharded dimension"
    if event.is_last_resort:
        reason = f"it has no sharding rule for this call, so {reason}"
    raise ShardingError(
        f"{event.cause} needs communication, which strict mode refuses: {reason}. Call "
        "redistribute() on its operands first, or move it out of `with strict():`."
    )
