"""Each collective as one call of NCCL's own, in the tensor's dtype.

NCCL's gather and scatter take one buffer of equal parts, so other parts are padded to the longest.
What it takes is in PyTorch's `ProcessGroupNCCL.cpp`, and how it reduces in its `reduce_kernel.h`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from funcol import _torch
from funcol._arguments import with_length
from funcol._calls import Call, Kind
from funcol._transports.arithmetic import ACCUMULATORS, as_bytes, concatenate, divide
from funcol._transports.interface import Finish
from funcol._transports.over_any import Started

_DTYPES = (
    *(torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)
_REDUCTIONS = {
    "sum": dist.ReduceOp.SUM,  # For booleans PyTorch asks for the maximum, which is our sum.
    "avg": dist.ReduceOp.SUM,
    "product": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}
# Below this, a second collective costs less than a wait for the device.
_WORTH_A_WAIT_BYTES = 10 * 2**20


def takes(call: Call, tensor: Tensor, is_anywhere: Callable[[Callable[[], Tensor]], bool]) -> bool:
    """Whether NCCL gives this call's result. All ranks answer alike."""
    if not call.reduction:
        return True
    if tensor.is_complex():
        return call.reduction in ("sum", "avg")
    if call.reduction in ("min", "max") and tensor.is_floating_point():
        # NCCL would drop a NaN, so the ranks must first see that none has one.
        may_look = tensor.nbytes > _WORTH_A_WAIT_BYTES
        may_look = may_look and not torch.cuda.is_current_stream_capturing()
        return may_look and not is_anywhere(lambda: tensor.max().isnan())
    return call.reduction in _REDUCTIONS and tensor.dtype in _DTYPES


def start(group: dist.ProcessGroup, call: Call, tensor: Tensor, is_blocking: bool) -> Started:
    """A blocking call runs on the current stream, where nothing can write to its input first."""
    options_of, starter = _STARTERS[call.kind]
    options = options_of()
    options.asyncOp = not is_blocking
    if not is_blocking and call.kind not in (Kind.ALL_REDUCE, Kind.BROADCAST):
        tensor = tensor.clone()
    work, assemble = starter(group, call, tensor, options)
    return work, _averaged(assemble, group.size()) if _divides_after(call) else assemble


def _divides_after(call: Call) -> bool:
    """NCCL's own average scales each term first. That rounds more, but a half cannot overflow."""
    return call.reduction == "avg" and call.operand.dtype not in ACCUMULATORS


def _reduction(call: Call) -> Any:
    is_own_average = call.reduction == "avg" and not _divides_after(call)
    return dist.ReduceOp.AVG if is_own_average else _REDUCTIONS[call.reduction]


def _averaged(assemble: Finish, count: int) -> Finish:
    def finish() -> Tensor:
        divide(total := assemble(), count)
        return total

    return finish


def _vector(tensor: Tensor) -> Tensor:
    """The memory of a contiguous tensor, in a dtype that NCCL has."""
    dtype = tensor.dtype.to_real()
    return as_bytes(tensor).view(dtype if dtype in _DTYPES else torch.uint8)


def _all_reduce(group: Any, call: Call, tensor: Tensor, options: Any) -> Started:
    total, options.reduceOp = tensor.clone(), _reduction(call)
    return group.allreduce([_vector(total)], options), lambda: total


def _all_gather(group: Any, call: Call, tensor: Tensor, options: Any) -> Started:
    if _lie_end_to_end(call, call.received):
        result = tensor.new_empty(call.result_shape)
        work = _torch.gather_into(group, _vector(result), _vector(tensor), options)
        return work, lambda: result
    rows, parts = _padded(tensor.new_empty, call, call.received)
    parts[call.operand.rank].copy_(tensor)
    work = _torch.gather_into(group, _vector(rows), _vector(rows[call.operand.rank]), options)
    return work, lambda: concatenate(parts, call.dim)


def _reduce_scatter(group: Any, call: Call, tensor: Tensor, options: Any) -> Started:
    rows, options.reduceOp = tensor, _reduction(call)
    if not _lie_end_to_end(call, call.sent):
        rows, parts = _padded(tensor.new_zeros, call, call.sent)
        torch.split_with_sizes_copy(tensor, call.sent, call.dim, out=parts)
    count, padded_count = math.prod(call.result_shape), rows.numel() // group.size()
    share = tensor.new_empty(call.result_shape if count == padded_count else padded_count)
    work = _torch.reduce_scatter_from(group, _vector(share), _vector(rows), options)
    if count == padded_count:
        return work, lambda: share
    return work, lambda: share[:count].view(call.result_shape).clone()


def _all_to_all(group: Any, call: Call, tensor: Tensor, options: Any) -> Started:
    result = tensor.new_empty(call.result_shape)
    received, sent = _vector(result), _vector(tensor)
    row = math.prod(tensor.shape[1:]) * tensor.element_size() // sent.element_size()
    sizes = [[row * rows for rows in each] for each in (call.received, call.sent)]
    return group.alltoall_base(received, sent, *sizes, options), lambda: result


def _broadcast(group: Any, call: Call, tensor: Tensor, options: Any) -> Started:
    result = tensor.clone() if call.operand.rank == call.source else torch.empty_like(tensor)
    options.rootRank = call.source
    return group.broadcast([_vector(result)], options), lambda: result


def _lie_end_to_end(call: Call, lengths: Sequence[int]) -> bool:
    """Whether the whole tensor is, as it stands, a buffer of equal parts."""
    return len(set(lengths)) == 1 and math.prod(call.result_shape[: call.dim]) == 1


def _padded(
    make: Callable[..., Tensor], call: Call, lengths: Sequence[int]
) -> tuple[Tensor, list[Tensor]]:
    """A buffer with a row for each rank, and the part that begins each row."""
    shapes = [with_length(call.result_shape, call.dim, length) for length in lengths]
    rows = make(len(shapes), max(map(math.prod, shapes)))
    return rows, [row[: math.prod(s)].view(s) for row, s in zip(rows, shapes, strict=True)]


_STARTERS: dict[Kind, tuple[Callable[[], Any], Callable[[Any, Call, Tensor, Any], Started]]] = {
    Kind.ALL_REDUCE: (_torch.AllreduceOptions, _all_reduce),
    Kind.ALL_GATHER: (_torch.AllgatherOptions, _all_gather),
    Kind.REDUCE_SCATTER: (_torch.ReduceScatterOptions, _reduce_scatter),
    Kind.ALL_TO_ALL: (_torch.AllToAllOptions, _all_to_all),
    Kind.BROADCAST: (_torch.BroadcastOptions, _broadcast),
}
