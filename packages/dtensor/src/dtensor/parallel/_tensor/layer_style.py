"""What the column and row styles share: their arguments, and sharding a layer's parameters."""

import functools
from operator import attrgetter
from typing import Any, ClassVar

from torch import Tensor, nn

from dtensor._errors import ShardingError
from dtensor._layout.checks import check_fit
from dtensor._layout.groups import dealt_to_groups
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import REPLICATE, Placement, Shard
from dtensor.parallel._tensor.forward import LayerForward
from dtensor.parallel._tensor.groups import checked_size, in_groups, split_of_units
from dtensor.parallel._tensor.inputs import one_placement
from dtensor.parallel._tensor.style import ParallelStyle, shard_parameters

Sizes = int | tuple[int, ...]
_SOURCES = ("parametrizations.weight.original", "weight_")


def output_dim(module: nn.Module) -> int | None:
    """The dimension of the weight that counts output features, if the styles know the layer."""
    if isinstance(module, nn.Linear):
        return 0
    # Transformers' Conv1D is a linear layer whose weight is stored transposed.
    is_transposed = any(cls.__name__ == "Conv1D" for cls in type(module).__mro__)
    return 1 if is_transposed or isinstance(module, nn.Embedding) else None


def _sources_of_weight(module: nn.Module, dim: int) -> list[str]:
    """The matrices that a weight is computed from, as by `weight_norm`, and that split alike."""
    named = module.named_parameters()
    sources = {n: x for n, x in named if n.startswith(_SOURCES) and x.ndim == 2}
    if not sources:
        raise ShardingError(
            "Its weight is no parameter, and comes from no matrix. Leave it out of the plan."
        )
    length = max(sources.values(), key=Tensor.numel).shape[dim]
    return [name for name, source in sources.items() if source.shape[dim] == length]


class LayerStyle(ParallelStyle):
    _splits_output: ClassVar[bool]
    # Styles that earlier versions pickled lack these.
    group_size: int = 1
    inner_unit: int | None = None
    gathers_group: bool = False
    _within: Placement = REPLICATE

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool | None = None,
        unit: Sizes = 1,
        period: Sizes | None = None,
        group_size: int = 1,
        inner_unit: int | None = None,
    ) -> None:
        self.features = Shard(-1, unit=unit, period=period)
        self.group_size, self.inner_unit = checked_size("group_size", group_size), inner_unit
        self._within = split_of_units(self.features, group_size, inner_unit)
        self.input_layouts = (
            None if input_layouts is None else one_placement(input_layouts, "input_layouts")
        )
        self.output_layouts = one_placement(output_layouts or self._usual_output, "output_layouts")
        whole = self.output_layouts[0].is_replicate()
        self.use_local_output = whole if use_local_output is None else use_local_output
        if self.use_local_output and self._output_group:
            raise ShardingError(
                "With group_size, ranks that share a head each hold only a term of its gradient, "
                "which a local tensor cannot say. Leave use_local_output out."
            )

    @property
    def _group(self) -> tuple[Any, ...]:
        """For `placed_along`, how split features lie within a group."""
        return () if self.group_size == 1 else (self.group_size, self._within)

    @property
    def _output_group(self) -> tuple[Any, ...]:
        is_split = self._splits_output and self.output_layouts[0] == self.features
        return self._group if is_split else ()

    @property
    def _usual_output(self) -> Placement:
        """How the output lies by default."""
        return self.features if self._splits_output else REPLICATE

    def _input(self, module: nn.Module, mesh: DeviceMesh, tensor: Tensor) -> Any:
        """The layer's input, lying as it is needed."""
        raise NotImplementedError

    def _split_dim(self, module: nn.Module) -> int:
        """The dimension of the weight that is split."""
        if (dim := output_dim(module)) is not None:
            return dim if self._splits_output else 1 - dim
        raise ShardingError(
            f"{type(self).__name__} shards nn.Linear, nn.Embedding and Transformers' Conv1D, but "
            f"this is a {type(module).__name__}. Name the layers inside it in the plan."
        )

    def _parameters(self, module: nn.Module) -> dict[str, int | None]:
        """The dimension of each that counts the split features, if it has one."""
        present, dim = dict(module.named_parameters(recurse=False)), self._split_dim(module)
        split = dict.fromkeys(
            ["weight"] if "weight" in present else _sources_of_weight(module, dim), dim
        )
        return {
            **split,
            **({"bias": 0 if self._splits_output else None} if "bias" in present else {}),
        }

    def _placements(self, dim: int | None) -> list[Placement]:
        pair = [self.features, Shard(-1) if self.gathers_group else self._within]
        pair = [
            p.along(dim) if isinstance(p, Shard) and dim is not None else REPLICATE for p in pair
        ]
        return pair if self.group_size > 1 else pair[:1]

    def _shard(self, module: nn.Module, mesh: DeviceMesh, dims: dict[str, int | None]) -> None:
        mesh = in_groups(mesh, self.group_size)
        placed = {name: dealt_to_groups(mesh, self._placements(dim)) for name, dim in dims.items()}
        shard_parameters(module, mesh, placed, self.src_data_rank)

    def _check(self, module: nn.Module, device_mesh: DeviceMesh) -> None:
        in_groups(device_mesh, self.group_size)
        for name, dim in self._parameters(module).items():
            parameter = attrgetter(name)(module)
            check_fit(self._placements(dim), None, parameter.shape, parameter.dtype)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        self._shard(module, device_mesh, self._parameters(module))
        prepare = functools.partial(self._input, module, device_mesh)
        output: Any = (self.output_layouts[0], self.use_local_output, *self._output_group)
        module.forward = LayerForward(module, device_mesh, prepare, *output).forward
        return module

    def __repr__(self) -> str:
        options = {"unit": self.features.unit, "period": self.features.period}
        options["group_size"] = self.group_size
        given = [f"{name}={value}" for name, value in options.items() if value not in (1, None)]
        given += [f"inner_unit={self.inner_unit}"] if self.inner_unit else []
        given += ["gathers_group=True"] if self.gathers_group else []
        given += [f"input_layouts={self.input_layouts[0]!r}"] if self.input_layouts else []
        (output,) = self.output_layouts
        if output != self._usual_output:
            given.append(f"output_layouts={output!r}")
        if self.use_local_output != output.is_replicate():
            given.append(f"use_local_output={self.use_local_output}")
        return f"{type(self).__name__}({', '.join(given)})"
