"""Collectives that start now and finish later, between buffers of the caller's.

Tensors are flat and contiguous, and parts are equal unless their sizes are given. The caller leaves
both buffers alone until the flight's `wait` has returned. Autograd knows nothing of these, and no
version counter moves.
A group runs its flights in the order of the calls, and a blocking call first waits for them.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from funcol import _calls
from funcol._async_tensor import wait_tensor
from funcol._collectives import (
    all_gather_tensor,
    all_reduce,
    all_to_all_single,
    broadcast,
    reduce_scatter_tensor,
)
from funcol._operators.observers import can_skip_dispatcher
from funcol._operators.tracing import locate
from funcol._transports.interface import can_share
from funcol._world.context import find_group
from funcol._world.flights import Deferred, Flight
from funcol._world.groups import GroupLike, Request


def start_all_gather(input: Tensor, out: Tensor, group: GroupLike, tag: str = "") -> Flight:
    """Begin to fill `out` with the ranks' inputs. `input` may be this rank's part of `out`."""
    place = locate(group, tag)
    _check(out, input, place.rank, place.size)
    request = _calls.all_gather, 0, None
    return _start(request, input, out, place.name, lambda x: all_gather_tensor(x, 0, place.name))


def start_reduce_scatter(
    input: Tensor, out: Tensor, reduce_op: str, group: GroupLike, tag: str = ""
) -> Flight:
    """Begin to fill `out` with this rank's part of the reduction. It may be that of `input`."""
    place = locate(group, tag)
    _check(input, out, place.rank, place.size)
    request, name = (_calls.reduce_scatter, reduce_op, 0, None), place.name
    return _start(request, input, out, name, lambda x: reduce_scatter_tensor(x, reduce_op, 0, name))


def start_all_reduce(tensor: Tensor, reduce_op: str, group: GroupLike, tag: str = "") -> Flight:
    """Begin to replace `tensor` by the reduction of the ranks' tensors."""
    _check(tensor, tensor, 0, 1)
    request, name = (_calls.all_reduce, reduce_op), locate(group, tag).name
    return _start(request, tensor, tensor, name, lambda x: all_reduce(x, reduce_op, name))


def start_all_to_all(
    input: Tensor,
    out: Tensor,
    received: Sequence[int],
    sent: Sequence[int],
    group: GroupLike,
    tag: str = "",
) -> Flight:
    """Begin to fill `out`, which is separate memory, with that many elements from each rank."""
    _check(input, input, 0, 1)
    _check(out, out, 0, 1)
    if (out.dtype, out.device, out.numel()) != (input.dtype, input.device, sum(received)):
        raise ValueError(
            f"The output is {out.dtype}{list(out.shape)} on {out.device}. Pass one for "
            f"{sum(received)} elements of {input.dtype} on {input.device}."
        )
    request, name = (_calls.all_to_all, tuple(received), tuple(sent)), locate(group, tag).name
    return _start(request, input, out, name, lambda x: all_to_all_single(x, received, sent, name))


def start_broadcast(tensor: Tensor, source: int, group: GroupLike, tag: str = "") -> Flight:
    """Begin to replace `tensor`, of any shape, by that of the rank at position `source`."""
    request, name = (_calls.broadcast, source), locate(group, tag).name
    return _start(request, tensor, tensor, name, lambda x: broadcast(x, source, name))


def _start(
    request: Request, tensor: Tensor, out: Tensor, name: str, ordinary: Callable[[Tensor], Tensor]
) -> Flight:
    if can_skip_dispatcher(tensor) and can_skip_dispatcher(out):
        return find_group(name).launch(request, tensor, out)

    def run_as_operator() -> None:
        out.data.copy_(wait_tensor(ordinary(tensor.detach())))

    return Deferred.begun_by(run_as_operator)


def _check(whole: Tensor, part: Tensor, rank: int, size: int) -> None:
    is_flat = all(tensor.ndim == 1 and tensor.is_contiguous() for tensor in (whole, part))
    is_alike = whole.dtype == part.dtype and whole.device == part.device
    if not (is_flat and is_alike and whole.numel() == part.numel() * size):
        found = [f"{t.dtype}{list(t.shape)} on {t.device}" for t in (whole, part)]
        raise ValueError(
            f"{found[1]} is not one of {size} equal parts of {found[0]}. "
            "Pass contiguous vectors of one dtype and device."
        )
    is_real = can_skip_dispatcher(whole) and can_skip_dispatcher(part)
    if is_real and not can_share(whole, part, rank):
        raise ValueError(
            f"The input and the output overlap, but not in part {rank}, which is this rank's. "
            "Pass that part, or separate memory."
        )
