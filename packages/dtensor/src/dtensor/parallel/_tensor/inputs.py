"""Tensors on their way into and out of a sharded module."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling, is_exporting

from dtensor._caches import cached
from dtensor._conversion import boundary
from dtensor._conversion.gradients import reduce_gradient_once
from dtensor._conversion.replicas import agree_on_shape
from dtensor._conversion.transforms import is_dtensor, layout_of
from dtensor._errors import ShardingError
from dtensor._layout.checks import checked_layout
from dtensor._layout.groups import dealt_to_groups, grouped, members_dim, ungrouped
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.meshes import (
    are_twins,
    dims_in,
    grouped_like,
    lifted,
    root_dims,
    root_of,
    shared_root,
)
from dtensor._layout.placement import REPLICATE, Placement
from dtensor._moves.runs import present_capture, run_of
from dtensor._planning.route import route
from dtensor._runtime.plain import is_plain, keep_gradient_plain
from dtensor._runtime.watch import Watch, confirm_on_all_ranks
from dtensor._tensor import DTensor
from dtensor._torch import is_transformed
from dtensor._torch.dynamo import graph_node


def one_placement(layouts: Any, argument: str) -> tuple[Placement, ...]:
    """A style's layout argument: one placement, alone or in a sequence."""
    placements = tuple(layouts) if isinstance(layouts, Sequence) else (layouts,)
    if len(placements) != 1 or not isinstance(placements[0], Placement):
        raise ShardingError(
            f"{argument} is {layouts!r}. Give one placement, such as Replicate() or Shard(1)."
        )
    return placements


def first_argument(module: nn.Module) -> str | None:
    """The keyword by which a caller may pass the module's input."""
    return _second_parameter(type(module).forward)


@functools.lru_cache(maxsize=256)
def _second_parameter(function: Any) -> str | None:
    return next(iter(list(inspect.signature(function).parameters)[1:]), None)


def as_dtensor(tensor: Tensor, mesh: DeviceMesh, placement: Placement) -> Tensor:
    """`tensor`; or if it is plain, the DTensor of which it is this rank's part.

    Parts may be uneven, so the ranks compare their shapes. A graph takes them to be equal.
    """
    if is_dtensor(tensor):
        return tensor
    if tensor.is_nested:
        raise ShardingError(
            "A nested tensor cannot be placed on a mesh. If nn.TransformerEncoder made it from a "
            "padding mask, build that with enable_nested_tensor=False."
        )
    shape = None
    may_differ = placement.is_shard() and mesh.size() > 1 and not is_dynamo_compiling()
    if may_differ and (run_of(tensor).may_branch or present_capture() is not None):
        shape = agree_on_shape(tensor, mesh, [placement], None, None)
    return DTensor.from_local(tensor, mesh, [placement], shape=shape)


@graph_node
def placed_along(
    tensor: Any, mesh: DeviceMesh, placement: Placement, local: bool = False, *group: Any
) -> Any:
    """A DTensor as `placement` along the 1-D `mesh`, and then perhaps as its local tensor.

    `group` is empty, or the size of the groups that `placement` deals to and the placement within.
    """
    layout = tensor._layout if type(tensor) is DTensor else layout_of(tensor)
    target = output_layout(layout, mesh, placement, *group)
    # Data that other mesh dimensions shard stays a DTensor: it came in as one.
    if not (local and (target.is_replicated or target.mesh == mesh)):
        return boundary.redistribute(tensor, target)
    if target is layout and not (tensor.requires_grad or is_transformed()):
        return boundary.to_local(tensor)
    return boundary.copy_to_local(tensor, target)  # The model may write to it.


@cached
def output_layout(
    layout: Layout, mesh: DeviceMesh, placement: Placement, size: int = 1, *within: Placement
) -> Layout:
    mesh = mesh if size == 1 else grouped(mesh, size)
    wanted = dealt_to_groups(mesh, (placement, *within))
    if size > 1 or members_dim(layout.mesh) is not None:
        layout = grouped_like(_whole_along(layout, ungrouped(mesh)), mesh)
    root = shared_root((layout.mesh, mesh))
    if root is None or mesh.origin is None or are_twins(layout.mesh, mesh):
        return checked_layout(layout, mesh, wanted)
    layout, given = lifted(layout, root), dict(zip(dims_in(mesh, root) or (), wanted, strict=True))
    placements = [given.get(m, p) for m, p in enumerate(layout.placements)]
    return checked_layout(layout, layout.mesh, placements, layout.order)


def _whole_along(layout: Layout, mesh: DeviceMesh) -> Layout:
    """Replicated along the 1-D `mesh`, which any grouping of its ranks can describe."""
    at, dims = members_dim(layout.mesh), dims_in(mesh, root_of(layout.mesh)) or ()
    along = [at - 1, at] if at else [m for m, d in enumerate(root_dims(layout.mesh)) if d in dims]
    placements = [REPLICATE if m in along else p for m, p in enumerate(layout.placements)]
    return layout.placed(placements, layout.order)


@graph_node
def before_autocast(tensor: Tensor, mesh: DeviceMesh) -> Any:
    """A plain input, in a form whose casts leave its gradient `Partial`.

    Autocast makes a copy for each layer, and each plain copy's gradient would take an all-reduce.
    """
    if is_exporting() or is_transformed() or not is_plain(tensor):
        return tensor
    keep_gradient_plain(tensor)
    return boundary.with_history_of(tensor, DTensor.from_local(tensor.detach(), mesh))


@graph_node
def sharing_its_gather(tensor: DTensor) -> DTensor:
    """Let the layers that read `tensor`, such as those of queries, keys and values, gather it once.

    The copy lives as long as `tensor`, so this is for short-lived results only.
    """
    tensor._gathered = {}
    return tensor


@graph_node
def whole_along(tensor: Any, mesh: DeviceMesh) -> Any:
    """`tensor`, replicated along the 1-D `mesh` for a layer that makes its gradient `Partial`."""
    target = output_layout(layout := layout_of(tensor), mesh, REPLICATE)
    is_tracked = tensor.requires_grad and torch.is_grad_enabled()
    if not route(layout, target):
        if is_tracked and not is_exporting():
            reduce_gradient_once(tensor)
        return tensor
    if is_transformed() or tensor._gathered is None:
        return boundary.redistribute(tensor, target)
    local, memory = tensor._current(), tensor._shared_memory()
    state = (layout, memory.writes, is_tracked, present_capture())
    made_in, whole, watch = tensor._gathered.get(mesh, (None, None, None))
    is_fresh = made_in == state and not whole._shared_memory().writes
    if is_fresh and watch.has_changed(by_value=memory.is_exposed):
        confirm_on_all_ranks(mesh)
        is_fresh = False
    if not is_fresh:
        whole = boundary.redistribute(tensor, target)
        tensor._gathered[mesh] = (state, whole, Watch(local))
    return whole
