"""Memory for large results.

The system clears and maps fresh memory a page at a time, which takes several times as long as the
collective that fills it. So the storages of recent large results are kept, and one is used again
once nothing else refers to it. They are PyTorch's own, so a result can be resized like any tensor.
"""

import abc
import functools
import math
import sys
import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple, final

import torch
from torch import Tensor, UntypedStorage

from funcol._extension import engine
from funcol._torch import empty_on_cpu
from subclass_core._internals import count_storage_users

# Below this, the C library's allocator keeps freed memory itself.
SMALLEST_KEPT_BYTES = 128 * 1024
_MOST_KEPT_BYTES = 128 * 1024 * 1024
_MOST_KEPT_STORAGES = 8


class Kept(NamedTuple):
    storage: UntypedStorage
    address: int
    nbytes: int

    @classmethod
    def of(cls, fresh: Tensor) -> "Kept":
        if engine is not None:
            engine.advise_huge_pages(fresh.data_ptr(), fresh.nbytes)
        return cls(fresh.untyped_storage(), fresh.data_ptr(), fresh.nbytes)

    def is_unused(self) -> bool:
        return self.count_references() == _UNUSED

    def count_references(self) -> tuple[int, int, int]:
        """Count tensors, and Python's references: a storage has only one Python object."""
        return (
            count_storage_users(self.storage),
            sys.getrefcount(self.storage),
            weakref.getweakrefcount(self.storage),
        )

    def is_unchanged(self) -> bool:
        """`resize_` and `share_memory_` swap the memory, and `numpy` fixes its size for good."""
        storage = self.storage
        same = storage.nbytes() == self.nbytes and storage.data_ptr() == self.address
        return same and storage.resizable() and not storage.is_shared()


# Measured, since the counts depend on the versions of Python and PyTorch.
_UNUSED = Kept(UntypedStorage(0, device="cpu"), 0, 0).count_references()


class Pool(abc.ABC):
    """Kept storages, within a bound that a subclass sets."""

    def __init__(self) -> None:
        self._kept: list[Kept] = []  # The latest first: it is the likeliest to be in the cache.
        self._lock = threading.Lock()

    def allocate(self, like: Tensor, shape: tuple[int, ...], slack: float = 1) -> Tensor:
        """Return `like.new_empty(shape)`, in memory that is mapped already if there is some.

        Its storage may have up to `slack` times its size.
        """
        nbytes = math.prod(shape) * like.element_size()
        # A wait for the lock would never end in a signal handler, or in a forked child.
        if nbytes < SMALLEST_KEPT_BYTES or not self._lock.acquire(blocking=False):
            return like.new_empty(shape)
        try:
            if kept := self._take(nbytes, nbytes * slack):
                self._kept.insert(0, kept)
                return empty_on_cpu((0,), (1,), like.dtype).set_(kept.storage).resize_(shape)
            has_room = self._make_room(nbytes)
            kept = Kept.of(result := like.new_empty(shape))
            if has_room:
                self._kept.insert(0, kept)
            return result
        finally:
            self._lock.release()

    def _take(self, least: int, most: float) -> Kept | None:
        best, kept = None, self._kept
        for index, each in enumerate(kept):
            if least <= each.nbytes <= most and each.is_unused():
                best, most = index, each.nbytes - 1
        return found if best is not None and (found := kept.pop(best)).is_unchanged() else None

    @abc.abstractmethod
    def _make_room(self, nbytes: int) -> bool:
        """Let go of storages, and tell whether one of this size may then be kept."""


@final
class ResultMemory(Pool):
    def _make_room(self, nbytes: int) -> bool:
        # A storage that has grown counts at its present size.
        while self._kept and (
            len(self._kept) >= _MOST_KEPT_STORAGES
            or nbytes + sum(kept.storage.nbytes() for kept in self._kept) > _MOST_KEPT_BYTES
        ):
            self._kept.pop()
        return nbytes <= _MOST_KEPT_BYTES


# One for the process, so that the bound does not grow with the number of groups.
result_memory = ResultMemory()


def allocator(dtype: torch.dtype, shape: tuple[int, ...]) -> Callable[[], Tensor]:
    """Return a function that makes contiguous, unfilled results."""
    if math.prod(shape) * dtype.itemsize >= SMALLEST_KEPT_BYTES:
        return functools.partial(result_memory.allocate, empty_on_cpu((0,), (1,), dtype), shape)
    lengths = [max(length, 1) for length in shape]
    strides = tuple([math.prod(lengths[dim + 1 :]) for dim in range(len(shape))])
    return functools.partial(empty_on_cpu, shape, strides, dtype)
