"""The policies of `fully_shard`. PyTorch's classes of the same names are accepted as well."""

from dataclasses import dataclass
from typing import final

import torch


@final
@dataclass(frozen=True)
class MixedPrecisionPolicy:
    """The dtypes in which a module computes. Its shards and their gradients keep their own.

    Attributes:
        param_dtype: Floating-point parameters are gathered, and used, in this dtype.
        reduce_dtype: Gradients are added up in this dtype; by default in `param_dtype`.
        output_dtype: Floating-point outputs are converted to this dtype.
        cast_forward_inputs: Convert floating-point inputs to `param_dtype`.
    """

    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    output_dtype: torch.dtype | None = None
    cast_forward_inputs: bool = True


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
