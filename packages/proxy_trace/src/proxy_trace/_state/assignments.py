"""The tensors that a function leaves in attributes and containers, which a replay leaves too.

Each is one more output of the graph, as a `.grad` is.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch import Size, Tensor

from proxy_trace._formulas import SYMBOLIC
from proxy_trace._state.guard import changed
from proxy_trace._state.holders import ABSENT, Autograd, Elements, Holder, Randomness
from proxy_trace._state.reach import Reach, Way
from subclass_core._internals import pytree

_NOT_ASSIGNED = (Autograd, Randomness)


@dataclass(frozen=True)
class Assignment:
    """A write to one entry, or one more element at the end of a list."""

    holder: Holder
    key: Any
    appends: bool
    structure: pytree.TreeSpec
    way: Way

    def check(self) -> None:
        """Raise if the function would now write to another object."""
        for holder, key in self.way:
            if (now := holder.read().get(key, ABSENT)) is not holder.before[key]:
                raise changed(key if holder.is_named else f"[{key!r}]", holder.before[key], now)

    def repeat(self, leaves: Iterator[Any]) -> None:
        value = pytree.tree_unflatten(islice(leaves, self.structure.num_leaves), self.structure)
        if self.appends:
            self.holder.owner.append(value)
        else:
            self.holder.write(self.holder.read() | {self.key: value})


class Assignments:
    """Made when the function has run.

    Attributes:
        found: The writes that a replay can repeat.
        leaves: Their values, in order.
        unrepeatable: The name of another write of something that the graph computes, or None.
    """

    def __init__(self, is_computed: Callable[[Tensor], bool]) -> None:
        self._is_computed = is_computed
        self.found: list[Assignment] = []
        self.leaves: list[Any] = []
        self.unrepeatable: str | None = None

    def collect(self, reach: Reach, roots: list[Any]) -> None:
        changes = {h: new for h, new in reach.changes().items() if type(h) not in _NOT_ASSIGNED}
        for holder, way in (reach.held_by(roots, into_ours=False) if changes else {}).items():
            for key, new in changes.get(holder, {}).items():
                if not self._is_from_graph(reach, new):
                    continue
                leaves, structure = pytree.tree_flatten(new, lambda x: isinstance(x, Size))
                opaque = (x for x in leaves if not isinstance(x, (Tensor, Size, *SYMBOLIC)))
                if _depends_on_past(holder, key, new) or self._is_from_graph(reach, list(opaque)):
                    name = key if holder.is_named else reach.objects[id(holder.owner)][0]
                    self.unrepeatable = self.unrepeatable or name or type(holder.owner).__name__
                    continue
                appends = type(holder) is Elements and key not in holder.before
                self.found.append(Assignment(holder, key, appends, structure, way))
                self.leaves += leaves

    def _is_from_graph(self, reach: Reach, value: Any) -> bool:
        new = (x for _, x in reach.new_within([value]).instances((Tensor, *SYMBOLIC)))
        return any(not isinstance(x, Tensor) or self._is_computed(x) for x in new)


def _depends_on_past(holder: Holder, key: Any, new: Any) -> bool:
    """Whether the write may be a `+=`, or a shift, whose result the next call would build on."""
    old = holder.before.get(key, ABSENT)
    owner = holder.owner
    is_shifted = old is not ABSENT and (
        isinstance(owner, deque) or (isinstance(owner, list) and len(owner) != len(holder.before))
    )
    if is_shifted or isinstance(owner, set):
        return True
    if type(old) is type(new) is tuple:
        return len(old) != len(new)
    return isinstance(old, int | float)
