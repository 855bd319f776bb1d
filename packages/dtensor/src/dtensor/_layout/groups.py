"""A mesh dimension seen as two: across groups of neighbouring ranks, and within each group.

Such a mesh is known by the names of those two, so it stays a plain value that files can hold.
"""

from collections.abc import Sequence
from typing import TypeVar

from dtensor._caches import cached
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh, rebuild_mesh
from dtensor._layout.placement import REPLICATE, Placement

_ACROSS, _WITHIN = "/groups", "/members"

_Item = TypeVar("_Item")


def grouped(mesh: DeviceMesh, size: int, at: int = 0) -> DeviceMesh:
    """`mesh` with dimension `at` as groups of `size` ranks. Its root is changed alike."""
    names, origin = list(mesh._lines_from()), None
    shape = _put(mesh.shape, at, 1, [mesh.shape[at] // size, size])
    pair = [names[at] + _ACROSS, names[at] + _WITHIN]
    if mesh.origin is not None:
        root, dims = mesh.origin
        shifted = [m + (m > dims[at]) for m in dims]
        origin = grouped(root, size, dims[at]), _put(shifted, at + 1, 0, [dims[at] + 1])
    return rebuild_mesh(mesh.device_type, mesh.ranks, shape, _put(names, at, 1, pair), origin)


def dealt_to_groups(mesh: DeviceMesh, placements: Sequence[Placement]) -> list[Placement]:
    """`placements`, without a split across a single group. Views would keep it on any dimension."""
    at = members_dim(mesh)
    single = at - 1 if at is not None and mesh.shape[at - 1] == 1 else None
    return [REPLICATE if m == single else p for m, p in enumerate(placements)]


@cached
def members_dim(mesh: DeviceMesh) -> int | None:
    """The dimension that runs within a group, if there are groups. That across them is before."""
    names = mesh.mesh_dim_names or ()
    found = (m for m in range(1, len(names)) if str(names[m]).endswith(_WITHIN))
    return next((m for m in found if names[m - 1] == names[m].replace(_WITHIN, _ACROSS)), None)


@cached
def ungrouped(mesh: DeviceMesh) -> DeviceMesh:
    """The mesh that `grouped` made this one from, or else itself."""
    if (at := members_dim(mesh)) is None:
        return mesh
    names, origin = mesh.mesh_dim_names or (), None
    shape = _put(mesh.shape, at - 1, 2, [mesh.shape[at - 1] * mesh.shape[at]])
    names = _put(names, at - 1, 2, [names[at].removesuffix(_WITHIN)])
    if mesh.origin is not None:
        root, dims = mesh.origin
        origin = ungrouped(root), tuple(m - (m > dims[at]) for m in dims if m != dims[at])
    return rebuild_mesh(mesh.device_type, mesh.ranks, shape, names, origin)


def merged(layout: Layout) -> Layout | None:
    """The same parts on the mesh without groups; None if no one placement describes them."""
    if (at := members_dim(layout.mesh)) is None:
        return layout
    pair = {layout.placements[m] for m in (at - 1, at) if layout.mesh.shape[m] > 1}
    if len(pair) != 1 or (placement := pair.pop()).is_shard():
        return None
    order = [m - (m > at) for m in layout.order if m != at]
    placements = _put(layout.placements, at - 1, 2, [placement])
    return layout.placed(placements, order, ungrouped(layout.mesh))


def refined(layout: Layout, size: int, at: int) -> Layout | None:
    """The same parts on `grouped(layout.mesh, size, at)`; None if that dimension splits them."""
    if (placement := layout.placements[at]).is_shard():
        return None
    order = [*(m + (m > at) for m in layout.order), at + 1]
    placements = _put(layout.placements, at, 0, [placement])
    return layout.placed(placements, order, grouped(layout.mesh, size, at))


def _put(items: Sequence[_Item], at: int, count: int, new: Sequence[_Item]) -> tuple[_Item, ...]:
    return (*items[:at], *new, *items[at + count :])
