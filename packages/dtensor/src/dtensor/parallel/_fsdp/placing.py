"""Where a fully sharded parameter lies at rest.

The last dimension of the data mesh splits it, inside any split of tensor parallelism, so that a
gather along that dimension gives the tensor-parallel part.
"""

from collections.abc import Sequence

import torch

from dtensor._caches import cached
from dtensor._conversion.data_mesh import along_data, data_dims, restricted
from dtensor._errors import ShardingError
from dtensor._layout.checks import checked_layout
from dtensor._layout.launch import get_rank
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.meshes import dims_in, lifted, root_dims, shared_root
from dtensor._layout.placement import REPLICATE, Placement, Shard
from dtensor._moves.batch import Batch, Deal, dealt
from dtensor._tensor import DTensor


def at_rest(layout: Layout, data: DeviceMesh, placement: Placement) -> Layout:
    """`layout`, with `placement` as its innermost split along the last dimension of `data`."""
    if (root := shared_root((data, layout.mesh))) is None:
        raise ShardingError(
            f"It lies on {layout.mesh}, which does not cross {data} in one grid of ranks. Take "
            "both from one mesh, as in mesh['tp'] and mesh['dp']."
        )
    whole = lifted(layout, root).reduced()
    dims = data_dims(whole, data)
    if not all(whole.placements[dim].is_replicate() for dim in dims):
        raise ShardingError(
            f"It is already sharded along {data}. Give tensor parallelism and fully_shard "
            "different dimensions of a mesh, as in mesh['tp'] and mesh['dp']."
        )
    placements = [placement if m == dims[-1] else p for m, p in enumerate(whole.placements)]
    order = [m for m in whole.order if m != dims[-1]] + [dims[-1]]
    sharded = checked_layout(whole, root, placements, order)
    own = dims_in(layout.mesh, root) or ()
    return restricted(sharded, dims if set(own) <= set(dims) else sorted({*dims, *own}))


@cached
def is_at_rest(layout: Layout, data: DeviceMesh) -> bool:
    """Whether `at_rest` could have given `layout`."""
    if not (dims := data_dims(layout, data)):
        return False
    *copies, last = dims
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
    """How the ranks that gather a parameter share its tensor-parallel part."""
    gathered = along_data(layout, data, (REPLICATE,) * data.ndim)
    shape = gathered.local_shape(gathered.mesh.coordinate_of(rank) or ())
    shard = lifted(layout).placements[data_dims(layout, data)[-1]]
    if not isinstance(shard, Shard):
        return dealt(shape)
    return dealt(shape, shard, data.shape[-1], (data.coordinate_of(rank) or ())[-1])


def batches(
    parameters: Sequence[DTensor],
    dtypes: Sequence[torch.dtype | None],
    data: DeviceMesh,
    *,
    has_flags: bool = False,
) -> list[tuple[list[int], Batch]]:
    """The parameters that travel together, by index. Each has a dtype, or None to be left out.

    With `has_flags`, each block ends with a number for each of them.
    """
    layouts = tuple(parameter._layout for parameter in parameters)
    return _batches(layouts, tuple(dtypes), data, get_rank(), has_flags)


@cached
def _batches(
    layouts: tuple[Layout, ...],
    dtypes: tuple[torch.dtype | None, ...],
    data: DeviceMesh,
    rank: int,
    has_flags: bool,
) -> list[tuple[list[int], Batch]]:
    deals = [deal(layout, data, rank) for layout in layouts]
    alike: dict[tuple[torch.dtype, int, int], list[int]] = {}
    for index, (shared, dtype) in enumerate(zip(deals, dtypes, strict=True)):
        if dtype is not None:
            alike.setdefault((dtype, len(shared.cuts), shared.own), []).append(index)
    found = []
    for (dtype, ways, own), indices in alike.items():
        flags = [dealt((ways, len(indices)), Shard(0), ways, own)] if has_flags else []
        found.append((indices, Batch([*(deals[i] for i in indices), *flags], data, dtype)))
    return found
