"""Experts that are split along a dimension of the data mesh, which lends them its ranks.

They are never gathered along that dimension, since the tokens come to them. If the data mesh has
other ranks too, their module is a unit of its own on those.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import nn

from dtensor._conversion.data_mesh import dims_within
from dtensor._errors import ShardingError
from dtensor._layout.launch import get_rank
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.meshes import root_dims, root_of
from dtensor.parallel._experts.forward import ExpertForward


class Loan(NamedTuple):
    """One module of experts, the 1-D mesh that splits them, and what is left of the data mesh."""

    forward: ExpertForward
    lent: DeviceMesh
    rest: DeviceMesh | None
    is_split: bool
    """Whether `rest` has ranks that shard, as opposed to only the replicas of hybrid sharding."""


def loans_in(modules: Sequence[nn.Module], data: DeviceMesh) -> Iterator[Loan]:
    for layer in dict.fromkeys(layer for module in modules for layer in module.modules()):
        forward = ExpertForward.of(layer)
        if forward is None or forward.is_lent or (lent := forward.experts) is None:
            continue
        if set(lent.ranks) <= set(data.ranks) and (lent.size() > 1 or lent == data):
            loan = Loan(forward, lent, *_rest(data, lent))
            if loan.rest is not None and layer in modules and len(modules) > 1:
                raise ShardingError(
                    f"{type(layer).__name__} is split by expert along a part of {data}, and so is "
                    "gathered apart. Leave it out of the list, and call fully_shard on it alone."
                )
            yield loan


def _rest(data: DeviceMesh, lent: DeviceMesh) -> tuple[DeviceMesh | None, bool]:
    root = root_of(lent)
    here, inside = root._own_coordinate(), dims_within(root, data, get_rank())
    if set(root.ranks_along(here, inside)) != set(data.ranks):
        raise ShardingError(
            f"Experts are split along {lent}, but {data} is not made of dimensions of the same "
            "mesh. Take both from one, as in mesh['ep'] and mesh['dp', 'ep']."
        )
    sharding = set(data.ranks_along(data._own_coordinate(), [data.ndim - 1]))
    names: dict[bool, list[str]] = {False: [], True: []}
    for dim in inside:
        if dim not in root_dims(lent):
            shards = set(root.ranks_along(here, [dim])) <= sharding
            names[shards].append((root.mesh_dim_names or ())[dim])
    parts = [root[group]._flatten() for group in names.values() if group]
    return DeviceMesh._concatenate(parts) if parts else None, bool(names[True])
