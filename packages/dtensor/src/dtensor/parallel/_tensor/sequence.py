"""Splitting the sequence among the ranks for modules that treat each position alone."""

import functools
from typing import Any, final

from torch import Tensor, nn

from dtensor._conversion.transforms import is_dtensor
from dtensor._errors import ShardingError
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import REPLICATE, Shard
from dtensor._tensor import DTensor
from dtensor.parallel._tensor.inputs import (
    as_dtensor,
    first_argument,
    placed_along,
    sharing_its_gather,
)
from dtensor.parallel._tensor.style import ParallelStyle, shard_parameters


@final
class SequenceParallel(ParallelStyle):
    """Each rank runs a norm, a dropout or the like on its part of the sequence.

    The module's parameters are replicated. Its first input is moved to where it is needed if it is
    a DTensor, and is taken for this rank's part of the sequence if it is plain.

    Args:
        sequence_dim: The dimension of the input that is split.
        use_local_output: Return this rank's part in place of a DTensor.

    Raises:
        ShardingError: `sequence_dim` is not an integer. When the module is called: its first input
            is not a tensor.

    Example:
        >>> import torch, dtensor, funcol
        >>> from dtensor.parallel import SequenceParallel, parallelize_module
        >>> def rank():
        ...     mesh = dtensor.init_device_mesh("cpu", (2,))
        ...     norm = parallelize_module(torch.nn.LayerNorm(4), mesh, SequenceParallel())
        ...     output = norm(dtensor.ones(1, 5, 4, device_mesh=mesh))
        ...     return output.to_local().shape
        >>> funcol.simulate(rank, 2)
        [torch.Size([1, 3, 4]), torch.Size([1, 2, 4])]
    """

    def __init__(self, *, sequence_dim: int = 1, use_local_output: bool = False) -> None:
        self.sequence_sharding = (Shard(sequence_dim),)
        self.use_local_output = use_local_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        named = module.named_parameters(remove_duplicate=False)
        placed = {name: [REPLICATE] for name, weight in named if not isinstance(weight, DTensor)}
        shard_parameters(module, device_mesh, placed, self.src_data_rank)
        before = functools.partial(self._before, device_mesh, first_argument(module))
        module.register_forward_pre_hook(before, with_kwargs=True)
        module.register_forward_hook(functools.partial(self._after, device_mesh))
        return module

    def _before(
        self, mesh: DeviceMesh, keyword: str | None, module: nn.Module, args: Any, kwargs: Any
    ) -> Any:
        given, (shard,) = args[0] if args else kwargs.get(keyword), self.sequence_sharding
        if not isinstance(given, Tensor):
            raise ShardingError(
                f"SequenceParallel splits the first input of {type(module).__name__}, but that is "
                f"a {type(given).__name__}. Pass a tensor, or use PrepareModuleInput."
            )
        split = placed_along(as_dtensor(given, mesh, shard), mesh, shard)
        return ((split, *args[1:]), kwargs) if args else (args, {**kwargs, keyword: split})

    def _after(self, mesh: DeviceMesh, module: nn.Module, args: Any, output: Any) -> Any:
        if type(output) in (tuple, list):
            return type(output)([self._after(mesh, module, args, item) for item in output])
        if self.use_local_output and is_dtensor(output):
            return placed_along(output, mesh, self.sequence_sharding[0], True)
        # Dropout that is off returns its input, which may live long.
        is_new = isinstance(output, DTensor) and not (args and output is args[0])
        return sharing_its_gather(output) if is_new else output

    def __repr__(self) -> str:
        return (
            f"SequenceParallel(sequence_dim={self.sequence_sharding[0].dim}, "
            f"use_local_output={self.use_local_output})"
        )
