"""Where a fully sharded parameter lies at rest.

The last dimension of the data mesh splits it, inside any split of tensor parallelism, so that a
gather along that dimension gives the tensor-parallel part.
"""

import math
from typing import NamedTuple

from dtensor._caches import cached
from dtensor._conversion.data_mesh import along_data, restricted, root_dims
from dtensor._errors import ShardingError
from dtensor._layout import split
from dtensor._layout.checks import checked_layout
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.meshes import lifted, root_of
from dtensor._layout.placement import REPLICATE, Placement, Shard
from dtensor._layout.positions import Positions, total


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
    root, dims, whole = root_of(data), root_dims(data), lifted(layout).reduced()
    if not all(whole.placements[dim].is_replicate() for dim in dims):
        raise ShardingError(
            f"It is already sharded along {data}. Give tensor parallelism and fully_shard "
            "different dimensions of a mesh, as in mesh['tp'] and mesh['dp']."
        )
    placements = [placement if m == dims[-1] else p for m, p in enumerate(whole.placements)]
    order = [m for m in whole.order if m != dims[-1]] + [dims[-1]]
    sharded = checked_layout(whole, root, placements, order)
    own = root_dims(layout.mesh)
    return restricted(sharded, dims if set(own) <= set(dims) else sorted({*dims, *own}))


@cached
def is_at_rest(layout: Layout, data: DeviceMesh) -> bool:
    """Whether `at_rest` could have given `layout`."""
    if root_of(layout.mesh) != root_of(data):
        return False
    *copies, last = root_dims(data)
    whole = lifted(layout)
    placement = whole.placements[last]
    return (
        {*copies, last} <= set(root_dims(layout.mesh))
        and not any(p.is_partial() for p in layout.placements)
        and all(whole.placements[m].is_replicate() for m in copies)
        and (not isinstance(placement, Shard) or whole.splits_of(placement.dim)[-1][0] == last)
    )


@cached
def deal(layout: Layout, data: DeviceMesh, rank: int) -> Deal:
    gathered, ways = along_data(layout, data, (REPLICATE,) * data.ndim), data.shape[-1]
    shape = gathered.local_shape(gathered.mesh.coordinate_of(rank) or ())
    shard = lifted(layout).placements[root_dims(data)[-1]]
    if not isinstance(shard, Shard):
        return Deal(shape, None, (), ())
    dim = shard.dim
    positions = tuple(split.runs(shard, shape[dim], ways, peer) for peer in range(ways))
    shapes = tuple((*shape[:dim], total(share), *shape[dim + 1 :]) for share in positions)
    return Deal(shape, dim, positions, shapes)
