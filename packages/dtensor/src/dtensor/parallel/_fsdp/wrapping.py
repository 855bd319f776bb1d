"""`fully_shard`: sharding a module's parameters, and making them a unit."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

from torch import nn

from dtensor._api.parameters import Holders
from dtensor._api.replicas import check_source, make_alike
from dtensor._layout.placement import Placement
from dtensor.parallel._experts.grid import position_in
from dtensor.parallel._fsdp.checks import (
    checked_mesh,
    checked_modules,
    checked_policies,
    checked_resharding,
)
from dtensor.parallel._fsdp.drafts import Draft, replicate
from dtensor.parallel._fsdp.layers import MANAGED
from dtensor.parallel._fsdp.lending import loans_in
from dtensor.parallel._fsdp.members import UNIT
from dtensor.parallel._fsdp.policies import (
    DataParallelMeshDims,
    MixedPrecisionPolicy,
    OffloadPolicy,
)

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
    has a batch of its own and plain outputs, and the ranks' gradients are averaged. Experts that
    `ExpertParallel` has split along a dimension of `mesh` are never gathered along that one.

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
    holders, ignored = Holders(modules), set(map(id, ignored_params or ()))
    loans, layers = list(loans_in(modules, data)), dict(_unmanaged(modules))
    # The program has not asked for a cast at the border of its experts.
    inner = dataclasses.replace(precision, output_dtype=None, cast_forward_inputs=False)
    drafts: list[Draft] = []
    for loan in loans:
        inside = [layer for layer in loan.forward.module.modules() if layer in layers]
        if loan.rest is not None and inside:
            choose = shard_placement_fn if loan.is_split else replicate
            own = {layer: layers.pop(layer) for layer in inside}
            policy = inner if layers else precision
            experts = [loan.forward.module]
            drafts.append(Draft(experts, own, loan.rest, ignored, holders, choose, policy))
    if layers:
        lent = {layer: loan.lent for loan in loans for layer in loan.forward.module.modules()}
        choose = shard_placement_fn
        drafts.append(Draft(modules, layers, data, ignored, holders, choose, precision, lent))
    for draft in drafts:
        source = position_in(draft.data, data, src_data_rank)
        make_alike(draft.own_tensors(), draft.data, source)

    *borrowers, unit = (draft.make_unit(reshards) for draft in drafts)
    unit.borrowers = tuple(borrowers)
    for loan in loans:
        loan.forward.is_lent = True
        if (own_unit := vars(loan.forward.module).get(UNIT)) and own_unit.data != data:
            own_unit.lend(loan.lent.size())
    return module


def _unmanaged(modules: Sequence[nn.Module]) -> Iterator[tuple[nn.Module, str]]:
    for index, module in enumerate(modules):
        for path, layer in module.named_modules(prefix=str(index) if len(modules) > 1 else ""):
            if not getattr(layer, MANAGED, False):
                yield layer, f"{path}." if path else ""
