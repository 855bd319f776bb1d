"""Views that took communication, at the edge of a graph.

A graph takes and returns local tensors alone, so it cannot keep a mirror equal to a base on the
other side. A tensor whose aliases include a mirror therefore has an `AliasMarker` in its
flattened form. As a graph's input it may be read, and a write is left to eager code. As outputs, a
base and its mirror part ways, and reading one after a write to the other raises.
"""

import weakref
from typing import Any, final

from dtensor._errors import ShardingError
from dtensor._runtime.aliases import Mirror
from dtensor._runtime.sharded import Sharded
from dtensor._runtime.watch import Watch
from dtensor._torch import is_fake


@final
class AliasGroup:
    """What the markers of one memory share: the tensors that the latest call has made from them."""

    def __init__(self) -> None:
        self.calls = 0
        self.members: list[tuple[int, weakref.ref[Sharded]]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return AliasGroup, ()


@final
class AliasMarker:
    """All markers are equal, so a guard asks only whether there is one."""

    def __init__(self, group: AliasGroup, side: int) -> None:
        self.group, self.side = group, side
        self.last_call = -1

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AliasMarker)

    def __hash__(self) -> int:
        return 0

    def __reduce__(self) -> tuple[Any, ...]:
        return AliasMarker, (self.group, self.side)

    def __repr__(self) -> str:
        return "AliasMarker()"


def marker_of(tensor: Sharded) -> AliasMarker | None:
    memory, mirror = tensor._memory, tensor._mirror
    if memory is None or (mirror is None and not memory.mirrors and memory.marker is None):
        return None
    if memory.marker is not None and mirror is None:
        return AliasMarker(memory.marker.group, memory.marker.side)
    memory.alias_group = memory.alias_group or AliasGroup()
    return AliasMarker(memory.alias_group, 0 if mirror is None else id(mirror))


def restore(tensor: Sharded, marker: AliasMarker) -> None:
    """Give `tensor`, which was just unflattened, the limits that its `marker` stands for."""
    if is_fake(tensor._local_tensor):
        tensor._shared_memory().marker = marker
        return
    group = marker.group
    if marker.last_call == group.calls:  # A call uses each marker once, so this is the next call.
        group.calls, group.members = group.calls + 1, []
    marker.last_call = group.calls
    members = [(side, alias) for side, each in group.members if (alias := each()) is not None]
    members.append((marker.side, tensor))
    group.members = [(side, weakref.ref(alias)) for side, alias in members]
    if len(sides := {side for side, _ in members}) > 1:
        writes = [0]
        watches = [(side, Watch(alias._local_tensor)) for side, alias in members]
        severed = {
            side: _Severed(writes, [watch for other, watch in watches if other != side])
            for side in sides
        }
        for side, alias in members:
            alias._shared_memory()
            alias._mirror = severed[side]


@final
class _Severed(Mirror):
    """Stands where a mirror was, and can only tell that another side has been written to."""

    def __init__(self, writes: list[int], others: list[Watch]) -> None:
        self.parent, self.flips = None, ()
        self._writes, self._seen, self._others = writes, 0, others

    def __del__(self) -> None:
        """No memory has counted this one."""

    @property
    def is_stale(self) -> bool:
        changes = (watch.has_changed(by_value=True) for watch in self._others)
        return self._seen != self._writes[0] or any(changes)

    def expose(self, plain: Any) -> None:
        """The other sides watch this one anyway."""

    def catch_up(self) -> None:
        self.refresh()

    def refresh(self) -> None:
        if self.is_stale:
            raise ShardingError(
                "A compiled function returned this tensor together with an alias, and making the "
                "view took communication. The alias has been written to since, and this tensor "
                "cannot follow. Take the view outside the compiled function, or return a clone()."
            )

    def publish(self) -> None:
        self._seen = self._writes[0] = self._writes[0] + 1
