"""Splitting a linear layer or an embedding by its output features, or by its input features."""

import functools
from operator import attrgetter
from typing import Any, ClassVar, final

import torch
from torch import Tensor, nn

from dtensor._conversion import boundary
from dtensor._conversion.transforms import is_dtensor
from dtensor._errors import ShardingError
from dtensor._layout.checks import check_fit
from dtensor._layout.groups import dealt_to_groups
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import REPLICATE, Placement, Replicate, Shard
from dtensor._layout.split import on_first_rank
from dtensor._tensor import DTensor
from dtensor._torch import transforms_active
from dtensor._torch.dynamo import graph_node
from dtensor.parallel._tensor.forward import LayerForward
from dtensor.parallel._tensor.groups import checked_size, in_groups, split_of_units
from dtensor.parallel._tensor.inputs import (
    as_dtensor,
    before_autocast,
    one_placement,
    placed_along,
    whole_along,
)
from dtensor.parallel._tensor.style import ParallelStyle

_Sizes = int | tuple[int, ...]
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


class _LayerStyle(ParallelStyle):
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
        unit: _Sizes = 1,
        period: _Sizes | None = None,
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

    def _shard_features(
        self, owner: nn.Module, name: str, mesh: DeviceMesh, dim: int | None
    ) -> None:
        mesh = in_groups(mesh, self.group_size)
        self._shard(owner, name, mesh, *dealt_to_groups(mesh, self._placements(dim)))

    def _check(self, module: nn.Module, device_mesh: DeviceMesh) -> None:
        in_groups(device_mesh, self.group_size)
        for name, dim in self._parameters(module).items():
            parameter = attrgetter(name)(module)
            check_fit(self._placements(dim), None, parameter.shape, parameter.dtype)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        for path, dim in self._parameters(module).items():
            owner, _, name = path.rpartition(".")
            self._shard_features(module.get_submodule(owner), name, device_mesh, dim)
        earlier = getattr(vars(module).get("forward"), "__self__", None)
        if isinstance(earlier, LayerForward):
            del module.forward  # This style replaces the earlier one.
            if earlier.inner is not None:
                module.forward = earlier.inner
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


@final
class ColwiseParallel(_LayerStyle):
    """Each rank computes some of a layer's output features, from its whole input.

    It shards `nn.Linear`, `nn.Embedding` and Transformers' `Conv1D`. The ranks' parts may be uneven
    or empty. A `RowwiseParallel` layer with the same `unit` takes its output where that lies.

    Args:
        input_layouts: How a plain input lies; by default replicated.
        output_layouts: How the output lies; by default split as the features are.
        use_local_output: Return the local tensor. By default only a replicated output is.
        unit: Deal the features out in blocks of this size, such as that of a head. A tuple has one
            entry for each section of `period`, as for `dtensor.Shard`.
        period: Deal out each run of this many features separately, as for a fused weight.
        group_size: That many neighbouring ranks form a group, and units are dealt to the groups.
            It is for more ranks than key heads.
        inner_unit: Deal each unit out within its group in blocks of this size, as query heads are.
            By default all ranks of a group hold its units, as they do a key head.
        gathers_group: The ranks of a group split its part of the weight evenly, and gather the
            output. It is for one fused weight of queries, keys and values.

    Raises:
        ShardingError: A layout is not one placement, `Shard` refuses `unit` or `period`, or the
            arguments for groups do not go together. When it is applied: `group_size` does not
            divide the mesh.

    Example:
        Three heads of two features, on two ranks:

        >>> import torch, dtensor, funcol
        >>> from dtensor.parallel import ColwiseParallel, parallelize_module
        >>> def rank():
        ...     mesh = dtensor.init_device_mesh("cpu", (2,))
        ...     layer = parallelize_module(torch.nn.Linear(4, 6), mesh, ColwiseParallel(unit=2))
        ...     output = layer(torch.ones(4))
        ...     return output.shape, output.to_local().shape
        >>> funcol.simulate(rank, 2)
        [(torch.Size([6]), torch.Size([4])), (torch.Size([6]), torch.Size([2]))]
    """

    _splits_output = True

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool | None = None,
        unit: _Sizes = 1,
        period: _Sizes | None = None,
        group_size: int = 1,
        inner_unit: int | None = None,
        gathers_group: bool = False,
    ) -> None:
        super().__init__(
            input_layouts=input_layouts,
            output_layouts=output_layouts,
            use_local_output=use_local_output,
            unit=unit,
            period=period,
            group_size=group_size,
            inner_unit=inner_unit,
        )
        if gathers_group and (group_size == 1 or inner_unit is not None):
            raise ShardingError(
                "gathers_group=True repeats the output on the ranks of a group. Give a group_size "
                "above 1, and no inner_unit."
            )
        self.gathers_group = gathers_group

    def _input(self, module: nn.Module, mesh: DeviceMesh, tensor: Tensor) -> Any:
        if not isinstance(tensor, DTensor):
            given = REPLICATE if self.input_layouts is None else self.input_layouts[0]
            # The operator keeps a plain tensor's gradient plain, but never gets a transform's.
            if type(given) is Replicate and not transforms_active():
                is_cast = tensor.requires_grad and torch.is_autocast_enabled(mesh.device_type)
                is_cast = is_cast and tensor.dtype == torch.float32 and torch.is_grad_enabled()
                return before_autocast(tensor, mesh) if is_cast else tensor
            tensor = as_dtensor(tensor, mesh, given)
        return whole_along(tensor, mesh)


@final
class RowwiseParallel(_LayerStyle):
    """Each rank multiplies some of a layer's input features, or holds some of a vocabulary.

    It shards the same layers as `ColwiseParallel`. A bias is replicated, and is added once.

    Args:
        input_layouts: How a plain input lies. By default it is replicated if it has all the
            features, and is this rank's part of them otherwise.
        output_layouts: How the output lies; by default replicated, which takes one all-reduce.
        use_local_output: Return the local tensor. By default only a replicated output is.
        unit: Deal the features out in blocks of this size, such as that of a head.
        period: Deal out each run of this many features separately.
        group_size: As for `ColwiseParallel`. A plain input then has all the features, unless
            `input_layouts` says otherwise.
        inner_unit: Deal each unit out within its group in blocks of this size.

    Raises:
        ShardingError: As for `ColwiseParallel`.

    Example:
        >>> import torch, dtensor, funcol
        >>> from dtensor.parallel import RowwiseParallel, parallelize_module
        >>> def rank():
        ...     mesh = dtensor.init_device_mesh("cpu", (2,))
        ...     layer = torch.nn.Linear(5, 1, bias=False)
        ...     parallelize_module(layer, mesh, RowwiseParallel())
        ...     torch.nn.init.ones_(layer.weight)
        ...     return layer.weight.to_local().shape, layer(torch.ones(5)).item()
        >>> funcol.simulate(rank, 2)
        [(torch.Size([1, 3]), 5.0), (torch.Size([1, 2]), 5.0)]
    """

    _splits_output = False

    def _input(self, module: nn.Module, mesh: DeviceMesh, tensor: Tensor) -> Any:
        is_table = isinstance(module, nn.Embedding)
        if is_dtensor(tensor):
            return placed_along(tensor, mesh, REPLICATE) if is_table else self._split(tensor, mesh)
        given = None if self.input_layouts is None else self.input_layouts[0]
        if is_table:
            if given is None:
                return tensor
            return placed_along(as_dtensor(tensor, mesh, given), mesh, REPLICATE)
        weight: Any = module.weight
        width = weight.shape[self._split_dim(module)]
        shape = (*tensor.shape[:-1], width)
        if given is not None:
            if given.is_shard(-1) or given.is_shard(tensor.ndim - 1):
                tensor = DTensor.from_local(tensor, mesh, [given], shape=shape)
            return self._split(as_dtensor(tensor, mesh, given), mesh)
        if self.group_size > 1:
            return DTensor.from_local(tensor, mesh) if transforms_active() else tensor
        if mesh.size() > 1 and on_first_rank(self.features, width, mesh.size()):
            # The first rank cannot tell a replicated input from its part of one. So the others
            # widen their empty parts, which they do not read, and all take it as replicated.
            if tensor.size(-1) == 0:
                tensor = nn.functional.pad(tensor, (0, width))
            if tensor.size(-1) == width:
                return self._split(_first_ranks(tensor, mesh), mesh)
        elif tensor.size(-1) == width:
            return DTensor.from_local(tensor, mesh) if transforms_active() else tensor
        return DTensor.from_local(tensor, mesh, [self.features], shape=shape)

    def _split(self, tensor: Tensor, mesh: DeviceMesh) -> Any:
        return placed_along(tensor, mesh, self.features, False, *self._group)


@graph_node
def _first_ranks(tensor: Tensor, mesh: DeviceMesh) -> Any:
    return boundary.trusted(DTensor.from_local(tensor, mesh))


def follow_tied_weight(embedding: nn.Embedding, mesh: DeviceMesh) -> None:
    """Give its style to an embedding that was sharded only by way of a layer that it is tied to."""
    weight, forward = embedding.weight, vars(embedding).get("forward")
    if isinstance(getattr(forward, "__self__", None), LayerForward):
        return
    if isinstance(weight, DTensor) and isinstance(shard := weight.placements[0], Shard):
        style = RowwiseParallel if shard.dim == 0 else ColwiseParallel
        style(output_layouts=REPLICATE, unit=shard.unit, period=shard.period)._apply(
            embedding, mesh
        )
