"""Which parameters belong to a unit, and taking in those that have been added or replaced since."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from dtensor._api.parameters import Slot, refill
from dtensor._api.replicas import make_alike
from dtensor._conversion.data_mesh import dims_within, restricted
from dtensor._conversion.gradients import GRADIENT_SCALE
from dtensor._conversion.own import averaged, own_copy
from dtensor._errors import ShardingError
from dtensor._layout.launch import get_rank
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.meshes import lifted, root_dims, shared_root
from dtensor._layout.placement import REPLICATE, Placement, Shard
from dtensor._moves.moves import move
from dtensor._moves.packed import has_own_gather, is_packed
from dtensor._runtime.labels import born
from dtensor._tensor import DTensor
from dtensor._torch import children_of, parameters_of
from dtensor.parallel._fsdp.extensions import own_rows, rows_of
from dtensor.parallel._fsdp.layers import IGNORED, LENT, MANAGED, adopt, hooks_of
from dtensor.parallel._fsdp.placing import at_rest, is_at_rest
from dtensor.parallel._fsdp.policies import chosen_dtype

if TYPE_CHECKING:
    from dtensor.parallel._fsdp.unit import Unit

UNIT = "_shard_unit"
"""The attribute of a module that `fully_shard` was called on."""

Choice = Callable[[nn.Parameter], Placement | None]


def members_of(unit: "Unit") -> tuple[list[Slot], list["Unit"]]:
    """The unit's parameters and the units inside it. Layers that are new become part of it."""
    known, slots, nested = set(unit.slots), [], []
    owners = {owner for owner, _ in known}
    for layer in _layers_of(unit.modules):
        if (other := vars(layer).get(UNIT, unit)) is not unit:
            other.parent = other.parent or unit
            nested += [other, *other.nested]
            continue
        if MANAGED not in vars(layer):
            adopt(layer, unit)
        for name, parameter in parameters_of(layer).items():
            if parameter is None or name in _ignored(layer, known):
                continue
            # A layer that two units share belongs to the first.
            if layer in owners or all(hooks.unit in (unit, None) for hooks in hooks_of(layer)):
                slots.append((layer, name))
    return slots, list(dict.fromkeys(nested))


def _ignored(layer: nn.Module, slots: set[Slot]) -> tuple[str, ...]:
    if IGNORED not in vars(layer):  # Version 0.1.0 pickled it, and knew them by having no slot.
        held = parameters_of(layer).items()
        vars(layer)[IGNORED] = tuple(
            n for n, p in held if p is not None and (layer, n) not in slots
        )
    names: tuple[str, ...] = vars(layer)[IGNORED]
    return names


def prepare(unit: "Unit", slots: Iterable[Slot]) -> None:
    """Shard the parameters in `slots` that are new, and give all of them the unit's settings."""
    scale = unit.data.size() * unit.lent_ways / unit.reducer.divisor
    for owner, name in slots:
        parameter = parameters_of(owner).get(name)
        if parameter is None or (owner, name) in unit.display.hidden:
            continue
        if (owner, name) not in unit.dtypes:
            unit.dtypes[owner, name] = chosen_dtype(unit.precision, parameter)
        if LENT in vars(owner):
            parameter._data_mesh = vars(owner)[LENT]
        elif not (is_sharded(parameter) and is_at_rest(parameter._layout, unit.data)):
            _take_in((owner, name), parameter, unit.data)
        parameter._compute_dtype = unit.dtypes[owner, name]
        if scale != 1 or GRADIENT_SCALE in vars(parameter):
            vars(parameter)[GRADIENT_SCALE] = scale


def is_prepared(unit: "Unit") -> bool:
    """Whether `prepare` would leave the unit's slots as they are."""
    for owner, name in unit.slots:
        if (parameter := parameters_of(owner).get(name)) is None or LENT in vars(owner):
            continue
        is_taken = (owner, name) in unit.dtypes and is_sharded(parameter)
        if not (is_taken and is_at_rest(parameter._layout, unit.data)):
            return False
    return True


def _layers_of(modules: Sequence[nn.Module]) -> Iterator[nn.Module]:
    """`modules` and all inside them, down to the modules of other units, in their order."""
    seen, waiting = set(), list(reversed(modules))
    while waiting:
        if (layer := waiting.pop()) is not None and layer not in seen:
            seen.add(layer)
            yield layer
            if UNIT not in vars(layer) or layer in modules:
                waiting += reversed(children_of(layer).values())


def is_sharded(parameter: Any) -> bool:
    """Whether a unit has taken `parameter`."""
    return isinstance(parameter, DTensor) and parameter._data_mesh is not None


def layout_for(parameter: nn.Parameter, data: DeviceMesh, choose: Choice | None) -> Layout:
    """Where `parameter` is to lie at rest."""
    if isinstance(parameter, DTensor) and is_sharded(parameter):
        if not is_at_rest(parameter._layout, data):
            raise ShardingError(
                f"It is tied to a parameter that is sharded over {parameter.device_mesh}. Give "
                "both of their modules the same mesh."
            )
        return parameter._layout
    if nn.parameter.is_lazy(parameter) or parameter.layout != torch.strided:
        raise ShardingError(
            "It is sparse or has no shape yet. Run a lazy module once first, or list the "
            "parameter in ignored_params."
        )
    placement = choose(parameter) if choose else None
    if placement is None:
        placement = Shard(0) if parameter.ndim else REPLICATE
    if not isinstance(placement, Placement) or placement.is_partial():
        raise ShardingError(
            f"shard_placement_fn gave {placement!r}. Return None, or dtensor's Shard or Replicate."
        )
    rest = at_rest(_present(parameter, data), data, placement)
    layout = Layout.of(rest.mesh, rest.placements, rest.shape, rest.dtype, order=rest.order)
    if has_own_gather(parameter):
        rows_of(parameter, layout)
    elif is_packed(parameter._local_tensor if isinstance(parameter, DTensor) else parameter):
        raise ShardingError(
            "It is quantized, and has no fsdp_pre_all_gather or is split already. Use a class that "
            "follows FSDP2's protocol, or list the parameter in ignored_params."
        )
    return layout


def part_of(parameter: nn.Parameter, layout: Layout, data: DeviceMesh) -> DTensor:
    """This rank's part of its own values, in new memory on the mesh's device."""
    if has_own_gather(parameter):
        return born(DTensor._wrap(own_rows(parameter, layout, data), layout))
    whole = parameter._current() if isinstance(parameter, DTensor) else parameter.detach()
    local = move(whole, _present(parameter, data), layout)
    device = "meta" if local.is_meta else data.device_type
    local = local.to(device, copy=True, memory_format=torch.contiguous_format)
    return born(DTensor._wrap(local, layout))


def _present(parameter: nn.Parameter, data: DeviceMesh) -> Layout:
    if not isinstance(parameter, DTensor):
        return Layout.like(parameter, data)
    layout, inside = parameter._layout, dims_within(parameter.device_mesh, data, get_rank())
    if shared_root((data, layout.mesh)) or {layout.placements[m] for m in inside} != {REPLICATE}:
        return layout
    # It is replicated along several dimensions that `data` has flattened.
    others = [dim for m, dim in enumerate(root_dims(layout.mesh)) if m not in inside]
    return restricted(lifted(layout), others) if others else layout.replicated(data)


def _take_in(slot: Slot, parameter: Any, data: DeviceMesh) -> None:
    """Shard a parameter that came after `fully_shard`. An optimizer may hold it, so it stays."""
    name = f"{type(slot[0]).__name__}.{slot[1]}"
    if not (isinstance(parameter, DTensor) and is_at_rest(parameter._layout, data)):
        if not (type(parameter) in (nn.Parameter, DTensor) and isinstance(parameter, nn.Parameter)):
            raise ShardingError(
                f"{name} is a {type(parameter).__name__} that came after fully_shard, and cannot "
                f"be sharded over {data} now. Make it an nn.Parameter, or add it first."
            )
        try:
            _shard_in_place(parameter, data)
        except RuntimeError as error:
            raise ShardingError(
                f"{name} came after fully_shard, and cannot be sharded over {data} now. Call the "
                "model before anything else uses it, or call fully_shard on its module before you "
                f"make the optimizer. The cause: {error}"
            ) from error
    parameter._data_mesh = data


def _shard_in_place(parameter: nn.Parameter, data: DeviceMesh) -> None:
    with torch.inference_mode(False), torch.no_grad():
        # It may have been computed from another parameter, and lie in any way.
        whole = own_copy(parameter, data, "fully_shard")
        layout, grad = layout_for(whole, data, None), parameter.grad
        make_alike({"": whole}, data, 0)
        part = part_of(whole, layout, data)
        del whole
        try:
            refill(parameter, part)
        except RuntimeError:
            parameter.grad = grad
            raise
        if grad is not None:
            parameter.grad = averaged(layout, data, grad)
