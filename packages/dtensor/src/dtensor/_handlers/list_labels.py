"""The claims and labels of a call on lists, which may have thousands of tensors.

The indices on one mesh count as one call. Of its tensors, only one of each list and the unusual
ones take the way of `_runtime/steps.py`. The labels of the rest are mixed in at once.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._planning.record import Record
from dtensor._runtime.claims import claim_replicas
from dtensor._runtime.labels import active_ledger, label_of
from dtensor._runtime.sharded import Sharded
from dtensor._runtime.steps import label_call, step_of
from funcol._internals import Label, derive

Layouts = list[Layout | None]
"""Those of a list's tensors, with None for a plain one."""


class Part(NamedTuple):
    """The part of a call that is on one mesh."""

    indices: Sequence[int]
    own: set[int]
    """The identities of the layouts on that mesh."""
    mesh: DeviceMesh
    label: Label

    def give(self, lists: list[list[Any]]) -> None:
        """Label what the call has written or made."""
        cls, own, mesh = Sharded._public, self.own, self.mesh
        for place, tensors in enumerate(lists):
            label = derive(place, self.label)
            for index in self.indices:
                tensor = tensors[index]
                if type(tensor) is cls and (id(x := tensor._layout) in own or x.mesh == mesh):
                    if tensor._memory is None:
                        tensor._label = derive(index, label)
                    else:
                        tensor._memory.label = derive(index, label)


def layouts_of(tensors: list[Any]) -> Layouts:
    cls = Sharded._public
    return [tensor._layout if type(tensor) is cls else None for tensor in tensors]


def distinct(layouts: Layouts) -> dict[int, Layout | None]:
    """By identity, since one with a symbolic size has no hash."""
    return dict(zip(map(id, layouts), layouts, strict=True))


def label_lists(
    record: Record, args: list[Any], kwargs: dict[str, Any], layouts: dict[int, Layouts]
) -> list[Part]:
    """Make the claims of a call that is about to run. `layouts` has the places of its lists."""
    if active_ledger() is None:
        return []
    parts = []
    kinds = {place: distinct(column) for place, column in layouts.items()}
    for mesh, indices in _by_mesh(layouts, kinds).items():
        own = {id(x) for kind in kinds.values() for x in kind.values() if x and x.mesh == mesh}
        brief, labels = [_cut(arg, indices) for arg in args], list[Label]()
        for place, column in layouts.items():
            usual, others = brief[place], []
            if not kinds[place].keys() <= own:
                pairs = list(zip(usual, _cut(column, indices), strict=True))
                usual = [tensor for tensor, layout in pairs if id(layout) in own]
                others = _joined([tensor for tensor, layout in pairs if id(layout) not in own])
            if record.schema.names[place] not in record.schema.written:
                for tensor in [tensor for tensor in usual if tensor._is_doubted]:
                    claim_replicas(tensor)
            labels += [t._label if t._memory is None else label_of(t) for t in usual]
            brief[place] = usual[:1] + others
        step = step_of(record, brief, kwargs)
        if step is not None and (label := label_call(step, record, brief, kwargs)):
            parts.append(Part(indices, own, mesh, derive(1, label, *labels)))
    return parts


def _by_mesh(
    layouts: dict[int, Layouts], kinds: dict[int, dict[int, Layout | None]]
) -> dict[DeviceMesh, Sequence[int]]:
    """The indices, by the mesh of their first DTensor. One with none is the rank's own."""
    first = next(iter(layouts))
    meshes = {layout.mesh if layout else None for layout in kinds[first].values()}
    if len(meshes) == 1 and (mesh := meshes.pop()) is not None:
        return {mesh: range(len(layouts[first]))}
    found: dict[DeviceMesh, Any] = defaultdict(list)
    for index, row in enumerate(zip(*layouts.values(), strict=True)):
        if (layout := next(filter(None, row), None)) is not None:
            found[layout.mesh].append(index)
    return found


def _cut(arg: Any, indices: Sequence[int]) -> Any:
    is_longer = isinstance(arg, list) and len(arg) > len(indices)
    return [arg[index] for index in indices] if is_longer else arg


def _joined(tensors: list[Any]) -> list[Any]:
    """Plain numbers, such as an optimizer's counts of steps, make one claim."""
    kinds = {(type(tensor), tensor.ndim, tensor.dtype, tensor.device) for tensor in tensors}
    are_numbers = len(kinds) == 1 < len(tensors) and kinds.pop()[:2] == (Tensor, 0)
    return [torch.stack(tensors)] if are_numbers else tensors
