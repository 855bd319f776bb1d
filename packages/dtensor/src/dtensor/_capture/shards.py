"""What a replay does for the DTensors that it reads, writes and returns, beside its flat program.

It counts as one operation on all that it reads. A trace labels its results as a replay would, so
ranks that trace at different calls can go on comparing labels.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, final

from torch import Tensor

from dtensor._capture.tensors import attributes_of, is_value, require_simple
from dtensor._capture.uses import Ranks, Uses
from dtensor._layout.layout import Layout
from dtensor._runtime.aliases import Memory
from dtensor._runtime.claims import claim_replicas
from dtensor._runtime.labels import active_ledger, label_of, relabel
from dtensor._runtime.sharded import Sharded
from funcol._internals import OPAQUE, Label, derive, here
from proxy_trace import TraceError

_MARKS = operator.attrgetter("label", "exposed_mirrors")
_COPIED = ("_path", "_is_doubted", "_is_exposed", "_gathered")
_WRITTEN = 2**16  # The numbers of the tensors that are written to come after those of the results.


class Subject(NamedTuple):
    """The label of a call, and the ranks that all have it."""

    label: Label
    ranks: Ranks

    def mark(self, tensor: Sharded, number: int) -> None:
        ledger = active_ledger()
        assert ledger is not None, "a call has a label only while ranks are checked"
        source = self.label if tensor._layout.mesh.ranks == self.ranks else OPAQUE
        relabel(tensor, derive(number, source, ledger.now()))


def _sharded(objects: Any) -> list[Sharded]:
    return [each for each in objects if type(each) is Sharded._public]


@final
class Makers:
    """How a replay makes the DTensors among its results.

    Attributes:
        made: For each new memory, one of the trace's results that lies in it.
    """

    def __init__(self, objects: Sequence[Any], around: Mapping[int, Any]) -> None:
        self._bases: dict[Memory | None, list[Sharded]] = {}
        for tensor in {id(x): x for x in _sharded((*objects, *around.values()))}.values():
            self._bases.setdefault(tensor._memory, []).append(tensor)
        self._originals: dict[int, Sharded] = {}
        self.made: list[Sharded] = []

    def take_apart(self, value: Any) -> tuple[Any, Sequence[Any]] | None:
        if is_value(type(value)):
            return lambda: value, ()
        if type(value) is not Sharded._public:
            return None
        require_simple(value)
        if attributes_of(value):
            raise TraceError("It returns a DTensor that has attributes.")
        fields = {name: vars(value)[name] for name in _COPIED if vars(value).get(name) is not None}
        layout, local, memory = value._layout, value._local_tensor, value._memory
        if memory is None:
            self.made.append(self._originals.get(id(value), value))
            return functools.partial(_made, layout, fields, len(self.made)), [local]
        if memory not in self._bases:
            self._bases[memory] = [root := value._wrap(memory.local, memory.layout)]
            root._is_exposed, self._originals[id(root)] = memory.is_exposed, value
        if len(bases := self._bases[memory]) > 1:
            raise TraceError("It returns a view of memory that several of its tensors share.")
        return functools.partial(_viewed, layout, fields), [bases[0], local]


def _made(layout: Layout, fields: dict[str, Any], number: int, local: Tensor) -> Sharded:
    tensor = _with_fields(Sharded._wrap(local, layout), fields)
    if isinstance(subject := here.subject, Subject):
        subject.mark(tensor, number)
    return tensor


def _viewed(layout: Layout, fields: dict[str, Any], base: Sharded, local: Tensor) -> Sharded:
    return _with_fields(base._view(local, layout, None), fields)


def _with_fields(tensor: Sharded, fields: dict[str, Any]) -> Sharded:
    vars(tensor).update(fields)
    if "_gathered" in fields:
        tensor._gathered = {}
    return tensor


@final
class Shards:
    """The DTensors that were there before the call: its arguments, by position, and the others.

    Attributes:
        around: Those around the function of which it uses anything.
    """

    def __init__(
        self, objects: Sequence[Any], around: Mapping[int, Any], used: Sequence[Tensor], uses: Uses
    ) -> None:
        """`used` are the plain tensors that the flat program finds around the function."""
        self._given = [i for i, each in enumerate(objects) if type(each) is Sharded._public]
        self._found = [each for key, each in uses.met.items() if key in around]
        parts = set(map(id, used))
        others = (x for x in _sharded(around.values()) if id(x._local_tensor) in parts)
        self.around = [*self._found, *(each for each in others if id(each) not in uses.met)]
        self._memories = [each._shared_memory() for each in self.around]
        self._written_given = [i for i in self._given if uses.is_written(objects[i])]
        self._written_found = list(filter(uses.is_written, self._found))
        self._exposed = [i for i in self._given if objects[i]._shared_memory().is_exposed]
        meshes = (each._layout.mesh.ranks for each in (*_sharded(objects), *self._found))
        self._ranks: Ranks = next(meshes, next(iter(uses.hashes), ()))
        self._salt = uses.hashes.get(self._ranks, 0)
        self._marks: list[Any] | None = None
        self.refresh()

    def refresh(self) -> None:
        """Look at the tensors around the function. `TraceError` says that they need eager code."""
        if (marks := list(map(_MARKS, self._memories))) != self._marks:
            for tensor in self.around:
                require_simple(tensor)
            self._marks, self._label = marks, self._joined(OPAQUE, self._found, label_of)

    def subject(self, objects: Sequence[Any]) -> Subject | None:
        """Call it before a replay."""
        if active_ledger() is None:
            return None
        given = [objects[i] for i in self._given]
        for tensor in given:
            if tensor._is_doubted:
                claim_replicas(tensor)
        return Subject(self._joined(self._label, given, label_of), self._ranks)

    def written(self, objects: Sequence[Any]) -> list[Sharded]:
        return [*(objects[i] for i in self._written_given), *self._written_found]

    def finish(self, objects: Sequence[Any], subject: Subject | None) -> None:
        """Call it after a replay."""
        for number, tensor in enumerate(self.written(objects), _WRITTEN):
            if tensor._memory is not None:
                tensor._note_write()
            if subject is not None:
                subject.mark(tensor, number)
        for index in self._exposed:
            objects[index]._expose(None)

    def finish_trace(self, objects: Sequence[Any], uses: Uses, made: Sequence[Sharded]) -> None:
        def earlier(tensor: Sharded) -> Label:
            return uses.labels[id(tensor)]

        if active_ledger() is not None:
            label = self._joined(OPAQUE, self._found, earlier)
            subject = Subject(self._joined(label, _sharded(objects), earlier), self._ranks)
            for number, tensor in (
                *enumerate(made, 1),
                *enumerate(self.written(objects), _WRITTEN),
            ):
                subject.mark(tensor, number)

    def _joined(
        self, first: Label, tensors: Sequence[Sharded], label: Callable[[Sharded], Label]
    ) -> Label:
        shared = [label(each) for each in tensors if each._layout.mesh.ranks == self._ranks]
        return derive(self._salt, first, *shared)
