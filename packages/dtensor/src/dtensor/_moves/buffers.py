"""Large buffers on the CPU that each training step needs again.

Fresh memory is mapped and cleared a page at a time, which takes longer than the copy that fills it.
So storages are kept, and one is used again once nothing else refers to it. An accelerator's
allocator does as much by itself.
"""

import math
import threading
from collections.abc import Sequence
from typing import final

import torch
from torch import Tensor

from dtensor._layout.strides import contiguous_strides
from funcol._internals import SMALLEST_KEPT_BYTES, Kept

_SLACK = 1.25


def most_kept(busiest: int, largest: int) -> int:
    """The bytes to keep, from the most that were in use at once and the largest buffer's.

    A model that holds all its units whole for a while must get that memory back.
    """
    return min(busiest, 6 * largest)


@final
class Buffers:
    def __init__(self) -> None:
        self._kept: list[Kept] = []  # The latest first: it is the likeliest to be in the cache.
        self._busiest = self._largest = 0
        self._lock = threading.Lock()

    def empty(self, shape: Sequence[int], dtype: torch.dtype, *, is_exact: bool) -> Tensor:
        """A contiguous tensor. Unless `is_exact`, its storage may be somewhat larger."""
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < SMALLEST_KEPT_BYTES:
            return torch.empty(shape, dtype=dtype, device="cpu")
        with self._lock:
            if (kept := self._take(nbytes, nbytes * (1 if is_exact else _SLACK))) is None:
                has_room = self._make_room(nbytes)
                kept = Kept.of(torch.empty(shape, dtype=dtype, device="cpu"))
            else:
                has_room = True
            if has_room:
                self._kept.insert(0, kept)
            blank = torch.empty(0, dtype=dtype, device="cpu")
            return blank.set_(kept.storage, 0, shape, contiguous_strides(shape))

    def clear(self) -> None:
        """It takes no lock, since the garbage collector may call it inside `empty`."""
        self._kept, self._busiest, self._largest = [], 0, 0

    def _take(self, least: int, most: float) -> Kept | None:
        fitting = (each for each in self._kept if least <= each.nbytes <= most and each.is_unused())
        if (found := min(fitting, key=lambda each: each.nbytes, default=None)) is None:
            return None
        self._kept = [each for each in self._kept if each is not found]
        return found if found.is_unchanged() else None

    def _make_room(self, nbytes: int) -> bool:
        kept = self._kept
        busy = nbytes + sum(each.nbytes for each in kept if not each.is_unused())
        self._busiest, self._largest = max(self._busiest, busy), max(self._largest, nbytes)
        room = most_kept(self._busiest, self._largest) - nbytes - sum(each.nbytes for each in kept)
        for index in reversed(range(len(kept))):
            if room < 0 and kept[index].is_unused():
                room += kept.pop(index).nbytes
        return room >= 0


buffers = Buffers()
"""One for the process, so that units share their memory whether or not they have a root."""
