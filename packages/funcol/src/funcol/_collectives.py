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

    `reduceOp` is "sum", "avg", "product", "min", "max", "band", "bor" or "bxor". `group` is a list
    of global ranks, a process group, its name, a 1-D mesh or `(mesh, dim)`. Lists of the same ranks
    with different `tag`s are independent groups.
    """
    if type(reduceOp) is str and not is_dynamo_compiling():
        direct, request = find_group(group, tag), (_calls.all_reduce, reduceOp)
        if (result := direct.repeat(request, self)) is not None:
            return result
        if can_skip_dispatcher(self):
            return _RUN[switch.current](direct, request, self)
    found = locate(group, tag)
    reduction = checked_reduction(reduceOp, checked_tensor(self).dtype)
    return _dispatch("all_reduce", self, reduction, found.name)


def all_gather_tensor(
    self: Tensor,
    gather_dim: int,
    group: GroupLike,
    tag: str = "",
    *,
    sizes: Sequence[int] | None = None,
) -> Tensor:
    """Concatenate the ranks' tensors along `gather_dim`, in group order.

    `sizes` is every rank's length along that dimension; by default they are equal.
    0-dimensional tensors are gathered into a vector.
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
    return _dispatch("all_gather_into_tensor", self, dim, list(sizes), found.name)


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

    `sizes` is every rank's length along that dimension; by default those of `torch.chunk`, and
    zero for the ranks that it leaves out.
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
    return _dispatch(
        "reduce_scatter_tensor", self, reduction, dim, list(sizes), sizes[found.rank], found.name
    )


def all_to_all_single(
    self: Tensor,
    output_split_sizes: Sequence[int] | None,
    input_split_sizes: Sequence[int] | None,
    group: GroupLike,
    tag: str = "",
) -> Tensor:
    """Send the `i`th block of rows to group rank `i`, and concatenate the blocks that arrive.

    The split sizes count the rows received from each rank, and sent to each. `None` stands for an
    even split of the input's rows.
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
    return _dispatch("all_to_all_single", self, list(received), list(sent), found.name)


def broadcast(self: Tensor, src: int, group: GroupLike, tag: str = "") -> Tensor:
    """Give every rank the tensor of group rank `src`. All pass the same shape and dtype."""
    if type(src) is int and not is_dynamo_compiling():
        direct, request = find_group(group, tag), (_calls.broadcast, src)
        if (result := direct.repeat(request, self)) is not None:
            return result
        if can_skip_dispatcher(self):
            return _RUN[switch.current](direct, request, self)
    found = locate(group, tag)
    source = checked_source(src, found.size)
    return _dispatch("broadcast", checked_tensor(self), source, found.name)


def _start(group: Group, request: Request, tensor: Tensor) -> Tensor:
    return wrap(_in_flight.start(group, request, tensor.detach()))


def _run_first(group: Group, request: Request, tensor: Tensor) -> Tensor:
    return _RUN[current_backend()](group, request, tensor)


# By the switch, which is unset until the environment has been read.
_RUN = {"native": Group.run, "legacy": _start, None: _run_first}


def _dispatch(name: str, tensor: Tensor, *arguments: Any) -> Tensor:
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
