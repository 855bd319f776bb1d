"""Splitting a linear layer or an embedding by its output features, or by its input features."""

from typing import Any, final

import torch
from torch import Tensor, nn

from dtensor._conversion import boundary
from dtensor._conversion.transforms import is_dtensor
from dtensor._errors import ShardingError
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import REPLICATE, Placement, Replicate, Shard
from dtensor._layout.split import on_first_rank
from dtensor._tensor import DTensor
from dtensor._torch import transforms_active
from dtensor._torch.dynamo import graph_node
from dtensor.parallel._tensor.forward import LayerForward
from dtensor.parallel._tensor.inputs import (
    as_dtensor,
    before_autocast,
    placed_along,
    whole_along,
)
from dtensor.parallel._tensor.layer_style import LayerStyle, Sizes
from dtensor.parallel._tensor.layer_style import output_dim as output_dim


@final
class ColwiseParallel(LayerStyle):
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
        unit: Sizes = 1,
        period: Sizes | None = None,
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
class RowwiseParallel(LayerStyle):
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
    if LayerForward.of(embedding) is not None:
        return
    weight = embedding.weight
    if isinstance(weight, DTensor) and isinstance(shard := weight.placements[0], Shard):
        style = RowwiseParallel if shard.dim == 0 else ColwiseParallel
        style(output_layouts=REPLICATE, unit=shard.unit, period=shard.period)._apply(
            embedding, mesh
        )
