"""Sharding a tensor that the ranks hold whole."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dtensor._api.replicas import check_source
from dtensor._conversion import boundary
from dtensor._conversion.replicas import broadcast_values
from dtensor._conversion.transforms import layout_of
from dtensor._errors import ShardingError
from dtensor._layout.checks import checked_layout
from dtensor._layout.mesh_sources import as_mesh
from dtensor._layout.placement import REPLICATE, Placement
from dtensor._moves.packed import is_packed
from dtensor._tensor import DTensor
from dtensor._torch import transforms_active
from dtensor._torch.dynamo import graph_node
from subclass_core import skip_dynamo


@skip_dynamo
def distribute_tensor(
    tensor: Tensor,
    device_mesh: Any = None,
    placements: Sequence[Placement] | None = None,
    *,
    src_data_rank: int | None = 0,
    order: Sequence[int | str] | None = None,
) -> DTensor:
    """A DTensor with the values of `tensor`, in memory of its own.

    A leaf gives a new leaf, as a parameter needs. Any other tensor gets the result's gradient.

    Args:
        tensor: The whole tensor. Every rank passes one of this shape and dtype. A DTensor is
            redistributed instead.
        device_mesh: The ranks; by default the mesh of an enclosing `with mesh:`.
        placements: How the result lies along each mesh dimension; by default replicated.
        src_data_rank: The position in the mesh, in row-major order, of the rank whose values are
            used. With None each rank cuts its part from its own tensor, and nothing is sent.
        order: As for `DTensor.from_local`.

    Raises:
        ShardingError: The placements do not fit the mesh or the shape, or `src_data_rank` is not
            in the mesh.

    Example:
        >>> import torch, funcol
        >>> from dtensor import Shard, distribute_tensor, init_device_mesh
        >>> def main():
        ...     mesh = init_device_mesh("cpu", (2,))
        ...     return distribute_tensor(torch.arange(5), mesh, [Shard(0)]).to_local()
        >>> funcol.simulate(main, 2)
        [tensor([0, 1, 2]), tensor([3, 4])]
    """
    if layout_of(tensor) is not None:
        return DTensor.redistribute(tensor, device_mesh, placements, order=order)  # type: ignore[arg-type]
    return _distributed(tensor, as_mesh(device_mesh), placements, src_data_rank, order)


@graph_node
def _distributed(
    tensor: Tensor, mesh: Any, placements: Any, src_data_rank: int | None, order: Any
) -> DTensor:
    mesh = as_mesh(mesh)
    check_source(src_data_rank, mesh)
    if isinstance(tensor, Tensor) and is_packed(tensor):
        raise ShardingError(
            f"A {type(tensor).__name__} is quantized in blocks that only fully_shard can split. "
            "Use that, or dequantize it first."
        )
    is_leaf = getattr(tensor, "is_leaf", True) and not transforms_active()  # It wraps any tensor.
    with torch.set_grad_enabled(torch.is_grad_enabled() and not is_leaf):
        whole = DTensor.from_local(tensor, mesh)
        target = checked_layout(layout_of(whole), mesh, placements, order)
        if src_data_rank is not None and mesh.get_coordinate() is not None:
            own = boundary.to_local(whole)
            if (values := broadcast_values(own, src_data_rank, mesh.ranks)) is not own:
                whole = DTensor.from_local(values, mesh)
        result: DTensor = boundary.redistribute(boundary.trusted(whole), target, whole.dtype)
    if src_data_rank is None and isinstance(result, DTensor) and REPLICATE in target.placements:
        result._is_doubted = True
    if is_leaf and tensor.requires_grad:
        result.requires_grad_()
    return result
