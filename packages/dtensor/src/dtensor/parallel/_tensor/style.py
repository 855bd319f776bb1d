"""What all parallel styles have in common."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, Self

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


def shard_parameters(
    module: nn.Module, mesh: DeviceMesh, placed: Mapping[str, Sequence[Placement]], source: Any
) -> None:
    """Replace the parameters of these names by DTensors. `source` is a `src_data_rank`."""
    heirs: dict[nn.Parameter, nn.Parameter] = {}  # Those that are tied get the same one.
    # Sharding communicates, so it goes in the module's order.
    for path, given in list(module.named_parameters(remove_duplicate=False)):
        if path not in placed:
            continue
        if given not in heirs:
            sharded = distribute_tensor(given.detach(), mesh, placed[path], src_data_rank=source)
            is_kept = isinstance(given, DTensor) and sharded._layout is given._layout
            heirs[given] = given if is_kept else nn.Parameter(sharded, given.requires_grad)
        owner, _, name = path.rpartition(".")
        setattr(module.get_submodule(owner), name, heirs[given])


class StyledForward(abc.ABC):
    """Its method `forward` is a module's. Unlike a closure, it can be copied and pickled.

    A later style of the same kind replaces it. Any other `forward` of the instance runs inside it.
    """

    def __init__(self, module: nn.Module) -> None:
        earlier = self.of(module)
        self.inner: Any = vars(module).get("forward") if earlier is None else earlier.inner

    @classmethod
    def of(cls, module: nn.Module) -> Self | None:
        """The one that `module` has, if any."""
        found = getattr(vars(module).get("forward"), "__self__", None)
        return found if isinstance(found, cls) else None

    @abc.abstractmethod
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What the module now does."""

    def unstyled(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """What it did before."""
        if self.inner is not None:
            return self.inner(*args, **kwargs)
        return type(module).forward(module, *args, **kwargs)
