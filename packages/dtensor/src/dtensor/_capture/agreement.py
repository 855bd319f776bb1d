"""How ranks keep checking each other across captured calls.

A replay repeats the claims of its trace, and counts as one operation on all the DTensors that it
reads. Labels follow the operators in any other call, so they are compared only between ranks that
have replayed the same calls.
"""

import operator
from collections.abc import Sequence
from typing import Any, final

from dtensor._capture.tensors import require_simple
from dtensor._runtime.claims import claim_replicas
from dtensor._runtime.labels import label_of
from dtensor._runtime.sharded import Sharded
from funcol._internals import OPAQUE, Label, derive

_MARKS = operator.attrgetter("label", "exposed_mirrors")


@final
class Subject:
    """The label of a replay, and the ranks that all have it."""

    def __init__(
        self, given: Sequence[Sharded], found: Sequence[Sharded], others: Sequence[Sharded]
    ) -> None:
        """`found` are those around the function that it has met; of `others` it has only parts."""
        self._found, self._all = found, [*found, *others]
        self._memories = [each._shared_memory() for each in self._all]
        meshes = (each._layout.mesh.ranks for each in (*given, *found))
        self._ranks: tuple[int, ...] = next(meshes, ())
        self._marks: list[Any] | None = None
        self._label = OPAQUE

    def refresh(self) -> None:
        """Look at the tensors around the function. `TraceError` says that they need eager code."""
        if (marks := list(map(_MARKS, self._memories))) != self._marks:
            for tensor in self._all:
                require_simple(tensor)
            self._marks, self._label = marks, derive(0, OPAQUE, *self._labels(self._found))

    def of(self, given: Sequence[Sharded]) -> tuple[Label, tuple[int, ...]]:
        for tensor in given:
            if tensor._is_doubted:
                claim_replicas(tensor)
        return derive(0, self._label, *self._labels(given)), self._ranks

    def _labels(self, tensors: Sequence[Sharded]) -> list[Label]:
        return [label_of(each) for each in tensors if each._layout.mesh.ranks == self._ranks]
