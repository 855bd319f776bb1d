"""`fully_shard`: sharding a module's parameters, and making them a unit."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from dtensor._api.modules import shard_assigned_state
from dtensor._api.parameters import Holders, Slot, inherit
from dtensor._api.replicas import check_source, make_alike
from dtensor._conversion.own import is_own
from dtensor._errors import ShardingError
from dtensor._layout.layout import Layout
from dtensor._layout.placement import Placement
from dtensor.parallel._fsdp.checks import (
    checked_mesh,
    checked_modules,
    checked_policies,
    checked_resharding,
)
from dtensor.parallel._fsdp.layers import IGNORED, MANAGED
from dtensor.parallel._fsdp.members import UNIT, is_sharded, layout_for, part_of
from dtensor.parallel._fsdp.module import class_for
from dtensor.parallel._fsdp.policies import (
    DataParallelMeshDims,
    MixedPrecisionPolicy,
    OffloadPolicy,
)
from dtensor.parallel._fsdp.unit import Unit

_Modules = TypeVar("_Modules", bound=nn.Module | Sequence[nn.Module])


def fully_shard(
    module: _Modules,
    *,
    mesh: Any = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: Callable[[nn.Parameter], Placement | None] | None = None,
    mp_policy: MixedPrecisionPolicy = MixedPrecisionPolicy(),  # noqa: B008
    offload_policy: OffloadPolicy = OffloadPolicy(),  # noqa: B008
    ignored_params: Collection[nn.Parameter] | None = None,
    dp_mesh_dims: DataParallelMeshDims | None = None,
    src_data_rank: int | None = 0,
) -> _Modules:
    """Shard the parameters of `module` in place, gather them while it runs, and return it.

    Call it on the blocks of a model, and then on the model. Each call makes a *unit* of the
    parameters that no earlier one has, and those are gathered together. They and the buffers get
    one rank's values. A parameter that is added or replaced later is sharded at the next call.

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
        dp_mesh_dims: Which dimensions of `mesh` to shard and replicate along, if it has others too.
        src_data_rank: The position in the mesh of the rank whose values are used. With None
            nothing is sent, and the ranks' values are checked to be equal.

    Returns:
        `module`, which is now also an `FSDPModule`.

    Raises:
        ShardingError: An argument is unsuitable, the caller is not in the mesh, the module is
            already part of a unit, or values that are not sent differ. The model is then unchanged.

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
    data = checked_mesh(mesh, dp_mesh_dims)
    reshards = checked_resharding(reshard_after_forward, data)
    precision = checked_policies(mp_policy, offload_policy, data)
    check_source(src_data_rank, data)
    holders = Holders(modules)
    layers = dict(_unmanaged(modules))
    ignored = set(map(id, ignored_params or ()))
    left: list[Slot] = []
    layouts: dict[int, tuple[nn.Parameter, Layout]] = {}
    for layer, path in layers.items():
        for name, parameter in layer.named_parameters(recurse=False, remove_duplicate=False):
            if id(parameter) in ignored:
                left.append((layer, name))
                continue
            holders.check(parameter, path + name)
            try:
                layouts[id(parameter)] = parameter, layout_for(parameter, data, shard_placement_fn)
            except ShardingError as error:
                raise ShardingError(f"Cannot shard {path + name!r}. {error}") from None
    make_alike(_own_tensors(layers, ignored, data), data, src_data_rank)

    for parameter, layout in layouts.values():
        if not is_sharded(parameter):
            sharded: Any = nn.Parameter(part_of(parameter, layout, data), parameter.requires_grad)
            inherit(sharded, parameter)
            sharded._data_mesh = data
            for owner, _ in holders.replace(parameter, sharded):
                shard_assigned_state(owner)
    for layer, name in left:
        vars(layer)[IGNORED] = (*vars(layer).get(IGNORED, ()), name)
    unit = Unit(modules, data, precision)
    unit.reshards_after_forward = reshards
    for layer in modules:
        layer.__class__ = class_for(layer)
        vars(layer)[UNIT] = unit
        layer.register_state_dict_pre_hook(unit.reshard)
        layer.register_load_state_dict_pre_hook(unit.reshard)
    unit.update()
    return module


def _own_tensors(layers: dict[nn.Module, str], ignored: set[int], data: Any) -> dict[str, Tensor]:
    """Those of which each rank of `data` has its own copy, by name."""
    found: dict[int, tuple[str, Tensor]] = {}
    for layer, path in layers.items():
        named = (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False))
        for name, tensor in named:
            if id(tensor) not in ignored and is_own(tensor, data):
                found.setdefault(id(tensor), (path + name, tensor))
    return dict(found.values())


def _unmanaged(modules: Sequence[nn.Module]) -> Iterator[tuple[nn.Module, str]]:
    for index, module in enumerate(modules):
        for path, layer in module.named_modules(prefix=str(index) if len(modules) > 1 else ""):
            if not getattr(layer, MANAGED, False):
                yield layer, f"{path}." if path else ""
