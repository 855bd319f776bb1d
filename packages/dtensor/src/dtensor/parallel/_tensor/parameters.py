"""Placing any parameters of a module, and leaving the rest to the operators' rules."""

from collections.abc import Mapping, Sequence
from typing import Any, final

from torch import nn

from dtensor._conversion.transforms import is_dtensor
from dtensor._errors import ShardingError
from dtensor._layout.checks import check_fit, checked_placements
from dtensor._layout.groups import dealt_to_groups
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import REPLICATE, Placement, Replicate, Shard
from dtensor.parallel._tensor.groups import checked_size, in_groups
from dtensor.parallel._tensor.inputs import one_placement, placed_along
from dtensor.parallel._tensor.style import ParallelStyle, StyledForward, shard_parameters


@final
class ShardParameters(ParallelStyle):
    """Gives some parameters of any module their placements. The module computes as it did.

    Args:
        placements: A `Shard` or `Replicate()` for each parameter, by its name in
            `named_parameters()`, as `"out_proj.weight"`. The other parameters stay as they are.
        output_layouts: How each DTensor among the outputs lies, also inside tuples and lists. A
            replicated one is returned plain. By default they stay as the operators leave them.
        group_size: That many neighbouring ranks form a group. A placement is then a pair, across
            the groups and within each. A single one is across them, with copies within.

    Raises:
        ShardingError: An argument is malformed. When it is applied: the module has no such
            parameter, a placement does not fit its shape, or `group_size` does not divide the mesh.

    Example:
        Two convolutions, with the channels between them split:

        >>> import torch, dtensor, funcol
        >>> from torch import nn
        >>> from dtensor import Replicate, Shard
        >>> from dtensor.parallel import ShardParameters, parallelize_module
        >>> plan = {
        ...     "0": ShardParameters({"weight": Shard(0), "bias": Shard(0)}),
        ...     "2": ShardParameters({"weight": Shard(1)}, output_layouts=Replicate()),
        ... }
        >>> def rank():
        ...     model = nn.Sequential(nn.Conv1d(2, 6, 3), nn.ReLU(), nn.Conv1d(6, 2, 3))
        ...     parallelize_module(model, dtensor.init_device_mesh("cpu", (2,)), plan)
        ...     return model[0].weight.to_local().shape, type(model(torch.ones(1, 2, 9)))
        >>> funcol.simulate(rank, 2)[0]
        (torch.Size([3, 2, 3]), <class 'torch.Tensor'>)
    """

    def __init__(
        self,
        placements: Mapping[str, Placement | tuple[Placement, Placement]],
        *,
        output_layouts: Placement | None = None,
        group_size: int = 1,
    ) -> None:
        self.group_size = checked_size("group_size", group_size)
        if not isinstance(placements, Mapping) or not all(
            isinstance(name, str) and self._is_placement(given)
            for name, given in placements.items()
        ):
            raise ShardingError(
                f"ShardParameters got {placements!r}. Give a dictionary from parameter names to "
                "Shard or Replicate(), as in {'weight': Shard(0)}. A pair of them needs group_size."
            )
        self.placements = dict(placements)
        self.output_layouts = (
            None if output_layouts is None else one_placement(output_layouts, "output_layouts")
        )

    def _is_placement(self, given: Any) -> bool:
        is_pair = self.group_size > 1 and isinstance(given, Sequence) and len(given) == 2
        return all(isinstance(each, Shard | Replicate) for each in (given if is_pair else [given]))

    def _parameters(self) -> dict[str, Sequence[Placement]]:
        within = [REPLICATE] if self.group_size > 1 else []
        return {
            name: [given, *within] if isinstance(given, Placement) else given
            for name, given in self.placements.items()
        }

    def _check(self, module: nn.Module, device_mesh: DeviceMesh) -> None:
        mesh = in_groups(device_mesh, self.group_size)
        present = dict(module.named_parameters(remove_duplicate=False))
        chosen: dict[int, tuple[str, Sequence[Placement]]] = {}
        for name, given in self._parameters().items():
            if (parameter := present.get(name)) is None:
                raise ShardingError(
                    f"{type(module).__name__} has no parameter {name!r}. Use the names from its "
                    f"named_parameters(): {', '.join(list(present)[:12]) or 'it has none'}."
                )
            try:
                placements = checked_placements(given, mesh, parameter.ndim)
                check_fit(placements, None, parameter.shape, parameter.dtype)
            except ShardingError as error:
                raise ShardingError(f"For its parameter {name!r}: {error}") from None
            first, others = chosen.setdefault(id(parameter), (name, placements))
            if others != placements:
                raise ShardingError(
                    f"{first!r} and {name!r} are one tied parameter, but get different placements. "
                    "Name only one of them."
                )

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        mesh = in_groups(device_mesh, self.group_size)
        placed = {name: dealt_to_groups(mesh, given) for name, given in self._parameters().items()}
        shard_parameters(module, mesh, placed, self.src_data_rank)
        if self.output_layouts is not None:
            module.forward = PlacingForward(module, device_mesh, self.output_layouts[0]).forward
        return module

    def __repr__(self) -> str:
        given = [repr(self.placements)]
        given += [f"output_layouts={self.output_layouts[0]!r}"] if self.output_layouts else []
        given += [f"group_size={self.group_size}"] if self.group_size > 1 else []
        return f"ShardParameters({', '.join(given)})"


@final
class PlacingForward(StyledForward):
    """Places the outputs. A hook would turn PyTorch's fused layers off."""

    def __init__(self, module: nn.Module, mesh: DeviceMesh, output: Placement) -> None:
        super().__init__(module)
        self.module, self.mesh, self.output = module, mesh, output

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._placed(self.unstyled(self.module, *args, **kwargs))

    def _placed(self, output: Any) -> Any:
        if isinstance(output, tuple | list):
            items = [self._placed(item) for item in output]
            return type(output)(*items) if hasattr(output, "_fields") else type(output)(items)
        if not is_dtensor(output):
            return output
        return placed_along(output, self.mesh, self.output, self.output.is_replicate())
