"""What all parallel styles have in common."""

import abc

from torch import nn

from dtensor._api.distribute import distribute_tensor
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import Placement
from dtensor._tensor import DTensor


class ParallelStyle(abc.ABC):
    """One way to shard a module: the base class of the styles in a plan.

    As in PyTorch, a subclass defines `_apply(self, module, device_mesh)`, which shards the module
    in place and returns it.

    Attributes:
        src_data_rank: As for `dtensor.distribute_tensor`. `parallelize_module` sets it, on the copy
            of the style that it applies.
    """

    src_data_rank: int | None = 0

    @property
    def _names_its_dims(self) -> bool:
        """Whether it finds its mesh dimensions by name, and so takes a mesh of several."""
        return False

    @abc.abstractmethod
    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        """Shard `module` in place, and return it."""

    def _check(self, module: nn.Module, device_mesh: DeviceMesh) -> None:  # noqa: B027
        """Raise if `_apply` would, before any module of the plan has changed."""

    def _shard(self, module: nn.Module, name: str, mesh: DeviceMesh, *placed: Placement) -> None:
        """Replace the parameter `name` of `module` by a DTensor."""
        parameter = getattr(module, name)
        sharded = distribute_tensor(
            parameter.detach(), mesh, placed, src_data_rank=self.src_data_rank
        )
        if isinstance(parameter, DTensor) and sharded._layout is parameter._layout:
            return
        setattr(module, name, nn.Parameter(sharded, parameter.requires_grad))
