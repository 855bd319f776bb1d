"""Where a parameter lies at rest, and where it lies while its module runs.

The *data mesh* is the one given to `fully_shard`. Its last dimension splits each parameter, inside
any split of tensor parallelism, so that a gather along it gives the tensor-parallel part.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from dtensor._errors import ShardingError
from dtensor._layout import split
from dtensor._layout.checks import checked_layout
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.meshes import lifted, root_of
from dtensor._layout.placement import REPLICATE, Placement, Shard
from dtensor._layout.positions import Positions, total
from dtensor._planning.cache import cached


class Deal(NamedTuple):
    """How the ranks that gather a parameter share it."""

    shape: tuple[int, ...]
    """The local shape once it is gathered."""
    dim: int | None
    """The dimension that they split, or None if each holds all of it."""
    positions: tuple[Positions, ...]
    shapes: tuple[tuple[int, ...], ...]

    def count(self, peer: int) -> int:
        return math.prod(self.shapes[peer])


def at_rest(layout: Layout, data: DeviceMesh, placement: Placement) -> Layout:
    """`layout`, with `placement` as its innermost split along the last dimension of `data`."""
    if root_of(layout.mesh) != root_of(data):
        raise ShardingError(
            f"It lies on {layout.mesh}, which is not cut from the same mesh as {data}. Take both "
            "from one mesh, as in mesh['tp'] and mesh['dp']."
        )
    root, dims, whole = root_of(data), _root_dims(data), lifted(layout).reduced()
    if not all(whole.placements[dim].is_replicate() for dim in dims):
        raise ShardingError(
            f"It is already sharded along {data}. Give tensor parallelism and fully_shard "
            "different dimensions of a mesh, as in mesh['tp'] and mesh['dp']."
        )
    placements = [placement if m == dims[-1] else p for m, p in enumerate(whole.placements)]
    order = [m for m in whole.order if m != dims[-1]] + [dims[-1]]
    sharded = checked_layout(whole, root, placements, order)
    own = _root_dims(layout.mesh)
    return _restricted(sharded, dims if set(own) <= set(dims) else sorted({*dims, *own}))


@cached
def is_at_rest(layout: Layout, data: DeviceMesh) -> bool:
    """Whether `at_rest` could have given `layout`."""
    if root_of(layout.mesh) != root_of(data):
        return False
    *copies, last = _root_dims(data)
    whole = lifted(layout)
    placement = whole.placements[last]
    return (
        {*copies, last} <= set(_root_dims(layout.mesh))
        and not any(p.is_partial() for p in layout.placements)
        and all(whole.placements[m].is_replicate() for m in copies)
        and (not isinstance(placement, Shard) or whole.splits_of(placement.dim)[-1][0] == last)
    )


@cached
def deal(layout: Layout, data: DeviceMesh, rank: int) -> Deal:
    gathered, ways = along_data(layout, data, (REPLICATE,) * data.ndim), data.shape[-1]
    shape = gathered.local_shape(gathered.mesh.coordinate_of(rank) or ())
    shard = lifted(layout).placements[_root_dims(data)[-1]]
    if not isinstance(shard, Shard):
        return Deal(shape, None, (), ())
    dim = shard.dim
    positions = tuple(split.runs(shard, shape[dim], ways, peer) for peer in range(ways))
    shapes = tuple((*shape[:dim], total(share), *shape[dim + 1 :]) for share in positions)
    return Deal(shape, dim, positions, shapes)


@cached
def along_data(layout: Layout, data: DeviceMesh, placements: tuple[Placement, ...]) -> Layout:
    """A contiguous tensor that lies as `placements` along `data`, and elsewhere as `layout`."""
    given = dict(zip(_root_dims(data), placements, strict=True))
    pairs = zip(_root_dims(layout.mesh), layout.placements, strict=True)
    changed = [given.get(dim, placement) for dim, placement in pairs]
    return Layout.of(layout.mesh, changed, layout.shape, layout.dtype, order=layout.order)


@cached
def in_use(layout: Layout, data: DeviceMesh, is_global: bool, rank: int) -> Layout | None:
    """The layout of a gathered parameter on `rank`, the caller; None for a plain tensor.

    With a batch that lies on the data mesh, a plain parameter would get its gradient all-reduced.
    """
    gathered = along_data(layout, data, (REPLICATE,) * data.ndim)
    if others := [dim for dim in _root_dims(layout.mesh) if dim not in _root_dims(data)]:
        return _restricted(lifted(gathered), others)
    return gathered if is_global else None


@cached
def spanned(mesh: DeviceMesh, data: DeviceMesh, rank: int) -> tuple[bool, ...]:
    """For each dimension of `data`, whether a tensor on `mesh` is one tensor along it.

    If not, each rank along it has a tensor of its own.
    """
    here = data.coordinate_of(rank) or ()
    lines = (data.ranks_along(here, [dim]) for dim in range(data.ndim))
    return tuple(len(line) > 1 and set(line) <= set(mesh.ranks) for line in lines)


def _root_dims(mesh: DeviceMesh) -> tuple[int, ...]:
    return tuple(range(mesh.ndim)) if mesh.origin is None else mesh.origin[1]


def _restricted(layout: Layout, dims: Sequence[int]) -> Layout:
    """A layout on a root mesh that is replicated along all but `dims`, on the mesh of those."""
    mesh = layout.mesh
    if list(dims) != list(range(mesh.ndim)):
        mesh = mesh[[(mesh.mesh_dim_names or ())[dim] for dim in dims]]
    order = [dims.index(dim) for dim in layout.order if dim in dims]
    return layout.placed([layout.placements[dim] for dim in dims], order, mesh)
