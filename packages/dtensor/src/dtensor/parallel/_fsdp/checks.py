"""Checking the arguments of `fully_shard`."""

from typing import Any

from torch import nn

from dtensor._errors import ShardingError
from dtensor._layout.launch import get_rank
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.mesh_sources import as_mesh, default_mesh
from dtensor.parallel._fsdp.layers import MANAGED
from dtensor.parallel._fsdp.policies import MixedPrecisionPolicy, is_precision


def checked_modules(given: Any) -> list[nn.Module]:
    modules = list(given) if isinstance(given, list | tuple) else [given]
    if not modules or not all(isinstance(module, nn.Module) for module in modules):
        raise ShardingError(
            f"fully_shard takes a module or a non-empty list of modules, but got {given!r}."
        )
    for module in modules:
        name = type(module).__name__
        if isinstance(module, nn.ModuleList | nn.ModuleDict) and (
            type(module).forward is nn.Module.forward
        ):
            raise ShardingError(
                f"A {name} is never called, so it could not gather its parameters. Call "
                "fully_shard on each module in it."
            )
        if getattr(module, MANAGED, False):
            raise ShardingError(
                f"fully_shard has been applied to this {name} or to a module around it. Apply it "
                "once to each, from the inside out: the blocks first, and the model last."
            )
    return list(dict.fromkeys(modules))


def checked_mesh(given: Any, dims: Any) -> DeviceMesh:
    mesh = default_mesh() if given is None else as_mesh(given)
    if dims is not None:
        if dims.shard is None:
            raise ShardingError(
                "dp_mesh_dims names no dimension to shard along. To replicate only, name that one "
                "as shard=, and pass shard_placement_fn=lambda _: Replicate()."
            )
        named = filter(None, (dims.replicate, dims.shard))
        mesh = DeviceMesh._concatenate([mesh[names]._flatten() for names in named])
    if mesh.ndim > 2:
        raise ShardingError(
            f"fully_shard needs a mesh of one dimension, or of two for hybrid sharding, but got "
            f"{mesh}. Pass a part of it, as in mesh['dp']."
        )
    if mesh.get_coordinate() is None:
        raise ShardingError(
            f"Rank {get_rank()} is not in {mesh}. Call fully_shard only on the mesh's ranks."
        )
    return mesh


def checked_resharding(given: Any, data: DeviceMesh) -> bool | None:
    if given is None or isinstance(given, bool):
        return given
    if not isinstance(given, int) or given < 1 or data.shape[-1] % given:
        raise ShardingError(
            f"reshard_after_forward is {given!r}. Give True, False, or a number of ranks that "
            f"divides {data.shape[-1]}."
        )
    return given > 1


def checked_policies(precision: Any, offload: Any, data: DeviceMesh) -> MixedPrecisionPolicy:
    kind = type(offload).__name__
    if kind != "OffloadPolicy" and (kind, data.device_type) != ("CPUOffloadPolicy", "cpu"):
        raise ShardingError(
            f"offload_policy is {offload!r}, but shards always stay on the mesh's device, "
            f"{data.device_type}. Leave it out, and shard over more ranks if memory is short."
        )
    if type(precision).__name__ != "MixedPrecisionPolicy":
        raise ShardingError(f"mp_policy is {precision!r}. Give a MixedPrecisionPolicy.")
    dtypes = precision.param_dtype, precision.reduce_dtype, precision.output_dtype
    if not all(map(is_precision, dtypes)):
        raise ShardingError(f"mp_policy is {precision!r}. Give floating-point dtypes, or None.")
    choose = getattr(precision, "param_dtype_override_fn", None)  # PyTorch's may lack it.
    if not (choose is None or callable(choose)):
        raise ShardingError(f"param_dtype_override_fn is {choose!r}. Give a function, or None.")
    return MixedPrecisionPolicy(*dtypes, precision.cast_forward_inputs, choose)
