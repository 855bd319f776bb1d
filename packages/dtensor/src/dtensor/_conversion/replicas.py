"""Making the ranks agree on what they were each given."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import funcol
from dtensor._conversion.transforms import LinearMap
from dtensor._errors import EagerOnlyError, ShardingError
from dtensor._layout.checks import check_fit, check_shape, checked_order, checked_placements
from dtensor._layout.launch import has_no_peers
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import Shard
from dtensor._moves.control import Control, digest
from dtensor._moves.runs import Run, run_of


def agree_on_shape(
    local: Tensor, mesh: DeviceMesh, placements: Any, shape: Sequence[int] | None, order: Any
) -> Sequence[int] | None:
    """The global shape that the ranks' local shapes add up to."""
    check_shape(shape)
    placements, order = checked_placements(placements, mesh, local.ndim), checked_order(order, mesh)
    if mesh.get_coordinate() is None:
        return shape
    if (run := run_of(local)) is Run.TRACED:
        if shape is None and any(placement.is_shard() for placement in placements):
            raise EagerOnlyError(
                "A graph cannot learn a global shape from the other ranks. Call from_local() with "
                "shape=, or allow a graph break."
            )
        return shape
    if run is Run.RECORDED:  # In plain sight, so that a tracer refuses or guards what is read.
        own = torch.tensor([local.shape], dtype=torch.long, device=mesh.device_type)
        shapes = funcol.wait_tensor(funcol.all_gather_tensor(own, 0, mesh.ranks)).tolist()
    else:
        control = Control("comparing shapes", mesh.ranks, run)
        rows = control.rows(digest(local.dtype), *local.shape)
        if len({row[0] for row in rows}) > 1:
            raise ShardingError(
                f"The ranks' local tensors have different dtypes; this one has {local.dtype}. "
                "Convert them to one."
            )
        shapes = [row[1:] for row in rows]
    if run is Run.PREDICTED:
        return shape
    if shape is None:
        shape = list(shapes[0])
        for dim in {p.dim for p in placements if isinstance(p, Shard)}:
            along = [m for m, p in enumerate(placements) if p.is_shard(dim)]
            ranks = mesh.ranks_along((0,) * mesh.ndim, along)
            shape[dim] = sum(shapes[mesh.ranks.index(rank)][dim] for rank in ranks)
    check_fit(placements, order, shape, local.dtype)
    layout = Layout.of(mesh, placements, shape, local.dtype, order=order)
    expected = [list(layout.local_shape(mesh.coordinate_of(rank) or ())) for rank in mesh.ranks]
    if shapes != expected:
        raise ShardingError(
            f"The ranks' local tensors have the shapes {shapes}, but the parts of {layout} have "
            f"{expected}. Cut the parts as torch.chunk does."
        )
    return shape


def broadcast_replicas(local: Tensor, layout: Layout) -> Tensor:
    """`local`, with the values of the first of its replicas."""
    coordinate = layout.mesh.get_coordinate()
    copies = [m for m, placement in enumerate(layout.placements) if placement.is_replicate()]
    if coordinate is None or not copies:
        return local
    return broadcast_values(local, 0, layout.mesh.ranks_along(coordinate, copies))


def broadcast_values(tensor: Tensor, source: int, group: Sequence[int]) -> Tensor:
    """The values of group rank `source`. Replicas are one tensor, so each gets its gradient."""
    if len(group) == 1 or (run := run_of(tensor)) is Run.META:
        return tensor
    if has_no_peers() and (run.has_values or not funcol.is_initialized()):
        return tensor  # A model is being laid out, and no graph or prediction wants the call.
    return _Received.run(tensor, source, tuple(group))  # type: ignore[no-any-return]


class _Received(LinearMap):
    @staticmethod
    def compute(tensor: Tensor, source: int, group: Sequence[int]) -> Tensor:
        received = funcol.wait_tensor(funcol.broadcast(tensor.detach(), source, group))
        return received if tensor.is_contiguous() else torch.empty_like(tensor).copy_(received)

    of_tangent = of_batch = staticmethod(broadcast_values)
