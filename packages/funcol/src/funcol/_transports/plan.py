"""A call in the engine's terms. The words are those of `Plan` in `engine/plan.h`."""

import itertools
import math
import struct
from collections.abc import Sequence

import torch

from funcol._calls import Call, Kind

# A broadcast is a gather in which only the source has something to give.
_ALGORITHMS = {
    Kind.ALL_REDUCE: 0,
    Kind.ALL_GATHER: 1,
    Kind.BROADCAST: 1,
    Kind.REDUCE_SCATTER: 2,
    Kind.ALL_TO_ALL: 3,
}

# In the order of the enumerations in `engine/reduce.h`.
_REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor")
_ELEMENTS = (
    *(torch.bool, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex32, torch.complex64, torch.complex128),
)


def encode(call: Call, *, with_data: bool = True) -> bytes:
    dtype, shape, _, group_size = call.operand
    nothing = (0,) * group_size
    if call.kind in (Kind.ALL_REDUCE, Kind.BROADCAST):
        rows, unit = 1, math.prod(shape) * dtype.itemsize
        # The whole tensor is one piece of the target.
        sent, received = nothing, tuple(int(rank == call.source) for rank in range(group_size))
    else:
        rows, unit = math.prod(shape[: call.dim]), math.prod(shape[call.dim + 1 :]) * dtype.itemsize
        sent, received = call.sent or nothing, call.received or nothing
    # The engine reads its input before it has compared calls, and a faulty one's sizes are wrong.
    if call.fault or not with_data:
        sent = received = nothing
    words = [
        _ALGORITHMS[call.kind],
        _ELEMENTS.index(dtype) if call.reduction else 0,
        _REDUCTIONS.index(call.reduction) if call.reduction else 0,
        call.digest,
        call.balance,
        rows,
        *_bounds(sent, unit),
        *_bounds(received, unit),
    ]
    return struct.pack(f"{len(words)}Q", *words)


def _bounds(lengths: Sequence[int], unit: int) -> list[int]:
    return [unit * end for end in itertools.accumulate(lengths, initial=0)]
