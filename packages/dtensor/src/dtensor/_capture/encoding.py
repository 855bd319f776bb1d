"""Gives the kernels' results their memory, and makes one call of each run of kernels."""

import array
import itertools
from collections import defaultdict

import torch
from torch import Tensor

from dtensor._capture.kernels import TYPES, Kernel
from proxy_trace._internals import Buffer, Flat, Step

_LINE = 64


def encode(flat: Flat) -> list[Tensor]:
    """Returns the tensors whose addresses are now in the program, which must outlive it."""
    known = {buffer for step in flat.steps for buffer in step.made}
    touched = {v.buffer: step for step in flat.steps for v in step.reads}
    own = [b for b in touched if b not in known and b.value is None and b.argument is None]
    escaping = {view.buffer for view in flat.outputs}
    fresh = {buffer for buffer in own if buffer in escaping or buffer.is_shared}
    _place(flat.steps, set(own) - fresh, touched)
    steps: list[Step] = []
    for is_ours, group in itertools.groupby(flat.steps, lambda step: isinstance(step.op, Kernel)):
        run = list(group)
        steps += _one_call(run, fresh) if is_ours else run
    flat.steps = steps
    return [buffer.value for buffer in touched if buffer.value is not None]


def _place(steps: list[Step], buffers: set[Buffer], last: dict[Buffer, Step]) -> None:
    """They lie in one tensor, and take the places of those that are done with, which are cached."""
    offsets: dict[Buffer, int] = {}
    free: dict[int, list[int]] = defaultdict(list)
    end = 0
    for step in steps:
        used = [b for b in dict.fromkeys(view.buffer for view in step.reads) if b in buffers]
        for buffer in (each for each in used if each not in offsets):
            if not free[room := _room_for(buffer)]:
                free[room].append(end)
                end += room
            offsets[buffer] = free[room].pop()
        for buffer in (each for each in used if last[each] is step):
            free[_room_for(buffer)].append(offsets[buffer])
    memory = torch.empty(end, dtype=torch.uint8, device="cpu")
    typed = {dtype: memory.view(dtype) for dtype in {buffer.dtype for buffer in offsets}}
    for buffer, offset in offsets.items():
        first = offset // buffer.dtype.itemsize
        buffer.value = typed[buffer.dtype].as_strided(buffer.size, buffer.stride, first)


def _room_for(buffer: Buffer) -> int:
    return -(-buffer.extent * buffer.dtype.itemsize // _LINE) * _LINE


def _one_call(steps: list[Step], fresh: set[Buffer]) -> list[Step]:
    """It allocates those of the `fresh` buffers that it is the first to use, and takes them out."""
    words: list[int] = []
    slots: dict[Buffer, int] = {}
    for step in steps:
        kind, operands, options = step.op.words()
        size = operands[0].size
        words += (kind, len(size), len(operands), len(options), *size)
        for view in operands:
            buffer, offset = view.buffer, view.offset * view.buffer.dtype.itemsize
            if buffer.value is None:
                place = slots.setdefault(buffer, len(slots) + 1), TYPES[buffer.dtype], offset
            else:
                place = 0, TYPES[buffer.dtype], buffer.value.data_ptr() + offset
            words += (*place, *view.stride)
        words += options
    new = [buffer for buffer in slots if buffer in fresh]
    fresh.difference_update(new)
    from dtensor._kernels import run  # There are no kernels to encode where it is missing.

    arguments = array.array("q", words).tobytes(), *(buffer.whole for buffer in slots)
    writes = [view for step in steps for view in step.writes if view.buffer not in new]
    return [*map(_allocation, new), Step(run, arguments, writes=writes)]


def _allocation(buffer: Buffer) -> Step:
    options = {"dtype": buffer.dtype, "device": buffer.device}
    return Step(torch.empty_strided, (buffer.size, buffer.stride), options, buffer)
