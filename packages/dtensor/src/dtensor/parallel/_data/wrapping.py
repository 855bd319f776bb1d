"""`fully_shard`: sharding a module's parameters, and making them a unit."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from dtensor._communication.moves import move
from dtensor._errors import ShardingError
from dtensor._layout.launch import get_rank
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import REPLICATE, Placement, Shard
from dtensor._tensor import DTensor
from dtensor._torch import version_of
from dtensor.parallel._data.checks import (
    MANAGED,
    checked_mesh,
    checked_modules,
    checked_policies,
    checked_resharding,
)
from dtensor.parallel._data.module import FSDPModule, sharded_class
from dtensor.parallel._data.passes import Slot
from dtensor.parallel._data.placing import at_rest, is_at_rest
from dtensor.parallel._data.policies import MixedPrecisionPolicy, OffloadPolicy
from dtensor.parallel._data.unit import LayerHooks, Unit

_Modules = TypeVar("_Modules", bound=nn.Module | Sequence[nn.Module])
_SHARDED = "_is_fully_sharded"

# What a parameter has become, for as long as another module, to which it is tied, still holds it.
_successors: Any = WeakIdKeyDictionary()


def fully_shard(
    module: _Modules,
    *,
    mesh: Any = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: Callable[[nn.Parameter], Placement | None] | None = None,
    mp_policy: MixedPrecisionPolicy = MixedPrecisionPolicy(),  # noqa: B008
    offload_policy: OffloadPolicy = OffloadPolicy(),  # noqa: B008
    ignored_params: Collection[nn.Parameter] | None = None,
) -> _Modules:
    """Shard the parameters of `module` in place, gather them while it runs, and return it.

    Call it on the blocks of a model, then on the model, and then make the optimizer. Each call
    makes a *unit* of the parameters that no earlier one has, and those are gathered together. Each
    rank cuts its part from its own values.

    A batch that is a DTensor on `mesh` gives one device's results. With plain tensors each rank
    has a batch of its own and plain outputs, and the ranks' gradients are averaged.

    Args:
        module: A module, or a list of modules whose parameters are gathered together.
        mesh: One dimension, such as `mesh["dp"]`; or two, to replicate along the first. By default
            that of a `with mesh:` block, or else all ranks.
        reshard_after_forward: Whether to free the gathered parameters until the backward pass. By
            default only a root with units inside it keeps them. A number of ranks counts as True.
        shard_placement_fn: Gives a parameter's `Shard` or `Replicate`; None means `Shard(0)`.
        mp_policy: The dtypes of computation and of communication.
        offload_policy: Shards stay on the mesh's device, so only CPUs take `CPUOffloadPolicy`.
        ignored_params: Parameters to leave as they are. Their gradients are not averaged.

    Returns:
        `module`, which is now also an `FSDPModule`.

    Raises:
        ShardingError: An argument is unsuitable, the caller is not in the mesh, or the module is
            already part of a unit. The model is then unchanged.

    Example:
        Each rank has a batch of its own, and gets its rows of the averaged gradient:

        >>> import copy, torch, dtensor, funcol
        >>> from dtensor.parallel import fully_shard
        >>> layer = torch.nn.Linear(2, 3, bias=False)
        >>> def rank():
        ...     mesh = dtensor.init_device_mesh("cpu", (2,))
        ...     sharded = fully_shard(copy.deepcopy(layer), mesh=mesh)
        ...     sharded(torch.ones(2) * funcol.get_rank()).sum().backward()
        ...     return sharded.weight.grad.to_local().tolist()
        >>> funcol.simulate(rank, 2)
        [[[0.5, 0.5], [0.5, 0.5]], [[0.5, 0.5]]]
    """
    modules = checked_modules(module)
    data = checked_mesh(mesh)
    reshards = checked_resharding(reshard_after_forward, data)
    precision = checked_policies(mp_policy, offload_policy, data)
    layers = dict(_unmanaged(modules))
    ignored = set(map(id, ignored_params or ()))
    slots: list[Slot] = []
    layouts: dict[int, tuple[nn.Parameter, Layout]] = {}
    for layer, path in layers.items():
        for name, parameter in layer.named_parameters(recurse=False, remove_duplicate=False):
            if id(parameter) not in ignored:
                slots.append((layer, name))
                try:
                    layouts[id(parameter)] = parameter, _layout(parameter, data, shard_placement_fn)
                except ShardingError as error:
                    raise ShardingError(f"Cannot shard {path + name!r}. {error}") from None

    sharded = {key: _sharded(*pair, data) for key, pair in layouts.items()}
    for layer, name in slots:
        setattr(layer, name, sharded[id(getattr(layer, name))])
    inner = (m._shard_unit for top in modules for m in top.modules() if isinstance(m, FSDPModule))
    unit = Unit(modules, slots, data, precision, list(dict.fromkeys(inner)))
    unit.reshards_after_forward = reshards
    for nested in unit.nested:
        nested.parent = nested.parent or unit
    slots_of: dict[nn.Module, list[Slot]] = {}
    for slot in unit.slots:
        slots_of.setdefault(slot[0], []).append(slot)
    for layer in layers:
        _adopt(layer, unit, slots_of)
    return module


def _unmanaged(modules: Sequence[nn.Module]) -> Iterator[tuple[nn.Module, str]]:
    for module in modules:
        for path, layer in module.named_modules():
            if not getattr(layer, MANAGED, False):
                yield layer, f"{path}." if path else ""


def _successor(parameter: nn.Parameter, data: DeviceMesh) -> Any:
    """The sharded form that a tied parameter already has."""
    if isinstance(parameter, DTensor) and getattr(parameter, _SHARDED, False):
        found = parameter
    else:
        found = _successors.get(parameter, {}).get((get_rank(), version_of(parameter)))
    if found is not None and not is_at_rest(found._layout, data):
        raise ShardingError(
            f"It is tied to a parameter that is sharded over {found.device_mesh}. Give both of "
            "their modules the same mesh."
        )
    return found


def _layout(parameter: nn.Parameter, data: DeviceMesh, choose: Any) -> Layout:
    if (found := _successor(parameter, data)) is not None:
        layout: Layout = found._layout
        return layout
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
    return Layout.of(rest.mesh, rest.placements, rest.shape, rest.dtype, order=rest.order)


def _present(parameter: nn.Parameter, data: DeviceMesh) -> Layout:
    return parameter._layout if isinstance(parameter, DTensor) else Layout.like(parameter, data)


def _sharded(parameter: nn.Parameter, layout: Layout, data: DeviceMesh) -> Any:
    if (found := _successor(parameter, data)) is not None:
        return found
    whole = parameter._current() if isinstance(parameter, DTensor) else parameter.detach()
    local = move(whole, _present(parameter, data), layout)
    device = "meta" if local.is_meta else data.device_type
    local = local.to(device, copy=True, memory_format=torch.contiguous_format)
    result = nn.Parameter(DTensor._wrap(local, layout), parameter.requires_grad)
    setattr(result, _SHARDED, True)
    _successors.setdefault(parameter, {})[get_rank(), version_of(parameter)] = result
    return result


def _adopt(layer: nn.Module, unit: Unit, slots_of: dict[nn.Module, list[Slot]]) -> None:
    setattr(layer, MANAGED, True)
    for name, buffer in layer.named_buffers(recurse=False):
        if buffer.device.type not in ("meta", unit.data.device_type):
            setattr(layer, name, buffer.to(unit.data.device_type))
    if layer in unit.modules:
        layer.__class__ = sharded_class(type(layer))  # type: ignore[arg-type]
        vars(layer)["_shard_unit"] = unit
        layer.register_state_dict_pre_hook(unit.reshard)
        layer.register_load_state_dict_pre_hook(unit.reshard)
    elif layer in slots_of:
        hooks = LayerHooks(unit, [s for inner in layer.modules() for s in slots_of.get(inner, ())])
        layer.register_forward_pre_hook(hooks.before, prepend=True, with_kwargs=True)
        layer.register_forward_hook(hooks.after, always_call=True)
