"""How ranks keep checking each other across captured calls.

A replay repeats the claims of its trace, and counts as one operation on all the DTensors that it
reads. Labels follow the operators in any other call, so they are compared only between ranks that
have replayed the same calls.
"""

import operator
from collections.abc import Sequence
from typing import Any, final

import torch

from dtensor._capture.tensors import require_simple
from dtensor._planning.call import flattened
from dtensor._runtime.claims import claim_replicas
from dtensor._runtime.labels import active_ledger, label_of
from dtensor._runtime.sharded import Sharded
from dtensor._torch import Operator
from funcol._internals import OPAQUE, Label, derive, expect_equal_in_graph

_MARKS = operator.attrgetter("label", "exposed_mirrors")


@final
class Numbers:
    """Claims the Python numbers that a trace gives to DTensors' operators, each set of them once.

    Labels would tell such ranks apart, but a replay's label knows nothing of its program.
    """

    def __init__(self) -> None:
        self.has_met_peers = False
        self._claimed: set[tuple[Any, ...]] = set()

    def claim(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        items, ledger = flattened((args, kwargs)), active_ledger()
        ranks = next((x._layout.mesh.ranks for x in items if type(x) is Sharded._public), ())
        if ledger is None or len(ranks) < 2 or ledger.rank not in ranks:
            return
        self.has_met_peers = True
        for kind, dtype in ((int, torch.int64), (float, torch.float64)):
            numbers = [item for item in items if type(item) is kind]
            if numbers and (key := (op, ranks, repr(numbers))) not in self._claimed:
                self._claimed.add(key)
                # Floats of one call may be of very different sizes, and are compared by a norm.
                for values in [numbers] if kind is int else numbers:
                    tensor = torch.tensor(values, dtype=dtype, device="cpu")
                    expect_equal_in_graph(tensor, list(ranks), f"{op} in a captured step")


@final
class Subject:
    """The label of a replay, and the ranks that all have it."""

    def __init__(self, given: Sequence[Sharded], found: Sequence[Sharded]) -> None:
        self._found, self._memories = found, [each._shared_memory() for each in found]
        meshes = (each._layout.mesh.ranks for each in (*given, *found))
        self._ranks: tuple[int, ...] = next(meshes, ())
        self._marks: list[Any] | None = None
        self._label = OPAQUE

    def refresh(self) -> None:
        """Look at the tensors around the function. `TraceError` says that they need eager code."""
        if (marks := list(map(_MARKS, self._memories))) != self._marks:
            for tensor in self._found:
                require_simple(tensor)
            self._marks, self._label = marks, derive(0, OPAQUE, *self._labels(self._found))

    def of(self, given: Sequence[Sharded]) -> tuple[Label, tuple[int, ...]]:
        for tensor in given:
            if tensor._is_doubted:
                claim_replicas(tensor)
        return derive(0, self._label, *self._labels(given)), self._ranks

    def _labels(self, tensors: Sequence[Sharded]) -> list[Label]:
        return [label_of(each) for each in tensors if each._layout.mesh.ranks == self._ranks]
