"""Layouts along a *data mesh*: the one given to `fully_shard`, whose ranks may each have a batch.

A tensor that lies across the data mesh is one global tensor. Any other, plain or on the remaining
dimensions of the root mesh, is its rank's *own*.
"""

from collections.abc import Sequence

from dtensor._caches import cached
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.meshes import dims_in, lifted, root_dims, root_of
from dtensor._layout.placement import REPLICATE, Placement


@cached
def along_data(layout: Layout, data: DeviceMesh, placements: tuple[Placement, ...]) -> Layout:
    """A contiguous tensor that lies as `placements` along `data`, and elsewhere as `layout`."""
    given = dict(zip(data_dims(layout, data), placements, strict=True))
    pairs = zip(root_dims(layout.mesh), layout.placements, strict=True)
    changed = [given.get(dim, placement) for dim, placement in pairs]
    return Layout.of(layout.mesh, changed, layout.shape, layout.dtype, order=layout.order)


@cached
def in_use(layout: Layout, data: DeviceMesh, is_global: bool, rank: int) -> Layout | None:
    """The layout of a gathered parameter on `rank`, the caller; None for a plain tensor.

    With a batch that lies on the data mesh, a plain parameter would get its gradient all-reduced.
    """
    gathered = along_data(layout, data, (REPLICATE,) * data.ndim)
    if others := [dim for dim in root_dims(layout.mesh) if dim not in data_dims(layout, data)]:
        return restricted(lifted(gathered), others)
    return gathered if is_global else None


@cached
def spanned(mesh: DeviceMesh, data: DeviceMesh, rank: int) -> tuple[bool, ...]:
    """For each dimension of `data`, whether a tensor on `mesh` is one tensor along it.

    If not, each rank along it has a tensor of its own.
    """
    here = data.coordinate_of(rank) or ()
    lines = (data.ranks_along(here, [dim]) for dim in range(data.ndim))
    return tuple(len(line) > 1 and set(line) <= set(mesh.ranks) for line in lines)


@cached
def lies_across(mesh: DeviceMesh, data: DeviceMesh, rank: int) -> bool:
    """Whether a tensor on `mesh` is one tensor for all ranks of `data`."""
    return spanned(mesh, data, rank) == tuple(size > 1 for size in data.shape)


@cached
def dims_within(mesh: DeviceMesh, data: DeviceMesh, rank: int) -> tuple[int, ...]:
    """The dimensions of `mesh` along which ranks have different batches."""
    if (here := mesh.coordinate_of(rank)) is None:
        return ()
    lines = (mesh.ranks_along(here, [dim]) for dim in range(mesh.ndim))
    shared = (len(set(line) & set(data.ranks)) for line in lines)
    return tuple(dim for dim, count in enumerate(shared) if count > 1)


def data_dims(layout: Layout, data: DeviceMesh) -> tuple[int, ...]:
    """The dimensions of `data` in the root of the mesh of `layout`; none if it does not fit."""
    return dims_in(data, root_of(layout.mesh)) or ()


def restricted(layout: Layout, dims: Sequence[int]) -> Layout:
    """A layout on a root mesh that is replicated along all but `dims`, on the mesh of those."""
    mesh = layout.mesh
    if list(dims) != list(range(mesh.ndim)):
        mesh = mesh[[(mesh.mesh_dim_names or ())[dim] for dim in dims]]
    order = [dims.index(dim) for dim in layout.order if dim in dims]
    return layout.placed([layout.placements[dim] for dim in dims], order, mesh)
