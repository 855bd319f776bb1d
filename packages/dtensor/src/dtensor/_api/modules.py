"""Turning all the parameters and buffers of a module into DTensors."""

import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn

from dtensor._api.distribute import distribute_tensor
from dtensor._api.parameters import Holders, Slot, inherit, refill
from dtensor._api.replicas import has_peers, make_alike, plain_tensors, share_generators
from dtensor._conversion.optimizer_state import cut_like
from dtensor._conversion.transforms import layout_of
from dtensor._errors import ShardingError
from dtensor._layout.mesh import DeviceMesh, rebuild_mesh
from dtensor._layout.mesh_sources import as_mesh
from dtensor._tensor import DTensor

_Module = TypeVar("_Module", bound=nn.Module)
_MARK = "_is_distributed_by_dtensor"
_LOADS_SHARDS = "_shards_assigned_state"

sys.modules["dtensor._modules"] = sys.modules[__name__]  # As models pickled before 0.3.0 name it.


def distribute_module(
    module: _Module,
    device_mesh: Any = None,
    partition_fn: Callable[[str, nn.Module, DeviceMesh], Any] | None = None,
    input_fn: Callable[..., Any] | None = None,
    output_fn: Callable[..., Any] | None = None,
) -> _Module:
    """Make every parameter and buffer of `module` a DTensor, in place, and return it.

    Tensors that were tied stay tied. They lie as the first of their owners that `partition_fn`
    has sharded has them.

    Args:
        module: Every rank passes one of the same structure.
        device_mesh: The ranks; by default the mesh of an enclosing `with mesh:`.
        partition_fn: Called as `partition_fn(name, submodule, mesh)` for each submodule, to
            replace tensors by DTensors. The others are replicated, with the first rank's values.
        input_fn: `input_fn(module, inputs, mesh)` gives the positional inputs of each call.
        output_fn: `output_fn(module, outputs, mesh)` gives its outputs.

    Raises:
        ShardingError: `module` is not a module or has been distributed already, or a function
            takes other arguments.

    Example:
        >>> import torch, funcol
        >>> from dtensor import Shard, distribute_module, distribute_tensor, init_device_mesh
        >>> def by_rows(name, module, mesh):
        ...     weight = distribute_tensor(module.weight, mesh, [Shard(0)])
        ...     module.weight = torch.nn.Parameter(weight)
        >>> def main():
        ...     mesh = init_device_mesh("cpu", (2,))
        ...     layer = distribute_module(torch.nn.Linear(3, 4), mesh, by_rows)
        ...     return layer.weight.placements, layer.bias.placements
        >>> funcol.simulate(main, 2)[0]
        ((Shard(dim=0),), (Replicate(),))
    """
    if not isinstance(module, nn.Module):
        raise ShardingError(
            f"Expected a module, but got a {type(module).__name__}. For a tensor, use "
            "distribute_tensor()."
        )
    if getattr(module, _MARK, False):
        raise ShardingError(
            "distribute_module should only be called once on a module. Do all the sharding in one "
            "partition_fn."
        )
    mesh = as_mesh(device_mesh)
    before = None if input_fn is None else _with_module(input_fn, "input_fn")
    after = None if output_fn is None else _with_module(output_fn, "output_fn")

    holders = Holders([module])
    ties = _ties(module)
    for name, parameter in module.named_parameters():
        holders.check(parameter, name)
    if partition_fn is not None:
        make_alike(plain_tensors(module), mesh, 0)  # It may cut the parts from a rank's own values.
        for path, submodule in module.named_modules():
            partition_fn(path, submodule, mesh)
    for tensor, places in ties:
        _tie_again(tensor, places, holders)
    for tensor, places in _ties(module):
        if not isinstance(tensor, DTensor):
            setattr(*places[0], _replica(tensor, mesh))
            _tie_again(tensor, places, holders)
    _share_generators(module, mesh)
    for owner in filter(_tensors_of, module.modules()):
        shard_assigned_state(owner)

    if before is not None:
        module.register_forward_pre_hook(lambda this, inputs: before(this, inputs, mesh))
    if after is not None:
        module.register_forward_hook(lambda this, inputs, outputs: after(this, outputs, mesh))
    setattr(module, _MARK, True)
    return module


def _share_generators(module: nn.Module, mesh: DeviceMesh) -> None:
    """Along the dimensions that split a parameter. Along the others, ranks may draw own batches."""
    layouts = [layout for layout in map(layout_of, module.parameters()) if layout is not None]
    dims = sorted({m for layout in layouts if layout.mesh == mesh for m, _ in layout.splits})
    if dims and has_peers(mesh):
        ranks = mesh.ranks_along(mesh.get_coordinate() or (), dims)
        share_generators(rebuild_mesh(mesh.device_type, ranks, (len(ranks),)))


def shard_assigned_state(module: nn.Module) -> None:
    """Keep the DTensors of `module` as they lie under `load_state_dict(..., assign=True)`."""
    if not vars(module).get(_LOADS_SHARDS):
        module.register_load_state_dict_pre_hook(_cut_assigned)
        setattr(module, _LOADS_SHARDS, True)


def _cut_assigned(module: nn.Module, state: Any, prefix: str, metadata: Any, *_: Any) -> None:
    if not metadata.get("assign_to_params_buffers"):
        return
    for name, held in _tensors_of(module):
        given = state.get(prefix + name)
        if isinstance(held, DTensor) and isinstance(given, Tensor) and given.shape == held.shape:
            part = cut_like(held, given)
            if isinstance(held, nn.Parameter) and given is not held:
                refill(held, part)  # A new parameter would have neither its ties nor its hooks.
            state[prefix + name] = held if isinstance(held, nn.Parameter) else part


def _tensors_of(owner: nn.Module) -> list[tuple[str, Tensor]]:
    return [*owner.named_parameters("", False, False), *owner.named_buffers("", False, False)]


def _tie_again(before: Tensor, places: list[Slot], holders: Holders) -> None:
    """Put the first DTensor that has taken one of the `places` of `before` in all of them."""
    # A tensor of another shape is a new one, not a sharded form of the old.
    places = [at for at in places if getattr(getattr(*at, None), "shape", None) == before.shape]
    chosen = next((t for at in places if isinstance(t := getattr(*at), DTensor)), before)
    if chosen is before:
        return
    if isinstance(before, nn.Parameter) and isinstance(chosen, nn.Parameter):
        inherit(chosen, before)
        places += holders.replace(before, chosen)
    for owner, name in places:
        setattr(owner, name, chosen)
        shard_assigned_state(owner)


def _replica(plain: Tensor, mesh: DeviceMesh) -> Tensor:
    replica = distribute_tensor(plain.detach(), mesh)
    if isinstance(plain, nn.Parameter):
        return nn.Parameter(replica, plain.requires_grad)
    return replica.requires_grad_(plain.requires_grad)


def _ties(module: nn.Module) -> list[tuple[Tensor, list[Slot]]]:
    ties: dict[int, tuple[Tensor, list[Slot]]] = {}
    for owner in module.modules():
        for name, tensor in _tensors_of(owner):
            ties.setdefault(id(tensor), (tensor, []))[1].append((owner, name))
    return list(ties.values())


def _with_module(fn: Callable[..., Any], name: str) -> Callable[..., Any]:
    """`fn` as a function of (module, values, mesh); its older form takes no module."""
    if _accepts(fn, 3):
        return fn
    if not _accepts(fn, 2):
        raise ShardingError(f"{name} must be a function of 3 arguments: module, values and mesh.")
    warnings.warn(
        f"{name} takes (values, mesh), which is deprecated. Take (module, values, mesh).",
        FutureWarning,
        stacklevel=3,
    )
    return lambda module, values, mesh: fn(values, mesh)


def _accepts(fn: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(fn).bind(*[None] * count)
    except TypeError:
        return False
    return True
