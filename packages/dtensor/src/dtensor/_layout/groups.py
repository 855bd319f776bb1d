"""A mesh dimension seen as two: across groups of neighbouring ranks, and within each group.

Such a mesh is known by the names of those two, so it stays a plain value that files can hold.
"""

from collections.abc import Sequence
from typing import TypeVar

from dtensor._caches import cached
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh, rebuild_mesh

_ACROSS, _WITHIN = "/groups", "/members"

_Item = TypeVar("_Item")


def grouped(mesh: DeviceMesh, size: int) -> DeviceMesh:
    """The 1-D `mesh` as groups of `size` ranks. Its root keeps its other dimensions."""
    root, (at,) = mesh.origin or (mesh, (0,))
    names = list(root._lines_from())
    shape, pair = (mesh.size() // size, size), (names[at] + _ACROSS, names[at] + _WITHIN)
    fine = rebuild_mesh(
        root.device_type, root.ranks, _put(root.shape, at, 1, shape), _put(names, at, 1, pair)
    )
    if mesh.origin is None:
        return fine
    return rebuild_mesh(mesh.device_type, mesh.ranks, shape, pair, (fine, (at, at + 1)))


@cached
def members_dim(mesh: DeviceMesh) -> int | None:
    """The dimension that runs within a group, if there are groups. That across them is before."""
    names = mesh.mesh_dim_names or ()
    pairs = (m for m in range(1, len(names)) if names[m].endswith(_WITHIN))
    return next((m for m in pairs if names[m - 1].endswith(_ACROSS)), None)


@cached
def ungrouped(root: DeviceMesh) -> DeviceMesh | None:
    """The root that `grouped` made this one from, if it did."""
    if (at := members_dim(root)) is None:
        return None
    names = root.mesh_dim_names or ()
    shape = _put(root.shape, at - 1, 2, [root.shape[at - 1] * root.shape[at]])
    names = _put(names, at - 1, 2, [names[at].removesuffix(_WITHIN)])
    return rebuild_mesh(root.device_type, root.ranks, shape, names)


def merged(layout: Layout) -> Layout | None:
    """A layout on a root with groups as one on the root without, unless they split it."""
    at, coarse = members_dim(layout.mesh), ungrouped(layout.mesh)
    if at is None or coarse is None:
        return None
    pair = {layout.placements[m] for m in (at - 1, at) if layout.mesh.shape[m] > 1}
    placement = pair.pop() if pair else layout.placements[at]
    if pair or placement.is_shard():
        return None
    order = [m - (m > at) for m in layout.order if m != at]
    return layout.placed(_put(layout.placements, at - 1, 2, [placement]), order, coarse)


def refined(layout: Layout, fine: DeviceMesh) -> Layout | None:
    """A layout on `ungrouped(fine)` as one on `fine`, unless the grouped dimension splits it."""
    at = members_dim(fine)
    if at is None or (placement := layout.placements[at - 1]).is_shard():
        return None
    order = [*(m + (m >= at) for m in layout.order), at]
    return layout.placed(_put(layout.placements, at, 0, [placement]), order, fine)


def _put(items: Sequence[_Item], at: int, count: int, new: Sequence[_Item]) -> tuple[_Item, ...]:
    return (*items[:at], *new, *items[at + count :])
