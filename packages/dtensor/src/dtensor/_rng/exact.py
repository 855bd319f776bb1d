"""One device's numbers: every rank draws them all, and keeps its own."""

import math
from collections.abc import Callable, Sequence
from typing import final

import torch
from torch import Generator, Tensor

from dtensor._layout import split
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import Coordinate
from dtensor._layout.strides import dense_strides, may_overlap, memory_order, span
from dtensor._moves.pieces import copy_into, end_to_end, put, take
from dtensor._moves.runs import run_of
from dtensor._rng.blocks import PIECE, blocks
from dtensor._rng.distributions import Distribution
from dtensor._torch import Operator, unrecorded

# `normal_` works on groups of this many elements, and draws a last, shorter group in full again.
_GROUP = 16

_divisible: dict[tuple[Operator, torch.dtype, bool], bool] = {}


def fill(local: Tensor, layout: Layout, distribution: Distribution) -> None:
    """Ranks that hold nothing draw too, so that their generators keep in step."""
    coordinate = layout.mesh.get_coordinate()
    if (
        run_of(local).has_values
        and local.is_cpu
        and math.prod(layout.shape) > PIECE
        and not may_overlap(layout.shape, layout.stride)
        and _is_divisible(distribution, layout.dtype, _is_contiguous(layout))
    ):
        _fill_in_pieces(local, layout, coordinate, distribution)
        return
    stride = narrow_gaps(layout.shape, layout.stride) if run_of(local).has_values else layout.stride
    keep_part(local, layout, distribution.fill(local.new_empty_strided(layout.shape, stride)))


def keep_part(local: Tensor, layout: Layout, whole: Tensor) -> None:
    if (coordinate := layout.mesh.get_coordinate()) is not None:
        copy_into(local, take(whole, layout.part(coordinate)))


def narrow_gaps(shape: Sequence[int], stride: Sequence[int]) -> Sequence[int]:
    """Strides that kernels walk as they would `stride`, without its wide gaps."""
    if span(shape, stride) <= 2 * math.prod(shape):
        return stride
    pairs = zip(dense_strides(shape, stride), stride, strict=True)
    return tuple(2 * dense if step else 0 for dense, step in pairs)


def _is_contiguous(layout: Layout) -> bool:
    return all(
        size == 1 or layout.stride[dim] == math.prod(layout.shape[dim + 1 :])
        for dim, size in enumerate(layout.shape)
    )


def _fill_in_pieces(
    local: Tensor, layout: Layout, coordinate: Coordinate | None, distribution: Distribution
) -> None:
    order = memory_order(layout.stride)
    shape = [layout.shape[dim] for dim in order]
    stream = _Stream(distribution.fill, math.prod(shape), layout.dtype, _is_contiguous(layout))
    if coordinate is not None:
        local, held = local.permute(order), [layout.positions(dim, coordinate) for dim in order]
    for block in blocks(shape, PIECE):
        sizes = [stop - start for start, stop in block]
        values = stream.read(math.prod(sizes)).view(sizes)
        if coordinate is not None:
            there = {dim: split.locate((block[dim],), runs) for dim, runs in enumerate(held)}
            if all(there.values()):
                here = {dim: split.locate(runs, (block[dim],)) for dim, runs in enumerate(held)}
                put(local, here, take(values, there))


@final
class _Stream:
    """The values of a tensor of `length` elements, in the order of its memory."""

    def __init__(
        self, fill: Callable[[Tensor], Tensor], length: int, dtype: torch.dtype, contiguous: bool
    ) -> None:
        self._fill, self._left = fill, length
        self._step = 1 if contiguous else 2  # Kernels have another algorithm for strided tensors.
        self._ahead = torch.empty(0, dtype=dtype, device="cpu")

    def read(self, count: int) -> Tensor:
        values = self._ahead
        if count > len(values):
            size = math.ceil((count - len(values)) / _GROUP) * _GROUP
            if self._left - size < _GROUP:
                size = self._left
            self._left -= size
            fresh = self._fill(values.new_empty_strided((size,), (self._step,)))
            values = end_to_end([values, fresh]) if len(values) else fresh
        self._ahead = values[count:]
        return values[:count]


def _is_divisible(distribution: Distribution, dtype: torch.dtype, contiguous: bool) -> bool:
    """Whether pieces give the values of one call. Builds that hand a draw to MKL do not."""
    key = (distribution.op, dtype, contiguous)
    if key not in _divisible:
        # Some arguments, such as a probability of 0, give the same values either way. The
        # generators' states tell the difference then.
        at_once, by_piece = Generator(), Generator()
        with unrecorded():
            whole = torch.empty(3, 37, dtype=dtype, device="cpu")
            distribution.using(at_once).fill(whole if contiguous else whole.t())
            stream = _Stream(distribution.using(by_piece).fill, 111, dtype, contiguous)
            pieces = end_to_end([stream.read(37) for _ in range(3)]).view(3, 37)
            _divisible[key] = torch.equal(
                whole.view(torch.uint8), pieces.view(torch.uint8)
            ) and torch.equal(at_once.get_state(), by_piece.get_state())
    return _divisible[key]
