"""What a DTensor shares with its views, so that no write is lost.

Most views are views of the local tensor too, and need nothing more. A view that took
communication is a view of a *mirror*: its base, moved to where the view could be made. A write
through such a view is published to the base at once. A write to any other alias leaves the mirror
stale, and its next reader refreshes it. All ranks count the same writes, so all agree on when.

A write to a plain tensor from `to_local()`, or to one given to `from_local`, runs none of our code.
It is found at the next read of the other side, and is counted then.
"""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, final
from weakref import WeakValueDictionary, proxy

import torch
from torch import Tensor

from dtensor._errors import ShardingError
from dtensor._layout.layout import Layout
from dtensor._moves.moves import Move
from dtensor._moves.pieces import copy_into
from dtensor._runtime.watch import Watch, confirm_on_all_ranks
from dtensor._torch import count_aliases

Flips = tuple[tuple[Callable[[Tensor], Tensor], torch.dtype], ...]
"""Conjugations and negations, in order, each with the dtype of the values that it applies to."""


@final
class Memory:
    """The record that all aliases share: the tensor that they descend from, and a write count."""

    __slots__ = (
        *("__weakref__", "alias_group", "exposed_mirrors", "is_exposed", "is_parameter"),
        *("label", "layout", "local", "marker", "mirrors", "writes"),
    )

    def __init__(self, local: Tensor, layout: Layout, is_exposed: bool, label: bytes) -> None:
        self.local, self.layout, self.label, self.writes = local, layout, label, 0
        self.mirrors = 0
        self.is_exposed = is_exposed  # Whether the program has had a plain alias of `local`.
        self.exposed_mirrors: tuple[Mirror, ...] = ()  # Those that it may still write to.
        self.is_parameter = False  # Whether it is known to be a fully sharded parameter's.
        # For `_compile/alias_markers.py`. Only a stand-in has a marker, which forbids writes.
        self.alias_group: Any = None
        self.marker: Any = None

    def collect_writes(self, reader: "Mirror | None") -> None:
        """Publish what has been written to plain aliases of the mirrors other than `reader`."""
        for mirror in self.exposed_mirrors:
            if mirror is not reader:
                mirror.collect_write()


class Mirror:
    """A copy of `base` that is kept equal to it. `parent` is the mirror that `base` is a view of.

    `flips` lead from the values in `memory` to its own, which differ where it is a conjugate.
    """

    def __init__(
        self,
        memory: Memory,
        parent: "Mirror | None",
        base: Tensor,
        pull: Move,
        push: Move,
        flips: Flips,
    ) -> None:
        # Its views keep the memory alive, which in turn keeps an exposed mirror.
        self.memory: Memory = proxy(memory)
        self.parent, self.flips = parent, flips
        memory.mirrors += 1
        self._base, self._pull, self._push = base, pull, push
        self._own: Watch | None = None  # Of `local`, while it is exposed.
        # An inference tensor could not be refreshed once inference mode has ended.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            self.local = pull(base)
        self._holders = count_aliases(self.local) if type(self.local) is Tensor else 0
        self._mark_equal()

    def __del__(self) -> None:
        with suppress(ReferenceError):
            self.memory.mirrors -= 1

    def _mark_equal(self) -> None:
        self._seen, self._root = self.memory.writes, Watch(self.memory.local)
        if self._own is not None:
            self._own = Watch(self.local)

    @property
    def is_stale(self) -> bool:
        memory = self.memory
        return self._seen != memory.writes or self._root.has_changed(by_value=memory.is_exposed)

    def catch_up(self) -> None:
        """`refresh`, also after a write that has not been counted."""
        if not self.is_stale:
            return
        if self._is_written():
            self._refuse_write()
        if self._seen == self.memory.writes:
            self._count_local_write()
        self.refresh()

    def refresh(self) -> None:
        if self._seen != self.memory.writes:
            if self.parent is not None:
                self.parent.refresh()
            copy_into(self.local, self._pull(self._base))
            self._mark_equal()

    def publish(self) -> None:
        copy_into(self._base, self._push(self.local))
        if self.parent is not None:
            self.parent.publish()
        self._mark_equal()

    def expose(self, plain: Tensor) -> None:
        """Watch for writes, while `plain` or another alias of `local` is alive."""
        if self._own is None:
            self._own = Watch(self.local)
            self._plain: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
            self.memory.exposed_mirrors += (self,)
        self._plain[id(plain)] = plain

    def collect_write(self) -> None:
        if self._is_written():
            if self.is_stale:
                self._refuse_write()
            self._count_local_write()
            self.publish()
        # What `.data` or `numpy()` gave outlives the tensor that it came from.
        if not self._plain and count_aliases(self.local) <= self._holders:
            memory, self._own = self.memory, None
            memory.exposed_mirrors = tuple(m for m in memory.exposed_mirrors if m is not self)

    def _is_written(self) -> bool:
        return self._own is not None and self._own.has_changed(by_value=True)

    def _count_local_write(self) -> None:
        confirm_on_all_ranks(self.memory.layout.mesh)
        self.memory.writes += 1

    def _refuse_write(self) -> None:
        self._own = Watch(self.local)  # The next refresh undoes the write.
        raise ShardingError(
            "The result of to_local() on a view that took communication has been written to, but "
            "another alias had changed since the view was last read, so the write is dropped. "
            "Call to_local() again before each write, or write to the view itself."
        )
