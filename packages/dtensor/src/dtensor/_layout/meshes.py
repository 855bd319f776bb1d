"""Tensors on different meshes that meet in one call."""

from collections.abc import Sequence

from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh, rebuild_mesh
from dtensor._layout.placement import REPLICATE, Placement


def root_of(mesh: DeviceMesh) -> DeviceMesh:
    return mesh if mesh.origin is None else mesh.origin[0]


def lifted(layout: Layout) -> Layout:
    """A layout on a sub-mesh, as seen from its root: replicated along the other dimensions."""
    if layout.mesh.origin is None:
        return layout
    root, dims = layout.mesh.origin
    placements: list[Placement] = [REPLICATE] * root.ndim
    for dim, placement in zip(dims, layout.placements, strict=True):
        placements[dim] = placement
    order = [dims[m] for m in layout.order] + [m for m in range(root.ndim) if m not in dims]
    return layout.placed(placements, order, root)


def common_mesh(meshes: Sequence[DeviceMesh]) -> DeviceMesh:
    """The mesh that a call runs on: the first that has the ranks of all, else a row of them."""
    if meshes.count(meshes[0]) == len(meshes):
        return meshes[0]
    roots = [root_of(mesh) for mesh in meshes]
    ranks = tuple(sorted({rank for root in roots for rank in root.ranks}))
    covering = (root for root in roots if len(root.ranks) == len(ranks))
    return next(covering, None) or rebuild_mesh(roots[0].device_type, ranks, (len(ranks),))


def seen_from(mesh: DeviceMesh, layout: Layout) -> Layout:
    """`layout` on `mesh`. One on an unrelated mesh must move anyway, and counts as replicated."""
    if layout.mesh == mesh:
        return layout
    return lifted(layout) if root_of(layout.mesh) == mesh else layout.replicated(mesh)
