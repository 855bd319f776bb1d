"""Applying a plan: a style for each of the submodules that its keys match."""

import copy
import difflib
import itertools
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from dtensor._api.modules import shard_assigned_state
from dtensor._api.parameters import Holders, inherit
from dtensor._api.replicas import (
    check_source,
    keep_alike,
    make_alike,
    plain_tensors,
    share_generators,
)
from dtensor._errors import ShardingError
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.mesh_sources import as_mesh
from dtensor._tensor import DTensor
from dtensor.parallel._tensor.adapters import adapted_layer, follow_styles
from dtensor.parallel._tensor.linear import ColwiseParallel, RowwiseParallel, follow_tied_weight
from dtensor.parallel._tensor.style import ParallelStyle

_Module = TypeVar("_Module", bound=nn.Module)


def parallelize_module(
    module: _Module,
    device_mesh: Any = None,
    parallelize_plan: ParallelStyle | Mapping[str, ParallelStyle] | None = None,
    *,
    src_data_rank: int | None = 0,
) -> _Module:
    """Shard `module` in place, and return it. Weights that were tied stay tied.

    All its parameters and buffers, sharded or not, get one rank's values. The ranks' default
    generators get the first rank's state, so that dropout and sampling agree.

    Args:
        module: The model.
        device_mesh: A 1-D mesh, such as `mesh["tp"]`; by default that of a `with mesh:` block. It
            may have more dimensions if all styles name theirs, as `ExpertParallel` can.
        parallelize_plan: A style for `module` itself, or styles by submodule name. Each part of a
            name may hold shell wildcards, as in `"layers.*.mlp.up_proj"`. Of several styles that
            shard one layer, the last counts.
        src_data_rank: The position in the mesh of the rank whose weights are used. With None
            nothing is sent, and the ranks' weights are checked to be equal.

    Raises:
        ShardingError: The mesh has several dimensions, the plan holds something other than styles,
            a key matches no module, a style does not fit, or weights that are not sent differ. The
            model is then unchanged.

    Example:
        >>> import copy, torch, dtensor, funcol
        >>> from torch import nn
        >>> from dtensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
        >>> mlp, x = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4)), torch.ones(4)
        >>> plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        >>> def rank():
        ...     mesh = dtensor.init_device_mesh("cpu", (2,))
        ...     sharded = parallelize_module(copy.deepcopy(mlp), mesh, plan)
        ...     return sharded[0].weight.placements, torch.allclose(sharded(x), mlp(x), atol=1e-6)
        >>> funcol.simulate(rank, 2)
        [((Shard(dim=0),), True), ((Shard(dim=0),), True)]
    """
    mesh = as_mesh(device_mesh)
    steps = _matched(module, parallelize_plan)
    if mesh.ndim != 1 and not (steps and all(style._names_its_dims for *_, style in steps)):
        raise ShardingError(
            f"parallelize_module needs a 1-D mesh, but got {mesh}. Pass one of its dimensions, as "
            "in mesh['tp']."
        )
    holders, changed = Holders([module]), {}
    for name, layer, style in steps:
        _check(name, layer, style, mesh)
        for path, parameter in layer.named_parameters(name):
            holders.check(parameter, path)
    check_source(src_data_rank, mesh)
    if src_data_rank is None:
        make_alike(plain_tensors(module), mesh, None)
    for _, layer, given in steps:
        style = copy.copy(given)
        style.src_data_rank = src_data_rank
        before = dict(layer.named_parameters(remove_duplicate=False))
        style._apply(layer, mesh)
        for path, parameter in layer.named_parameters(remove_duplicate=False):
            if path in before and parameter is not before[path]:
                if isinstance(parameter, DTensor) and parameter.shape == before[path].shape:
                    inherit(parameter, before[path])
                for owner, _ in holders.replace(before[path], parameter):
                    changed[id(owner)] = owner
    for owner in changed.values():
        shard_assigned_state(owner)
        if isinstance(owner, nn.Embedding) and getattr(owner.weight, "device_mesh", None) == mesh:
            follow_tied_weight(owner, mesh)
    if src_data_rank is not None:
        make_alike(plain_tensors(module), mesh, src_data_rank)
    follow_styles(module)
    share_generators(mesh)
    keep_alike(module, mesh)
    return module


def _matched(module: nn.Module, plan: Any) -> list[tuple[str, nn.Module, ParallelStyle]]:
    if isinstance(plan, ParallelStyle):
        plan = {"": plan}
    if not isinstance(plan, Mapping) or not all(
        isinstance(key, str) and isinstance(style, ParallelStyle) for key, style in plan.items()
    ):
        raise ShardingError(
            f"The plan is {plan!r}. Give an instance of a style, or a dictionary from module names "
            "to such instances, as in {'mlp.up': ColwiseParallel()}."
        )
    layers = dict(module.named_modules(remove_duplicate=False))
    steps: dict[tuple[int, int], tuple[str, nn.Module, ParallelStyle]] = {}
    # A plan may have a key for each layer, so a key meets only the names that start as it does.
    starting: dict[tuple[str, ...], list[str]] = {}
    for name in layers:
        for count in range(len(parts := tuple(name.split("."))) + 1):
            starting.setdefault(parts[:count], []).append(name)
    for key, style in plan.items():
        start = tuple(itertools.takewhile(frozenset("*?[").isdisjoint, key.split(".")))
        names = [name for name in starting.get(start, ()) if matches(name, key)]
        if not names:
            nearest = difflib.get_close_matches(key, layers, 1, 0)
            raise ShardingError(
                f"The plan's key {key!r} matches no module of {type(module).__name__}. The nearest "
                f"name is {nearest[0]!r}; named_modules() lists them all, and '*' stands for one "
                "part of a name."
            )
        for name in names:  # A module that has two names is still sharded once.
            layer = layers[name]
            if isinstance(style, ColwiseParallel | RowwiseParallel):
                layer = adapted_layer(layer) or layer
            steps.setdefault((id(layer), id(style)), (name, layer, style))
    # Sharding communicates, and the ranks' plans may list their keys in different orders.
    places = {id(layer): place for place, layer in enumerate(module.modules())}
    return sorted(steps.values(), key=lambda step: places[id(step[1])])


def matches(name: str, key: str) -> bool:
    """Whether a plan's key stands for the module of this name."""
    if name == key or not name:
        return name == key
    parts, patterns = name.split("."), key.split(".")
    return len(parts) == len(patterns) and all(map(fnmatchcase, parts, patterns))


def _check(name: str, layer: nn.Module, style: ParallelStyle, mesh: DeviceMesh) -> None:
    try:
        style._check(layer, mesh)
    except ShardingError as error:
        raise ShardingError(f"Cannot shard {name or 'the model'!r}. {error}") from None
