"""PyTorch's way of giving an operator a rule: a list of the placements that it accepts."""

from collections.abc import Callable
from typing import Any, TypeVar

from dtensor._planning.call import Call
from dtensor._planning.options import Options
from dtensor._planning.table import rule

_Function = TypeVar("_Function", bound=Callable[..., Any])


def register_sharding(op: Any) -> Callable[[_Function], _Function]:
    """Decorate a function that lists the placements in which `op` may run on local tensors.

    The function takes the operator's arguments, with a layout (`shape`, `ndim`, `dtype`,
    `placements`, `mesh`) for each tensor. It returns pairs of a list for the results and a list
    for the arguments, with one placement for each tensor and None for anything else. Each mesh
    dimension takes the pair that is cheapest for it; all replicated is always allowed.

    Args:
        op: As `ops` of `rule`, which says the same more briefly and also covers units and periods.

    Raises:
        ShardingError: `op` is not an operator. A pair that does not fit raises at a call of `op`.

    Example:
        >>> import torch, funcol
        >>> from dtensor import Shard, distribute_tensor, init_device_mesh, register_sharding
        >>> @torch.library.custom_op("example::row_sums", mutates_args=())
        ... def row_sums(x: torch.Tensor) -> torch.Tensor:
        ...     return x.sum(1)
        >>> @row_sums.register_fake
        ... def _(x):
        ...     return x.new_empty(x.shape[0])
        >>> @register_sharding(row_sums)
        ... def _(x):
        ...     return [([Shard(0)], [Shard(0)])]
        >>> def main():
        ...     mesh = init_device_mesh("cpu", (2,))
        ...     x = distribute_tensor(torch.tensor([[1, 2], [3, 4]]), mesh, [Shard(0)])
        ...     return row_sums(x).to_local()
        >>> funcol.simulate(main, 2)
        [tensor([3]), tensor([7])]
    """

    def register(function: _Function) -> _Function:
        def options(call: Call) -> Options:
            # The dispatcher leaves out trailing arguments that have their defaults.
            rest = [name for name in call.schema.positional if name not in call.kwargs]
            args = [call[name] for name in rest]
            return Options(list(function(*args, **call.kwargs)))

        rule(op)(options)
        return function

    return register
