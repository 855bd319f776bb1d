"""Slicing a dimension, and joining tensors along one.

Along a sharded dimension, these need no communication where the cuts fall between the sections
of its `Shard`, as they do for a fused query-key-value weight.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dtensor._layout.sizes import is_static, larger, smaller
from dtensor._moves.share import Share
from dtensor._planning.call import Call
from dtensor._planning.declaring import rule
from dtensor._planning.signature import Signature, Term, Window
from dtensor._rules.dims import numbered, reduced, replaced
from dtensor._rules.views import input_sizes, moving

aten = torch.ops.aten


def window_of_slice(call: Call, dim: int, size: int, length: int) -> Window | None:
    """The positions that the `start`, `end` and `step` of `call` select; None if it skips any."""
    if call["step"] != 1:
        return None
    start = call["start"] or 0
    start = larger(start + size, 0) if start < 0 else smaller(start, size)
    return Window(dim, start, start + length)


def local_bounds(share: Share, window: Window | None) -> dict[str, int]:
    if window is None or not share.is_divided(window.factor):
        return {}
    return {
        "start": share.count_before(window.factor, window.start),
        "end": share.count_before(window.factor, window.stop),
    }


def _windows(ndim: int, dim: int, lengths: Sequence[int]) -> list[list[Term]]:
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [replaced(ndim, dim, Window(dim, start, stop)) for start, stop in bounds]


def _runs(call: Call, size: int) -> list[Term] | None:
    """The dimensions of a tensor of which the slice takes one element a run, as `x[1::2]` does."""
    start, end, step = call["start"] or 0, call["end"], call["step"]
    if not is_static(size, start, end or 0, step) or step < 2 or size % step:
        return None
    if not 0 <= start < step or (end is not None and end < size):
        return None
    return replaced(call.operands[0].ndim, call.dim(), (call.dim(), "run"))


@rule(aten.slice, blind_to="all sizes")
@rule(aten.slice_copy)
def _slice(call: Call) -> Signature:
    tensor, dim = call["self"], call.dim()
    if (runs := _runs(call, tensor.shape[dim])) is not None:
        return moving([runs], [numbered(tensor.ndim)], whole="run")
    window = window_of_slice(call, dim, tensor.shape[dim], call.results[0].shape[dim])
    return moving(
        [numbered(tensor.ndim, whole=[] if window else [dim])],
        [replaced(tensor.ndim, dim, window)],
        arguments=lambda share: local_bounds(share, window),
    )


@rule(aten.slice_backward)
def _slice_backward(call: Call) -> Signature:
    grad, dim = call["grad_output"], call.dim()
    if (runs := _runs(call, call["input_sizes"][dim])) is not None:
        return moving([numbered(grad.ndim)], [runs], whole="run", arguments=input_sizes)
    window = window_of_slice(call, dim, call["input_sizes"][dim], grad.shape[dim])
    return moving(
        [replaced(grad.ndim, dim, window)],
        [numbered(grad.ndim, whole=[] if window else [dim])],
        arguments=lambda share: input_sizes(share) | local_bounds(share, window),
    )


@rule(aten.select, blind_to="all sizes")
@rule([aten.unbind, aten.select_copy, aten.unbind_copy])
def _select(call: Call) -> Signature:
    ndim, dim = call["self"].ndim, call.dim()
    return moving([numbered(ndim, whole=[dim])], [reduced(ndim, [dim], False)])


@rule(aten.select_backward, arguments=input_sizes)
@rule(aten.stack, blind_to="all sizes")
def _stack(call: Call, **options: Any) -> Signature:
    ndim = call.results[0].ndim
    dim = call.dim(ndim=ndim)
    inputs = [reduced(ndim, [dim], False)] * len(call.operands)
    return moving(inputs, [numbered(ndim, whole=[dim])], **options)


@rule([aten.split, aten.split_with_sizes, aten.unsafe_split, aten.unsafe_split_with_sizes])
@rule([aten.split_copy, aten.split_with_sizes_copy], copies=True)
def _split(call: Call, copies: bool = False) -> Signature:
    ndim, dim = call["self"].ndim, call.dim()

    def split(share: Share, tensor: Tensor, *_: Any) -> Any:
        views = tensor.split_with_sizes([shape[dim] for shape in share.shapes if shape], dim)
        return [x.clone(memory_format=torch.contiguous_format) for x in views] if copies else views

    pieces = _windows(ndim, dim, [result.shape[dim] for result in call.results])
    return moving([numbered(ndim)], pieces, local=split)


@rule(aten.cat, blind_to="all sizes", binding="default")
def _cat(call: Call) -> Signature:
    ndim = call.results[0].ndim
    dim = call.dim(ndim=ndim)
    # An empty vector goes with tensors of any shape.
    lengths = [part.shape[dim] if part.ndim == ndim else 0 for part in call.operands]
    parts = zip(call.operands, _windows(ndim, dim, lengths), strict=True)
    return moving([dims if part.ndim == ndim else [None] for part, dims in parts], [numbered(ndim)])
