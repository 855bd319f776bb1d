"""Making a unit in two steps, so that an error leaves the model unchanged."""

from collections.abc import Mapping
from typing import Any, final

import torch
from torch import Tensor, nn

from dtensor._api.modules import shard_assigned_state
from dtensor._api.parameters import Holders, Slot, inherit
from dtensor._conversion.own import is_own
from dtensor._errors import ShardingError
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import REPLICATE, Placement
from dtensor._tensor import DTensor
from dtensor.parallel._fsdp.layers import IGNORED, LENT
from dtensor.parallel._fsdp.members import UNIT, Choice, is_sharded, layout_for, part_of
from dtensor.parallel._fsdp.module import class_for
from dtensor.parallel._fsdp.policies import MixedPrecisionPolicy, chosen_dtype
from dtensor.parallel._fsdp.unit import Unit


@final
class Draft:
    """A unit to be. Making one checks its parameters and changes nothing.

    `lent` has the layers that are split by expert along all of `data`, with their mesh.
    """

    def __init__(
        self,
        modules: list[nn.Module],
        layers: dict[nn.Module, str],
        data: DeviceMesh,
        ignored: set[int],
        holders: Holders,
        choose: Choice | None,
        precision: MixedPrecisionPolicy,
        lent: Mapping[nn.Module, DeviceMesh] | None = None,
    ) -> None:
        self.modules, self.layers, self.data, self.holders = modules, layers, data, holders
        self.lent = {layer: mesh for layer, mesh in (lent or {}).items() if layer in layers}
        self.ignored, self.precision = ignored, precision
        self.dtypes: dict[Slot, torch.dtype | None] = {}
        self.left: list[Slot] = []
        self.layouts: dict[int, tuple[nn.Parameter, Layout, DeviceMesh]] = {}
        for layer, path in layers.items():
            mesh, chosen = (self.lent[layer], replicate) if layer in self.lent else (data, choose)
            for name, parameter in layer.named_parameters(recurse=False, remove_duplicate=False):
                if id(parameter) in ignored:
                    self.left.append((layer, name))
                    continue
                self.dtypes[layer, name] = chosen_dtype(precision, parameter)
                if layer not in self.lent or not isinstance(parameter, DTensor):
                    holders.check(parameter, path + name)
                    try:
                        layout = layout_for(parameter, mesh, chosen)
                    except ShardingError as error:
                        raise ShardingError(f"Cannot shard {path + name!r}. {error}") from None
                    self.layouts[id(parameter)] = parameter, layout, mesh

    def make_unit(self, reshards: bool | None) -> Unit:
        for parameter, layout, mesh in self.layouts.values():
            if not is_sharded(parameter):
                sharded: Any = nn.Parameter(
                    part_of(parameter, layout, mesh), parameter.requires_grad
                )
                inherit(sharded, parameter)
                sharded._data_mesh = mesh
                for owner, _ in self.holders.replace(parameter, sharded):
                    shard_assigned_state(owner)
        for layer, name in self.left:
            vars(layer)[IGNORED] = (*vars(layer).get(IGNORED, ()), name)
        for layer, mesh in self.lent.items():
            vars(layer)[LENT] = mesh
        unit = Unit(self.modules, self.data, self.precision)
        unit.reshards_after_forward, unit.dtypes = reshards, self.dtypes
        for layer in self.modules:
            layer.__class__ = class_for(layer)
            vars(layer)[UNIT] = unit
            layer.register_state_dict_pre_hook(unit.reshard)
            layer.register_load_state_dict_pre_hook(unit.reshard)
        unit.update()
        return unit

    def own_tensors(self) -> dict[str, Tensor]:
        """Those of which each rank of the data mesh has its own copy, by name."""
        found: dict[int, tuple[str, Tensor]] = {}
        for layer, path in self.layers.items():
            named = (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False))
            for name, tensor in named:
                if id(tensor) not in self.ignored and is_own(tensor, self.data):
                    found.setdefault(id(tensor), (path + name, tensor))
        return dict(found.values())


def replicate(parameter: nn.Parameter) -> Placement:
    return REPLICATE
