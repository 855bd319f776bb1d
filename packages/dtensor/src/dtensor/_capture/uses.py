"""What a traced call does with DTensors. A rank with an empty part runs no kernel for it, so its
graph would not tell it what the other ranks know.
"""

from collections.abc import Iterable
from typing import Any, final

import torch

from dtensor._planning.call import flattened
from dtensor._runtime.labels import active_ledger
from dtensor._runtime.sharded import Sharded
from dtensor._torch import Operator
from funcol._internals import expect_equal_in_graph


@final
class Uses:
    """Made before the call, with all the objects that it can get at.

    Attributes:
        met: By id, those DTensors that it has computed with or sent, in that order.
        has_peers: Whether it has computed with any DTensor that other ranks share.
    """

    def __init__(self, earlier: Iterable[Any]) -> None:
        tensors = (each for each in earlier if type(each) is Sharded._public)
        self._writes = {id(each): each._shared_memory().writes for each in tensors}
        self._claimed: set[tuple[Any, ...]] = set()
        self.met: dict[int, Sharded] = {}
        self.has_peers = False

    def meet(self, tensor: Sharded) -> None:
        if id(tensor) in self._writes:
            self.met.setdefault(id(tensor), tensor)

    def is_written(self, tensor: Sharded) -> bool:
        return tensor._shared_memory().writes != self._writes[id(tensor)]

    def note(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        items, ledger = flattened((args, kwargs)), active_ledger()
        tensors = [item for item in items if type(item) is Sharded._public]
        for tensor in tensors:
            self.meet(tensor)
        ranks = tensors[0]._layout.mesh.ranks if tensors else ()
        if ledger is not None and len(ranks) > 1 and ledger.rank in ranks:
            self.has_peers = True
            self._claim_numbers(op, items, ranks)

    def _claim_numbers(self, op: Operator, items: list[Any], ranks: tuple[int, ...]) -> None:
        """Each set of them once. A replay's label does not say which program it comes from."""
        for kind, dtype in ((int, torch.int64), (float, torch.float64)):
            numbers = [item for item in items if type(item) is kind]
            if numbers and (key := (op, ranks, repr(numbers))) not in self._claimed:
                self._claimed.add(key)
                # Floats are compared by a norm, in which a large one would hide a small one.
                for values in [numbers] if kind is int else numbers:
                    tensor = torch.tensor(values, dtype=dtype, device="cpu")
                    expect_equal_in_graph(tensor, list(ranks), f"{op} in a captured step")
