"""What a traced call does with DTensors.

A rank with an empty part runs no kernel for it, so its graph would not show all of that.
"""

from collections.abc import Iterable
from typing import Any, final
from zlib import crc32

import torch

from dtensor._planning.call import flattened
from dtensor._runtime.labels import active_ledger, label_of
from dtensor._runtime.sharded import Sharded
from dtensor._runtime.steps import salt_of
from dtensor._torch import Operator
from funcol._internals import expect_equal_in_graph

Ranks = tuple[int, ...]


@final
class Uses:
    """Made before the call, with all the objects that it can get at.

    A replay's collectives all carry one label. So the trace claims, and each replay with it, that
    the ranks have run the same operators since the last collective, with the same numbers.

    Attributes:
        labels: By id, those that the DTensors had before the call.
        met: By id, those of them that it has computed with or sent, in that order.
        hashes: For the ranks of each mesh, one of the operators on it so far.
    """

    def __init__(self, earlier: Iterable[Any]) -> None:
        tensors = [each for each in earlier if type(each) is Sharded._public]
        self._writes = {id(each): each._shared_memory().writes for each in tensors}
        self.labels = {id(each): label_of(each) for each in tensors}
        self.met: dict[int, Sharded] = {}
        self.hashes: dict[Ranks, int] = {}
        self._unclaimed: set[Ranks] = set()
        self._floats: set[tuple[Any, ...]] = set()

    def meet(self, tensor: Sharded) -> None:
        if id(tensor) in self._writes:
            self.met.setdefault(id(tensor), tensor)

    def is_written(self, tensor: Sharded) -> bool:
        return tensor._shared_memory().writes != self._writes[id(tensor)]

    def note(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """For an operator on DTensors, or a collective, that is about to run."""
        if op.namespace.startswith("funcol_"):
            while self._unclaimed:
                self._unclaimed.remove(ranks := min(self._unclaimed))
                _claim(self.hashes[ranks], ranks, "a captured step, as the hash of its operators,")
        items, ledger = flattened((args, kwargs)), active_ledger()
        tensors = [item for item in items if type(item) is Sharded._public]
        for tensor in tensors:
            self.meet(tensor)
        ranks = tensors[0]._layout.mesh.ranks if tensors else ()
        if ledger is None or len(ranks) < 2 or ledger.rank not in ranks:
            return
        self.hashes[ranks] = crc32(b"%d" % salt_of(op, items), self.hashes.get(ranks, 0))
        self._unclaimed.add(ranks)
        for number in (
            item for item in items if type(item) is float
        ):  # Their last bits may differ.
            if (key := (op, ranks, repr(number))) not in self._floats:
                self._floats.add(key)
                _claim(number, ranks, f"{op} in a captured step")


def _claim(number: float, ranks: Ranks, what: str) -> None:
    dtype = torch.int64 if type(number) is int else torch.float64
    expect_equal_in_graph(torch.tensor(number, dtype=dtype, device="cpu"), list(ranks), what)
