"""Tensors on different meshes that meet in one call. Meshes fit together by their ranks."""

import itertools
from collections.abc import Sequence

from dtensor._caches import cached
from dtensor._layout.groups import grouped, members_dim, merged, refined, ungrouped
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh, along_lines, rebuild_mesh
from dtensor._layout.placement import REPLICATE, Placement


def root_of(mesh: DeviceMesh) -> DeviceMesh:
    return mesh if mesh.origin is None else mesh.origin[0]


def root_dims(mesh: DeviceMesh) -> tuple[int, ...]:
    return tuple(range(mesh.ndim)) if mesh.origin is None else mesh.origin[1]


@cached
def dims_in(mesh: DeviceMesh, root: DeviceMesh) -> tuple[int, ...] | None:
    """The dimensions of `root` whose sub-mesh has the ranks of `mesh`, for every rank's `mesh`."""
    own = root_of(mesh)
    if own == root:
        return root_dims(mesh)
    if own.device_type != root.device_type or sorted(own.ranks) != sorted(root.ranks):
        return None
    dims: list[int] = []
    for dim in root_dims(mesh):
        free = (m for m in range(root.ndim) if m not in dims and root.shape[m] == own.shape[dim])
        if (found := next((m for m in free if _lines(root, m) == _lines(own, dim)), None)) is None:
            return None
        dims.append(found)
    return tuple(dims)


def _lines(root: DeviceMesh, dim: int) -> set[tuple[int, ...]]:
    starts = itertools.product(*(range(1 if m == dim else n) for m, n in enumerate(root.shape)))
    return {root.ranks_along(start, [dim]) for start in starts}


@cached
def shared_root(meshes: tuple[DeviceMesh, ...]) -> DeviceMesh | None:
    """A mesh of which all of `meshes` are sub-meshes: one of their roots, or else a new one."""
    roots = list(dict.fromkeys(map(root_of, meshes)))
    for root in roots:
        if all(dims_in(mesh, root) is not None for mesh in meshes):
            return root
    first, lines = roots[0], dict[object, tuple[str, tuple[int, ...]]]()
    for mesh in meshes:
        if sorted((own := root_of(mesh)).ranks) != sorted(first.ranks):
            return None
        for name, line in mesh._lines_from(own.coordinate_of(first.ranks[0])).items():
            lines.setdefault(line if len(line) > 1 else name, (name, line))
    new = along_lines(first, list(lines.values()))
    return new if new and all(dims_in(mesh, new) is not None for mesh in meshes) else None


def are_twins(one: DeviceMesh, other: DeviceMesh) -> bool:
    """Whether they differ only in their names and in where they came from."""
    return dims_in(one, root_of(other)) == root_dims(other)


def lifted(layout: Layout, root: DeviceMesh | None = None) -> Layout:
    """A layout as seen from a root that its mesh fits: replicated along the other dimensions."""
    root = root or root_of(layout.mesh)
    if layout.mesh == root:
        return layout
    dims = dims_in(layout.mesh, root)
    assert dims is not None, "callers have the root from shared_root"
    placements: list[Placement] = [REPLICATE] * root.ndim
    for dim, placement in zip(dims, layout.placements, strict=True):
        placements[dim] = placement
    order = [dims[m] for m in layout.order] + [m for m in range(root.ndim) if m not in dims]
    return layout.placed(placements, order, root)


@cached
def _grouping(mesh: DeviceMesh, like: DeviceMesh) -> tuple[int, int] | None:
    """If `like` has groups along a dimension of `mesh`: their size, and that dimension."""
    if (at := members_dim(root := root_of(like))) is None or members_dim(mesh) is not None:
        return None
    dims = dims_in(mesh, ungrouped(root)) or ()
    return (root.shape[at], dims.index(at - 1)) if at - 1 in dims else None


def grouped_like(layout: Layout, mesh: DeviceMesh) -> Layout:
    """The same parts with the ranks grouped as in `mesh`, where placements can describe them so."""
    if root_of(layout.mesh) == root_of(mesh):
        return layout
    whole = merged(layout) or layout
    grouping = _grouping(whole.mesh, mesh)
    return whole if grouping is None else refined(whole, *grouping) or layout


def unflattened(layout: Layout, root: DeviceMesh) -> Layout | None:
    """The same parts on `root`, if the mesh of `layout` has only flattened dimensions of that.

    A flattened dimension must be replicated, or hold the terms of a sum.
    """
    if (homes := _homes(root, root_of(layout.mesh))) is None:
        return None
    whole = lifted(layout)
    placements = [REPLICATE if home is None else whole.placements[home] for home in homes]
    for m, (home, placement) in enumerate(zip(homes, placements, strict=True)):
        is_kept = home is None or _lines(root, m) == _lines(whole.mesh, home)
        if not (is_kept or placement.is_replicate() or placement.is_partial("sum")):
            return None
    places = {home: place for place, home in enumerate((*whole.order, None))}
    return whole.placed(placements, sorted(range(root.ndim), key=lambda m: places[homes[m]]), root)


@cached
def _homes(fine: DeviceMesh, flat: DeviceMesh) -> tuple[int | None, ...] | None:
    """For each dimension of `fine` that has several ranks, the one of `flat` that it runs in."""
    if fine.device_type != flat.device_type or sorted(fine.ranks) != sorted(flat.ranks):
        return None
    homes = []
    for dim in range(fine.ndim):
        places = ([flat.coordinate_of(rank) or () for rank in line] for line in _lines(fine, dim))
        crossed = {
            m for line in places for m in range(flat.ndim) if len({at[m] for at in line}) > 1
        }
        if len(crossed) > 1:
            return None
        homes.append(min(crossed, default=None))
    return tuple(homes)


def on_one_root(source: Layout, target: Layout) -> tuple[Layout, Layout]:
    """Both layouts on a mesh that both fit, or else each on its own root."""
    if (source_whole := merged(source)) and (target_whole := merged(target)):
        source, target = source_whole, target_whole
    else:
        source = grouped_like(source, target.mesh)
        target = grouped_like(target, source.mesh)
    root = shared_root((source.mesh, target.mesh))
    if root is None and (finer := unflattened(target, root_of(source.mesh))) is not None:
        return lifted(source), finer
    return lifted(source, root), lifted(target, root)


def common_mesh(meshes: Sequence[DeviceMesh]) -> DeviceMesh:
    """The mesh that a call runs on: one that all fit, else the first with the ranks of all."""
    if meshes.count(meshes[0]) == len(meshes):
        return meshes[0]
    return _common(tuple(dict.fromkeys(meshes)))


@cached
def _common(meshes: tuple[DeviceMesh, ...]) -> DeviceMesh:
    if fine := next((mesh for mesh in meshes if members_dim(mesh) is not None), None):
        pairs = [(mesh, _grouping(mesh, fine)) for mesh in meshes]
        meshes = tuple(mesh if found is None else grouped(mesh, *found) for mesh, found in pairs)
    if all(are_twins(mesh, meshes[0]) for mesh in meshes):
        return meshes[0]
    roots = [root_of(mesh) for mesh in meshes]
    ranks = tuple(sorted({rank for root in roots for rank in root.ranks}))
    covering = (root for root in roots if len(root.ranks) == len(ranks))
    found = shared_root(meshes) or next(covering, None)
    return found or rebuild_mesh(roots[0].device_type, ranks, (len(ranks),))


def fits(mesh: DeviceMesh, common: DeviceMesh) -> bool:
    """Whether a tensor on `mesh` can stay where it is for a call on `common`."""
    return are_twins(mesh, common) or (common.origin is None and dims_in(mesh, common) is not None)


def seen_from(mesh: DeviceMesh, layout: Layout) -> Layout:
    """`layout` on `mesh`. One on an unrelated mesh must move anyway, and counts as replicated."""
    if layout.mesh == mesh:
        return layout
    layout = grouped_like(layout, mesh)
    if are_twins(layout.mesh, mesh):
        return layout.placed(layout.placements, layout.order, mesh)
    return lifted(layout, mesh) if fits(layout.mesh, mesh) else layout.replicated(mesh)
