"""Finding a group while Dynamo traces the caller.

Dynamo cannot follow the look-up, so it runs that once and keeps the answer with no guard. All that
the answer depends on is therefore read here, in traced code, where reading makes a guard.
"""

from operator import index
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from funcol._torch import constant_when_compiling
from funcol._world.context import find_group, get_rank, get_world_size
from funcol._world.groups import Group, GroupLike
from subclass_core import add_to_cache_key

_IS_OLD = torch.__version__ < "2.12"


class Place(NamedTuple):
    """What a graph needs to know about a group."""

    name: str
    rank: int
    size: int


def locate(group: GroupLike, tag: str) -> Group | Place:
    if not is_dynamo_compiling():
        return find_group(group, tag)
    return Place(*_look_up(_as_constant(group), tag, get_rank(), get_world_size()))


def _as_constant(group: Any) -> Any:
    if isinstance(group, str | range):
        return group
    if isinstance(group, ProcessGroup):  # Dynamo refuses to ask one for what it lacks.
        return group.group_name
    if isinstance(group, list | tuple):
        # `index` pins a number that Dynamo has made symbolic.
        if len(group) == 2 and not isinstance(group[0], int) and _is_mesh(group[0]):
            mesh, dim = group
            return _group_of(mesh, index(dim) if isinstance(dim, int) else dim).group_name
        return tuple([index(n) if isinstance(n, int) else _as_constant(n) for n in group])
    return (_group_of(group) if _is_mesh(group) else group).group_name


def _group_of(mesh: Any, *mesh_dim: Any) -> Any:
    # Dynamo in torch 2.11 cannot step into a bound method of a constant that the graph has made.
    if _IS_OLD and not isinstance(mesh, DeviceMesh) and hasattr(type(mesh), "get_group"):
        return type(mesh).get_group(mesh, *mesh_dim)
    return mesh.get_group(*mesh_dim)


def _is_mesh(group: Any) -> bool:
    # Dynamo in torch 2.11 refuses `hasattr` on PyTorch's mesh.
    return isinstance(group, DeviceMesh) or hasattr(group, "get_group")


@constant_when_compiling
def _look_up(group: GroupLike, tag: str, *guarded: int) -> tuple[str, int, int]:
    found = find_group(group, tag)
    # The cache keeps the backward graph too, and a process group's name hides its size.
    add_to_cache_key(f"group {found.name} of {found.size}")
    return found.name, found.rank, found.size
