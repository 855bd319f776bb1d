"""What a DTensor shares with its views, so that no write is lost.

Most views are views of the local tensor too, and need nothing more. A view that took
communication is a view of a *mirror*: its base, moved to where the view could be made. A write
through such a view is published to the base at once. A write to any other alias leaves the mirror
stale, and its next reader refreshes it. All ranks count the same writes, so all agree on when.
"""

from collections.abc import Callable
from typing import final
from weakref import ref

from torch import Tensor

from dtensor._layout.layout import Layout
from dtensor._runtime.oversight import Notice, announce
from dtensor._runtime.pieces import copy_into


@final
class Memory:
    """The record that all aliases share: the tensor that they descend from, and a write count."""

    __slots__ = ("layout", "local", "loose", "writes")

    def __init__(self, local: Tensor, layout: Layout) -> None:
        self.local, self.layout, self.writes = local, layout, 0
        self.loose: list[ref[Tensor]] = []


@final
class Link:
    """One direction of the copying between a base and its mirror."""

    def __init__(self, convert: Callable[[Tensor], Tensor], notice: Notice | None) -> None:
        self._convert, self._notice = convert, notice

    def __call__(self, local: Tensor) -> Tensor:
        if self._notice is not None:
            announce(self._notice)
        return self._convert(local)


@final
class Mirror:
    """A copy of `base` that is kept equal to it. `parent` is the mirror that `base` is a view of.

    Where the copy holds other values than its base, as a conjugate does, `origin` is its layout.
    """

    def __init__(
        self,
        memory: Memory,
        parent: "Mirror | None",
        base: Tensor,
        pull: Link,
        push: Link,
        origin: Layout | None = None,
    ) -> None:
        self.memory, self.parent, self.origin = memory, parent, origin
        self._base, self._pull, self._push = base, pull, push
        self.local = pull(base)
        self._seen = memory.writes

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
