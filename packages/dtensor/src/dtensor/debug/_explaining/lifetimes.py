"""When each storage of a call comes and goes, counted in operators."""

import contextlib
import dataclasses
import enum
import functools
import gc
import threading
import weakref
from collections.abc import Iterator
from typing import Any, final

from torch import Tensor, UntypedStorage

from dtensor._layout.layout import Layout
from dtensor._tensor import DTensor
from dtensor.debug._torch import dense_parts, device_type_of


class Use(enum.IntEnum):
    """What memory is for. Of several uses, the first counts."""

    PARAMETERS = 0
    GRADIENTS = 1
    OPTIMIZER_STATE = 2
    ACTIVATIONS = 3
    OTHER = 4


@final
@dataclasses.dataclass(eq=False, slots=True)
class Allocation:
    """Memory that is held from the operator `start` to the operator `end`. 0 is before the call."""

    bytes: int
    device_type: str
    start: int
    last_seen: int
    end: int | None = None
    use: Use = Use.OTHER
    layout: Layout | None = None
    """That of the DTensor whose local tensor fills it."""
    storages: int = 0
    """How many stand for it: several, if stand-ins do."""
    is_reused: bool = False
    """Whether, with no mode to watch, it would come from the buffers that `fully_shard` keeps."""


@final
class Lifetimes:
    """It refers to storages weakly, and to no tensor."""

    def __init__(self) -> None:
        self.now = 0
        self.allocations: list[Allocation] = []
        self._live: dict[int, tuple[Allocation, int, object]] = {}
        self._collector: int | None = None

    def see(self, tensor: Tensor, use: Use = Use.OTHER) -> list[Allocation]:
        """The memory of `tensor`, which starts now if it is new."""
        layout = None
        if isinstance(tensor, DTensor):
            memory = tensor._memory if tensor._mirror is None else None
            layout = tensor._layout
            if memory is not None and not tensor._local_tensor.numel():
                # A rank with no part makes an empty tensor where the others take a view.
                tensor, layout = memory.local, memory.layout
        found = []
        for part in dense_parts(tensor):
            storage = part.untyped_storage()
            known, size, _ = self._live.get(id(storage), (None, None, None))
            if known is None or size != storage.nbytes():
                known = Allocation(storage.nbytes(), device_type_of(part), self.now, self.now)
                self.allocations.append(known)
                self._follow(storage, known)
            known.last_seen, known.use = self.now, min(known.use, use)
            if layout is not None and known.layout is None and part.nbytes == storage.nbytes():
                known.layout = layout
            found.append(known)
        return found

    def see_stand_ins(self, pairs: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
        """A stand-in is dense and has a storage of its own, where its original may be packed, or a
        view. So it takes the size of the original's memory, once for all that share that.
        """
        shared: dict[int, Allocation] = {}
        for original, stand_in in pairs:
            storages = [part.untyped_storage() for part in dense_parts(original)]
            for part in dense_parts(stand_in) if storages else ():
                if (known := shared.get(id(storages[0]))) is None:
                    (known,) = self.see(stand_in)
                    known.bytes = sum(storage.nbytes() for storage in storages)
                    if len(storages) == 1 and known.bytes != part.nbytes:
                        known.layout = None
                    shared[id(storages[0])] = known
                self._follow(part.untyped_storage(), known)
        return [stand_in for _, stand_in in pairs]

    def _follow(self, storage: UntypedStorage, allocation: Allocation) -> None:
        allocation.storages += 1
        if (key := id(storage)) in self._live:
            self._release(key)
        watch = weakref.ref(storage, functools.partial(self._release, key))
        self._live[key] = allocation, storage.nbytes(), watch

    def _release(self, key: int, _: object = None) -> None:
        allocation = self._live.pop(key)[0]
        allocation.storages -= 1
        if not allocation.storages:
            # When the collector comes is chance, and so is what PyTorch's fakes leave in cycles.
            is_garbage = self._collector == threading.get_ident() and allocation.start > 0
            allocation.end = allocation.last_seen if is_garbage else self.now

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        def collecting(phase: str, _: Any) -> None:
            self._collector = threading.get_ident() if phase == "start" else None

        gc.callbacks.append(collecting)
        try:
            yield
            left = (a for a in self.allocations if a.end is None and a.use >= Use.ACTIVATIONS)
            if any(a.start > 0 and a.last_seen < self.now for a in left):
                gc.collect()
        finally:
            gc.callbacks.remove(collecting)
            self._live.clear()
