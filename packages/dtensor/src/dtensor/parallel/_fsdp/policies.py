"""The policies of `fully_shard`. PyTorch's classes of the same names are accepted as well."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import final

import torch
from torch import nn

from dtensor._errors import ShardingError


@final
@dataclass(frozen=True)
class MixedPrecisionPolicy:
    """The dtypes in which a module computes. Its shards and their gradients keep their own.

    Attributes:
        param_dtype: Floating-point parameters are gathered, and used, in this dtype.
        reduce_dtype: Gradients are added up in this dtype; by default each in its parameter's.
        output_dtype: Floating-point outputs are converted to this dtype.
        cast_forward_inputs: Convert floating-point inputs to `param_dtype`.
        param_dtype_override_fn: Gives a floating-point parameter its own `param_dtype`, or None. It
            is asked once about each, before `fully_shard` replaces that.
    """

    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    output_dtype: torch.dtype | None = None
    cast_forward_inputs: bool = True
    param_dtype_override_fn: Callable[[nn.Parameter], torch.dtype | None] | None = None


@dataclass(frozen=True)
class OffloadPolicy:
    """The default `offload_policy` of `fully_shard`: shards stay on the mesh's device."""


@final
@dataclass(frozen=True)
class CPUOffloadPolicy(OffloadPolicy):
    """Shards stay in the host's memory. Only a mesh of CPUs accepts it.

    Attributes:
        pin_memory: Accepted for PyTorch's sake. It has no effect.
    """

    pin_memory: bool = True


@final
@dataclass(frozen=True)
class DataParallelMeshDims:
    """The dimensions of a larger mesh that `fully_shard` uses. Several count as one.

    Attributes:
        shard: The name, or the names, to split parameters along.
        replicate: Those to replicate along, for hybrid sharding.
    """

    shard: str | tuple[str, ...] | None = None
    replicate: str | tuple[str, ...] | None = None


def is_precision(dtype: object) -> bool:
    return dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)


def chosen_dtype(policy: MixedPrecisionPolicy, parameter: nn.Parameter) -> torch.dtype | None:
    """The `param_dtype` of one parameter."""
    choose = policy.param_dtype_override_fn
    dtype = choose(parameter) if choose and parameter.is_floating_point() else None
    if not is_precision(dtype):
        raise ShardingError(
            f"param_dtype_override_fn gave {dtype!r}. Return a floating-point dtype, or None."
        )
    return dtype or policy.param_dtype
