"""The public collectives.

Each has two paths. A plain eager call goes straight to its group, where the engine repeats it by
itself if it can. Any other call becomes an operator, with its defaults filled in, so that autograd,
modes and compilers see it.

The first path caches its checks by argument, so it takes only strings and integers: anything else
may be unhashable, or change after it has been cached.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from funcol import _calls, _in_flight
from funcol._arguments import (
    checked_lengths,
    checked_reduction,
    checked_source,
    checked_tensor,
    exchange_layout,
    gather_layout,
    scatter_layout,
)
from funcol._async_tensor import AsyncCollectiveTensor, wait_tensor, wrap
from funcol._backend import current_backend, switch
from funcol._operators.library import operators, run_and_wait
from funcol._operators.observers import can_skip_dispatcher, is_observed
from funcol._operators.tracing import locate
from funcol._torch import forward_ad_active
from funcol._world.context import find_group
from funcol._world.groups import Group, GroupLike, Request


def all_reduce(self: Tensor, reduceOp: str, group: GroupLike, tag: str = "") -> Tensor:
    """Reduce the ranks' tensors elementwise. Every rank gets the result, with the same bits.

    Like every collective here, it leaves its input as it is, and its gradient is that of the sum
    of all ranks' losses. On the legacy back end the result is an `AsyncCollectiveTensor`.

    Args:
        self: This rank's tensor. All ranks pass the same shape and dtype.
        reduceOp: "sum", "avg", "product", "min", "max", "band", "bor" or "bxor".
        group: The ranks that take part, in any form of `GroupLike`.
        tag: Lists of the same ranks with different tags are independent groups.

    Returns:
        A new contiguous tensor of the input's shape and dtype.

    Raises:
        ValueError: The reduction is unknown, or `group` is not a group of this rank.
        TypeError: The input is not a dense, unquantized tensor, or the reduction is not defined for
            its dtype, as "avg" is not for integers.
        NotImplementedError: The input has a forward-mode tangent.
        CollectiveError: The ranks' calls differ, or a rank is lost or late. See its subclasses.

    Example:
        >>> import torch, funcol
        >>> def main():
        ...     x = torch.tensor([1, 10]) * (funcol.get_rank() + 1)
        ...     return funcol.all_reduce(x, "sum", [0, 1]).tolist()
        >>> funcol.simulate(main, 2)
        [[3, 30], [3, 30]]
    """
    if type(reduceOp) is str and not is_dynamo_compiling():
        direct, request = find_group(group, tag), (_calls.all_reduce, reduceOp)
        if (result := direct.repeat(request, self)) is not None:
            return result
        if can_skip_dispatcher(self):
            return _RUN[switch.current](direct, request, self)
    found = locate(group, tag)
    reduction = checked_reduction(reduceOp, checked_tensor(self).dtype)
    return dispatch("all_reduce", self, reduction, found.name)


def all_gather_tensor(
    self: Tensor,
    gather_dim: int,
    group: GroupLike,
    tag: str = "",
    *,
    sizes: Sequence[int] | None = None,
) -> Tensor:
    """Concatenate the ranks' tensors along `gather_dim`, in group order.

    Args:
        self: This rank's tensor. 0-dimensional tensors are gathered into a vector.
        gather_dim: The dimension to concatenate along. The others must be equal on all ranks.
        group: The ranks that take part, in any form of `GroupLike`.
        tag: Lists of the same ranks with different tags are independent groups.
        sizes: Every rank's length along `gather_dim`, which may be 0. By default they are equal.

    Returns:
        A new contiguous tensor, the same on every rank.

    Raises:
        IndexError: `gather_dim` is out of range.
        ValueError: `sizes` does not fit the group, or `group` is not a group of this rank.
        TypeError: The input is not a dense, unquantized tensor.
        CollectiveError: The ranks' calls differ, or a rank is lost or late. See its subclasses.

    Example:
        >>> import torch, funcol
        >>> def main():
        ...     x = torch.tensor([[1, 2], [3]][funcol.get_rank()])
        ...     return funcol.all_gather_tensor(x, 0, [0, 1], sizes=[2, 1]).tolist()
        >>> funcol.simulate(main, 2)
        [[1, 2, 3], [1, 2, 3]]
    """
    if checked_tensor(self).ndim == 0:
        self = self.unsqueeze(0)
    if type(gather_dim) is int and not is_dynamo_compiling():
        sizes = _frozen(sizes)
        direct, request = find_group(group, tag), (_calls.all_gather, gather_dim, sizes)
        if (result := direct.repeat(request, self)) is not None:
            return result
        if can_skip_dispatcher(self):
            return _RUN[switch.current](direct, request, self)
    found = locate(group, tag)
    dim, sizes = gather_layout(self.shape, gather_dim, sizes, found.size)
    return dispatch("all_gather_into_tensor", self, dim, list(sizes), found.name)


def reduce_scatter_tensor(
    self: Tensor,
    reduceOp: str,
    scatter_dim: int,
    group: GroupLike,
    tag: str = "",
    *,
    sizes: Sequence[int] | None = None,
) -> Tensor:
    """Reduce the ranks' tensors, and give each rank its piece along `scatter_dim`.

    Args:
        self: This rank's tensor. All ranks pass the same shape and dtype.
        reduceOp: One of the reductions of `all_reduce`.
        scatter_dim: The dimension to split.
        group: The ranks that take part, in any form of `GroupLike`.
        tag: Lists of the same ranks with different tags are independent groups.
        sizes: Every rank's length along `scatter_dim`. By default those of `torch.chunk`, and 0 for
            the ranks that it leaves out.

    Returns:
        This rank's piece, as a new contiguous tensor.

    Raises:
        IndexError: `scatter_dim` is out of range, or the input has no dimension.
        ValueError: The reduction is unknown, `sizes` does not fit the group or add up to the
            dimension's length, or `group` is not a group of this rank.
        TypeError: The input is not a dense, unquantized tensor, or the reduction is not defined for
            its dtype.
        CollectiveError: The ranks' calls differ, or a rank is lost or late. See its subclasses.

    Example:
        >>> import torch, funcol
        >>> def main():
        ...     return funcol.reduce_scatter_tensor(torch.arange(5), "sum", 0, [0, 1]).tolist()
        >>> funcol.simulate(main, 2)
        [[0, 2, 4], [6, 8]]
    """
    if type(reduceOp) is str and type(scatter_dim) is int and not is_dynamo_compiling():
        sizes = _frozen(sizes)
        direct, request = (
            find_group(group, tag),
            (_calls.reduce_scatter, reduceOp, scatter_dim, sizes),
        )
        if (result := direct.repeat(request, self)) is not None:
            return result
        if can_skip_dispatcher(self):
            return _RUN[switch.current](direct, request, self)
    found = locate(group, tag)
    reduction = checked_reduction(reduceOp, checked_tensor(self).dtype)
    dim, sizes = scatter_layout(self.shape, scatter_dim, sizes, found.size)
    return dispatch(
        "reduce_scatter_tensor", self, reduction, dim, list(sizes), sizes[found.rank], found.name
    )


def all_to_all_single(
    self: Tensor,
    output_split_sizes: Sequence[int] | None,
    input_split_sizes: Sequence[int] | None,
    group: GroupLike,
    tag: str = "",
) -> Tensor:
    """Send block `i` of the rows to the group's rank `i`, and concatenate the blocks that arrive.

    Args:
        self: This rank's tensor, which is split along dimension 0.
        output_split_sizes: How many rows come from each rank. None stands for an even split of the
            input's rows.
        input_split_sizes: How many rows go to each rank, or None for an even split.
        group: The ranks that take part, in any form of `GroupLike`.
        tag: Lists of the same ranks with different tags are independent groups.

    Returns:
        A new contiguous tensor of the blocks, in the order of their senders in the group.

    Raises:
        IndexError: The input has no dimension.
        ValueError: The rows do not split as asked, or `group` is not a group of this rank.
        TypeError: The input is not a dense, unquantized tensor.
        CollectiveError: The ranks' calls differ, or a rank is lost or late. See its subclasses.

    Example:
        >>> import torch, funcol
        >>> def main():
        ...     x = torch.tensor([[1, 2], [3, 4]][funcol.get_rank()])
        ...     return funcol.all_to_all_single(x, None, None, [0, 1]).tolist()
        >>> funcol.simulate(main, 2)
        [[1, 3], [2, 4]]
    """
    received, sent = output_split_sizes, input_split_sizes
    if not is_dynamo_compiling():
        received, sent = _frozen(received), _frozen(sent)
        direct, request = find_group(group, tag), (_calls.all_to_all, received, sent)
        if (result := direct.repeat(request, self)) is not None:
            return result
        if can_skip_dispatcher(self):
            return _RUN[switch.current](direct, request, self)
    found = locate(group, tag)
    received, sent = exchange_layout(checked_tensor(self).shape, received, sent, found.size)
    return dispatch("all_to_all_single", self, list(received), list(sent), found.name)


def broadcast(self: Tensor, src: int, group: GroupLike, tag: str = "") -> Tensor:
    """Give every rank the tensor of one of them.

    Args:
        self: This rank's tensor. All ranks pass the same shape and dtype.
        src: The source's position in the group, which need not be its global rank.
        group: The ranks that take part, in any form of `GroupLike`.
        tag: Lists of the same ranks with different tags are independent groups.

    Returns:
        A new contiguous tensor, on the source too.

    Raises:
        ValueError: `src` is out of range, or `group` is not a group of this rank.
        TypeError: The input is not a dense, unquantized tensor.
        CollectiveError: The ranks' calls differ, or a rank is lost or late. See its subclasses.

    Example:
        >>> import torch, funcol
        >>> def main():
        ...     return funcol.broadcast(torch.tensor(funcol.get_rank()), 0, [2, 0, 1]).item()
        >>> funcol.simulate(main, 3)
        [2, 2, 2]
    """
    if type(src) is int and not is_dynamo_compiling():
        direct, request = find_group(group, tag), (_calls.broadcast, src)
        if (result := direct.repeat(request, self)) is not None:
            return result
        if can_skip_dispatcher(self):
            return _RUN[switch.current](direct, request, self)
    found = locate(group, tag)
    source = checked_source(src, found.size)
    return dispatch("broadcast", checked_tensor(self), source, found.name)


def _start(group: Group, request: Request, tensor: Tensor) -> Tensor:
    return wrap(_in_flight.start(group, request, tensor.detach()))


def _run_first(group: Group, request: Request, tensor: Tensor) -> Tensor:
    return _RUN[current_backend()](group, request, tensor)


# By the switch, which is unset until the environment has been read.
_RUN = {"native": Group.run, "legacy": _start, None: _run_first}


def dispatch(name: str, tensor: Tensor, *arguments: Any) -> Tensor:
    backend = current_backend()
    if forward_ad_active() and forward_ad.unpack_dual(tensor).tangent is not None:
        raise NotImplementedError(
            f"{name} has no forward-mode derivative. Use reverse mode, or call it on the primal "
            "and on the tangent separately."
        )
    if isinstance(tensor, AsyncCollectiveTensor):
        tensor = wait_tensor(tensor)
    if is_observed(tensor):
        return run_and_wait(backend, name, tensor, *arguments)
    if backend == "native":
        return operators[backend][name](tensor, *arguments)
    return wrap(_in_flight.call_deferred(operators[backend][name], tensor, *arguments))


def _frozen(sizes: Sequence[int] | None) -> tuple[int, ...] | None:
    return None if sizes is None else checked_lengths(sizes)
