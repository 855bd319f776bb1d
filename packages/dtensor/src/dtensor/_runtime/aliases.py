"""What a DTensor shares with its views, so that no write is lost.

Most views are views of the local tensor too, and need nothing more. A view that took
communication is a view of a *mirror*: its base, moved to where the view could be made. A write
through such a view is published to the base at once. A write to any other alias leaves the mirror
stale, and its next reader refreshes it. All ranks count the same writes, so all agree on when.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, final
from weakref import ref

import torch
from torch import Tensor

from dtensor._communication.oversight import Notice, announce
from dtensor._layout.layout import Layout
from dtensor._runtime.pieces import copy_into

Flips = tuple[tuple[Callable[[Tensor], Tensor], torch.dtype], ...]
"""Conjugations and negations, in order, each with the dtype of the values that it applies to."""


@final
class Memory:
    """The record that all aliases share: the tensor that they descend from, and a write count."""

    __slots__ = ("family", "layout", "lent", "local", "loose", "mirrors", "tie", "writes")

    def __init__(self, local: Tensor, layout: Layout) -> None:
        self.local, self.layout, self.writes = local, layout, 0
        self.loose: list[ref[Tensor]] = []
        self.mirrors = 0
        self.lent = False  # Whether a compiled graph has seen a local tensor.
        # For `_compile/ties.py`. Only a compiler's stand-in has a tie, which forbids writes.
        self.family: Any = None
        self.tie: Any = None


@final
class Link:
    """One direction of the copying between a base and its mirror."""

    def __init__(self, convert: Callable[[Tensor], Tensor], notice: Notice | None) -> None:
        self._convert, self._notice = convert, notice

    def __call__(self, local: Tensor) -> Tensor:
        if self._notice is not None:
            announce(self._notice)
        return self._convert(local)


class Mirror:
    """A copy of `base` that is kept equal to it. `parent` is the mirror that `base` is a view of.

    `flips` lead from the values in `memory` to its own, which differ where it is a conjugate.
    """

    def __init__(
        self,
        memory: Memory,
        parent: "Mirror | None",
        base: Tensor,
        pull: Link,
        push: Link,
        flips: Flips,
    ) -> None:
        self.memory, self.parent, self.flips = memory, parent, flips
        memory.mirrors += 1
        self._base, self._pull, self._push = base, pull, push
        # An inference tensor could not be refreshed once inference mode has ended.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            self.local = pull(base)
        self._seen = memory.writes

    def __del__(self) -> None:
        self.memory.mirrors -= 1

    @property
    def is_stale(self) -> bool:
        return self._seen != self.memory.writes

    def refresh(self) -> None:
        if self.is_stale:
            if self.parent is not None:
                self.parent.refresh()
            copy_into(self.local, self._pull(self._base))
            self._seen = self.memory.writes

    def publish(self) -> None:
        copy_into(self._base, self._push(self.local))
        self._seen = self.memory.writes
        if self.parent is not None:
            self.parent.publish()
