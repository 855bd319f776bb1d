"""Where a rank's part lies in a tensor that need not exist."""

from collections.abc import Sequence
from typing import Any

import torch

from dtensor._layout.checks import checked_layout
from dtensor._layout.layout import Layout
from dtensor._layout.mesh_sources import as_mesh
from dtensor._layout.placement import REPLICATE, Placement


def compute_local_shape_and_global_offset(
    global_shape: Sequence[int],
    mesh: Any,
    placements: Sequence[Placement],
    skip_offset: bool = False,
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape of the caller's part of a tensor, and the index of that part's first element.

    Along a dimension of which the caller has nothing, the offset is its length. A rank outside the
    mesh gets `((0,), ())`.

    Args:
        global_shape: The tensor's shape.
        mesh: The ranks.
        placements: How it lies along each mesh dimension.
        skip_offset: Return an empty offset.

    Raises:
        ShardingError: The placements do not fit the mesh or the shape.

    Example:
        >>> import funcol
        >>> from dtensor import Shard, compute_local_shape_and_global_offset, init_device_mesh
        >>> def main():
        ...     mesh = init_device_mesh("cpu", (2,))
        ...     return compute_local_shape_and_global_offset((5, 3), mesh, [Shard(0)])
        >>> funcol.simulate(main, 2)
        [((3, 3), (0, 0)), ((2, 3), (3, 0))]
    """
    mesh = as_mesh(mesh)
    whole = Layout.of(mesh, [REPLICATE] * mesh.ndim, tuple(global_shape), torch.float32)
    layout, here = checked_layout(whole, mesh, placements), mesh.get_coordinate()
    if here is None:
        return (0,), ()
    offsets = []
    for dim, length in enumerate(() if skip_offset else layout.shape):
        runs: Any = layout.positions(dim, here)
        offsets.append(next((start for start, stop in runs if start < stop), length))
    return tuple(layout.local_shape(here)), tuple(offsets)
