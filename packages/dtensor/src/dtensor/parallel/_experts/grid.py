"""Layouts on just those dimensions of a root mesh that a call concerns.

Along any other, ranks may have batches of their own, so no tensor may count as replicated there.
"""

from collections.abc import Mapping
from typing import Any

from dtensor._caches import cached
from dtensor._conversion import boundary
from dtensor._conversion.data_mesh import dims_within, restricted
from dtensor._conversion.gradients import reduce_gradient_once
from dtensor._conversion.transforms import layout_of
from dtensor._layout.launch import get_rank
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.meshes import dims_in, lifted, root_dims, root_of
from dtensor._layout.placement import REPLICATE, Partial, Placement
from dtensor._runtime.sharded import Sharded
from dtensor._torch import is_differentiated

Along = dict[int, Placement]
"""Placements by dimension of the root mesh, with an outer split before an inner one."""


def along(layout: Layout | None, root: DeviceMesh) -> Along:
    """How `layout` lies, on a mesh that fits `root`. A plain tensor concerns no dimension."""
    if layout is None:
        return {}
    dims = dims_in(layout.mesh, root) or ()
    return {dims[m]: layout.placements[m] for m in layout.order}


def laid(root: DeviceMesh, placements: Mapping[int, Placement], shape: Any, dtype: Any) -> Layout:
    return _laid(root, tuple(placements.items()), tuple(shape), dtype, get_rank())


@cached
def _laid(root: DeviceMesh, pairs: tuple[Any, ...], shape: Any, dtype: Any, rank: int) -> Layout:
    given = dict(pairs)
    placements = [given.get(m, REPLICATE) for m in range(root.ndim)]
    order = [*given, *(m for m in range(root.ndim) if m not in given)]
    return restricted(Layout.of(root, placements, shape, dtype, order=order), sorted(given))


def part_of(
    tensor: Any, root: DeviceMesh, placements: Along, terms: Along, *, at_once: bool
) -> Any:
    """The caller's part of `tensor` under `placements`, and whole along its other dimensions.

    Its gradient lies likewise, but as `terms` where those say. With `at_once` they are added up
    as soon as the gradient of `tensor` is complete.
    """
    present = along(layout := layout_of(tensor), root)
    wanted = placements | {m: REPLICATE for m in (*present, *terms) if m not in placements}
    grad = wanted | {m: p for m, p in terms.items() if wanted[m] == REPLICATE}
    is_tracked = is_differentiated(tensor)
    if layout is None:
        is_cut = any(p != REPLICATE for p in wanted.values())
        if not is_cut and not (is_tracked and Partial() in grad.values()):
            return tensor
        layout = laid(root, dict.fromkeys(grad, REPLICATE), tensor.shape, tensor.dtype)
        tensor = boundary.trusted(boundary.as_sharded(tensor, layout))
    elif at_once and is_tracked and isinstance(tensor, Sharded):
        reduce_gradient_once(tensor)
    target = laid(root, wanted, tensor.shape, tensor.dtype)
    source, goal = lifted(layout, root), lifted(target, root)
    if (source.placements, source.splits) != (goal.placements, goal.splits):
        tensor = boundary.redistribute(tensor, target)
    if not is_tracked:
        return boundary.to_local(tensor)
    return boundary.to_terms(tensor, laid(root, grad, tensor.shape, tensor.dtype))


def position_in(mesh: DeviceMesh, given: DeviceMesh, position: int | None) -> int | None:
    """The position in `mesh` that is in line with one in `given`; the first where that is open."""
    if position is None or mesh == given:
        return position
    root, found = root_of(mesh), 0
    coordinate = root.coordinate_of(given.ranks[position]) or ()
    known = dims_within(root, given, get_rank())
    for dim in root_dims(mesh):
        found = found * root.shape[dim] + (coordinate[dim] if dim in known else 0)
    return found
