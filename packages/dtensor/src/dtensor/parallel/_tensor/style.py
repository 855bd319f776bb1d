"""What all parallel styles have in common."""

import abc
from collections.abc import Sequence
from typing import Any

from torch import nn

from dtensor._api.distribute import distribute_tensor
from dtensor._caches import cached
from dtensor._conversion import boundary
from dtensor._conversion.transforms import layout_of
from dtensor._errors import ShardingError
from dtensor._layout.checks import checked_layout
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.meshes import lifted, root_of
from dtensor._layout.placement import Placement
from dtensor._tensor import DTensor
from dtensor._torch import is_transformed
from dtensor._torch.dynamo import graph_node


class ParallelStyle(abc.ABC):
    """One way to shard a module: the base class of the styles in a plan.

    As in PyTorch, a subclass defines `_apply(self, module, device_mesh)`, which shards the module
    in place and returns it.

    Attributes:
        src_data_rank: As for `dtensor.distribute_tensor`. `parallelize_module` sets it, on the copy
            of the style that it applies.
    """

    src_data_rank: int | None = 0

    @abc.abstractmethod
    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        """Shard `module` in place, and return it."""

    def _check(self, module: nn.Module, device_mesh: DeviceMesh) -> None:  # noqa: B027
        """Raise if `_apply` would, before any module of the plan has changed."""

    def _shard(self, module: nn.Module, name: str, mesh: DeviceMesh, placement: Placement) -> None:
        """Replace the parameter `name` of `module` by a DTensor."""
        parameter = getattr(module, name)
        sharded = distribute_tensor(
            parameter.detach(), mesh, [placement], src_data_rank=self.src_data_rank
        )
        if isinstance(parameter, DTensor) and sharded._layout is parameter._layout:
            return
        setattr(module, name, nn.Parameter(sharded, parameter.requires_grad))


def as_placements(layouts: Any, argument: str) -> tuple[Placement, ...]:
    """A style's layout argument: one placement, alone or in a sequence."""
    placements = tuple(layouts) if isinstance(layouts, Sequence) else (layouts,)
    if len(placements) != 1 or not isinstance(placements[0], Placement):
        raise ShardingError(
            f"{argument} is {layouts!r}. Give one placement, such as Replicate() or Shard(1)."
        )
    return placements


@graph_node
def placed_along(tensor: Any, mesh: DeviceMesh, placement: Placement, local: bool = False) -> Any:
    """A DTensor as `placement` along the 1-D `mesh`, and then perhaps as its local tensor."""
    layout = tensor._layout if type(tensor) is DTensor else layout_of(tensor)
    target = output_layout(layout, mesh, placement)
    # Data that other mesh dimensions shard stays a DTensor: it came in as one.
    if not (local and (target.is_replicated or target.mesh == mesh)):
        return boundary.redistribute(tensor, target)
    if target is layout and not (tensor.requires_grad or is_transformed()):
        return boundary.to_local(tensor)
    return boundary.copy_to_local(tensor, target)  # The model may write to it.


@cached
def output_layout(layout: Layout, mesh: DeviceMesh, placement: Placement) -> Layout:
    if layout.mesh == mesh or mesh.origin is None or root_of(layout.mesh) != mesh.origin[0]:
        return checked_layout(layout, mesh, [placement])
    layout, (dim,) = lifted(layout), mesh.origin[1]
    placements = [placement if m == dim else p for m, p in enumerate(layout.placements)]
    return checked_layout(layout, layout.mesh, placements, layout.order)
