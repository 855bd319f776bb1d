"""Large buffers on the CPU that each training step needs again.

Fresh memory is mapped and cleared a page at a time, which takes longer than the copy that fills it.
So storages are kept, and one is used again once nothing else refers to it. An accelerator's
allocator does as much by itself.
"""

from typing import final

from funcol._internals import Pool


def most_kept(busiest: int, largest: int) -> int:
    """The bytes to keep, from the most that were in use at once and the largest buffer's.

    A model that holds all its units whole for a while must get that memory back.
    """
    return min(busiest, 6 * largest)


@final
class Buffers(Pool):
    _busiest = _largest = 0

    def clear(self) -> None:
        """It takes no lock, since the garbage collector may call it inside `allocate`."""
        self._kept, self._busiest, self._largest = [], 0, 0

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
