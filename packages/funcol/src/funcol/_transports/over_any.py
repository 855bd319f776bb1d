"""Collectives that ask little of a back end, for gloo and for what NCCL lacks.

Back ends differ in the dtypes that they take, and lose NaN in `min` and `max`. So only plain sums
are left to the back end. All else travels as bytes and is reduced on arrival.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcol._arguments import with_length
from funcol._calls import Call, Kind
from funcol._transports.arithmetic import ACCUMULATORS, as_bytes, concatenate, reduce
from funcol._transports.interface import Finish

# The work in flight, and what turns its buffers into the result once it is done.
Started = tuple[Any, Finish]

_SUMMED_BY_BACKEND = (torch.float32, torch.float64, torch.int32, torch.int64)


def start(group: Any, call: Call, tensor: Tensor, is_blocking: bool) -> Started:
    """Only a blocking call reads its input after this has returned."""
    if call.sent and (not is_blocking or math.prod(tensor.shape[: call.dim]) > 1):
        pieces = tensor.split_with_sizes(call.sent, call.dim)
        tensor = concatenate([piece.reshape(-1) for piece in pieces])
    return _STARTERS[call.kind](group, call, tensor)


def is_plain_sum(call: Call) -> bool:
    dtype = call.operand.dtype
    return call.reduction in ("sum", "avg") and ACCUMULATORS.get(dtype, dtype) in _SUMMED_BY_BACKEND


def _all_reduce(group: Any, call: Call, tensor: Tensor) -> Started:
    dtype, size = tensor.dtype, group.size()
    if is_plain_sum(call):
        total = tensor.to(ACCUMULATORS.get(dtype, dtype), copy=True)
        work = group.allreduce([total.view(-1)])
        return work, lambda: (total.div_(size) if call.reduction == "avg" else total).to(dtype)
    work, parts = _gather_parts(group, tensor, [call.result_shape] * size)
    return work, lambda: reduce(parts, call.reduction)


def _all_gather(group: Any, call: Call, tensor: Tensor) -> Started:
    shapes = [with_length(call.result_shape, call.dim, length) for length in call.received]
    work, parts = _gather_parts(group, tensor, shapes)
    return work, lambda: concatenate(parts, call.dim)


def _reduce_scatter(group: Any, call: Call, pieces: Tensor) -> Started:
    parts = pieces.new_empty(group.size(), *call.result_shape)
    work = _exchange(group, call, pieces, parts, [call.sent[call.operand.rank]] * group.size())
    return work, lambda: reduce(list(parts), call.reduction)


def _all_to_all(group: Any, call: Call, pieces: Tensor) -> Started:
    result = pieces.new_empty(call.result_shape)
    return _exchange(group, call, pieces, result, call.received), lambda: result


def _broadcast(group: Any, call: Call, tensor: Tensor) -> Started:
    result = tensor.clone() if call.operand.rank == call.source else torch.empty_like(tensor)
    return group.broadcast(as_bytes(result), call.source), lambda: result


def _gather_parts(
    group: Any, tensor: Tensor, shapes: Sequence[tuple[int, ...]]
) -> tuple[Any, list[Tensor]]:
    # gloo gathers only parts of one size.
    counts = [math.prod(shape) for shape in shapes]
    padded = tensor.new_zeros(max(counts) * tensor.element_size(), dtype=torch.uint8)
    padded[: tensor.nbytes] = as_bytes(tensor)
    rows = tensor.new_empty(len(shapes), max(counts))
    work = group.allgather([[as_bytes(row) for row in rows]], [padded])
    return work, [row[:n].view(shape) for row, n, shape in zip(rows, counts, shapes, strict=True)]


def _exchange(
    group: Any, call: Call, pieces: Tensor, result: Tensor, received: Sequence[int]
) -> Any:
    """Send each rank its piece, of those that lie end to end, and fill `result` with what comes."""
    unit = math.prod(with_length(call.operand.shape, call.dim, 1)) * pieces.element_size()
    sizes = [[unit * length for length in lengths] for lengths in (received, call.sent)]
    return group.alltoall_base(as_bytes(result), as_bytes(pieces), *sizes)


_STARTERS: dict[Kind, Callable[[Any, Call, Tensor], Started]] = {
    Kind.ALL_REDUCE: _all_reduce,
    Kind.ALL_GATHER: _all_gather,
    Kind.REDUCE_SCATTER: _reduce_scatter,
    Kind.ALL_TO_ALL: _all_to_all,
    Kind.BROADCAST: _broadcast,
}
