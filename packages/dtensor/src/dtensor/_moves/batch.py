"""Moving several tensors with one collective, for which they lie end to end in one buffer.

A rank's *block* holds its part of each tensor, and the *buffer* holds the blocks of all ranks. In a
*band* of ranks the parts have equal shapes, so one strided copy serves them all, however many.
Packing, sending and unpacking are apart, so that a caller may add up several buffers or blocks.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, final

import torch
from torch import Tensor

import funcol
from dtensor._caches import cached
from dtensor._layout import split
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import Shard
from dtensor._layout.positions import Positions, as_range, total
from dtensor._layout.strides import contiguous_strides
from dtensor._moves.buffers import buffers
from dtensor._moves.packed import is_packed
from dtensor._moves.pieces import put, take
from dtensor._torch import count_dispatch_modes
from funcol._internals import Flight, start_all_gather, start_all_reduce, start_reduce_scatter

# Only equal blocks travel in the background. Padding may add this share, or this many elements.
_PADDING, _FREE_PADDING = 1 / 8, 4096
_SLACK = 1.25  # A kept storage serves a buffer that is this much smaller.


class Deal(NamedTuple):
    """How the ranks along a mesh dimension share a tensor. One that is not split has one part."""

    shape: tuple[int, ...]
    cuts: tuple[dict[int, Positions], ...]
    """Each part's positions, by dimension."""
    shapes: tuple[tuple[int, ...], ...]
    own: int
    """Which part is the caller's."""


@cached
def dealt(shape: tuple[int, ...], shard: Shard | None = None, ways: int = 1, own: int = 0) -> Deal:
    if shard is None:
        return Deal(shape, ({},), (shape,), 0)
    dim = shard.dim
    shares = [split.runs(shard, shape[dim], ways, peer) for peer in range(ways)]
    shapes = tuple((*shape[:dim], total(share), *shape[dim + 1 :]) for share in shares)
    return Deal(shape, tuple({dim: share} for share in shares), shapes, own)


class Transfer(NamedTuple):
    """The result of a collective that may still be in flight."""

    result: Tensor
    flight: Flight | None = None

    def wait(self) -> Tensor:
        if self.flight is not None:
            self.flight.wait_in_order()
        return self.result


class _Piece(NamedTuple):
    """What a band has of one tensor, and where that is in the buffer."""

    cut: dict[int, Positions]
    ranks_dim: int | None
    """For several ranks, the dimension that counts them, before the one that they split."""
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    def within(self, buffer: Tensor) -> Tensor:
        return buffer.as_strided(self.shape, self.stride, buffer.storage_offset() + self.offset)

    def of(self, whole: Tensor) -> Tensor:
        """It is a view, unless a lone rank has several ranges."""
        part, dim = take(whole, self.cut), self.ranks_dim
        return part if dim is None else part.unflatten(dim, self.shape[dim : dim + 2])


@final
class Batch:
    """Tensors that travel as `dtype`. All or none are split along the last dimension of `mesh`."""

    def __init__(self, deals: Sequence[Deal], mesh: DeviceMesh, dtype: torch.dtype) -> None:
        self.deals, self.mesh, self.dtype, self._own = deals, mesh, dtype, deals[0].own
        ways = len(deals[0].cuts)
        self.split_dims = [mesh.ndim - 1] if ways > 1 else []
        used = [sum(math.prod(deal.shapes[peer]) for deal in deals) for peer in range(ways)]
        self._is_even = max(used) * ways - sum(used) <= max(sum(used) * _PADDING, _FREE_PADDING)
        self._sizes = [max(used)] * ways if self._is_even else used
        self._counts = [math.prod(deal.shapes[self._own]) for deal in deals]
        self._pieces: list[list[_Piece]] = [[] for _ in deals]
        self._gaps: list[_Piece] = []
        firsts = [0, *(p for p in range(1, ways) if not all(_follows(d, p) for d in deals)), ways]
        for first, stop in itertools.pairwise(firsts):
            offset, row = sum(self._sizes[:first]), self._sizes[first]
            for deal, pieces in zip(deals, self._pieces, strict=True):
                if count := math.prod(deal.shapes[first]):
                    pieces.append(_piece(deal, range(first, stop), row, offset))
                    offset += count
            if gap := row - used[first]:
                self._gaps.append(_Piece({}, None, (stop - first, gap), (row, 1), offset))

    def pack(self, parts: Sequence[Tensor]) -> Tensor:
        """The caller's block."""
        block = self.empty(parts[0], (self._sizes[self._own],))
        for place, part in zip(self.unpack(block), parts, strict=True):
            place.copy_(part)
        if (used := sum(self._counts)) < len(block):
            block[used:].zero_()
        return block

    def unpack(self, block: Tensor) -> list[Tensor]:
        """Views of the caller's parts."""
        pieces = block.split([*self._counts, len(block) - sum(self._counts)])
        return [x.view(deal.shapes[self._own]) for x, deal in zip(pieces, self.deals, strict=False)]

    def filled(self, like: Tensor, terms: Iterable[tuple[Tensor, float] | None]) -> Tensor:
        """A buffer that has for each tensor a whole one times a factor, or zeros for None."""
        buffer = self.empty(like, (sum(self._sizes),))
        for gap in self._gaps:
            gap.within(buffer).zero_()
        for term, piece in self._each_piece(terms):
            place = piece.within(buffer)
            if term is None:
                place.zero_()
            elif torch.promote_types(term[0].dtype, self.dtype) == term[0].dtype:
                torch.mul(piece.of(term[0]), term[1], out=place)
            else:  # The product is to be rounded in the wider dtype.
                place.copy_(piece.of(term[0])).mul_(term[1])
        return buffer

    def add(self, buffer: Tensor, terms: Iterable[tuple[Tensor, float] | None]) -> None:
        """Add to `buffer` what `filled` would make of `terms`."""
        for term, piece in self._each_piece(terms):
            if term is not None:
                piece.within(buffer).add_(piece.of(term[0]), alpha=term[1])

    def wholes(self, buffer: Tensor) -> list[Tensor]:
        """The tensors in `buffer`, each with a storage of its own."""
        wholes = [self.empty(buffer, deal.shape, is_exact=True) for deal in self.deals]
        for whole, pieces in zip(wholes, self._pieces, strict=True):
            for piece in pieces:
                if piece.ranks_dim is None:
                    put(whole, piece.cut, piece.within(buffer))
                else:
                    piece.of(whole).copy_(piece.within(buffer))
        return wholes

    def all_gather(self, block: Tensor) -> Transfer:
        """The buffer of the ranks' blocks."""
        if len(group := self._group(self.split_dims)) == 1:
            return Transfer(block)
        if block.is_meta:
            return Transfer(block.new_empty(sum(self._sizes)))
        if self._is_even and _is_unobserved(block):
            buffer = self.empty(block, (sum(self._sizes),))
            return Transfer(buffer, start_all_gather(block, buffer, group).checked())
        sizes = None if self._is_even else self._sizes
        return Transfer(funcol.wait_tensor(funcol.all_gather_tensor(block, 0, group, sizes=sizes)))

    def reduce_scatter(self, buffer: Tensor) -> Transfer:
        """The caller's block of the sum of the ranks' buffers, which it may overwrite."""
        if len(group := self._group(self.split_dims)) == 1:
            return Transfer(buffer)
        length = self._sizes[self._own]
        if buffer.is_meta:
            return Transfer(buffer.new_empty(length))
        if self._is_even and _is_unobserved(buffer):
            block = buffer.narrow(0, self._own * length, length)
            return Transfer(block, start_reduce_scatter(buffer, block, "sum", group).checked())
        sizes = None if self._is_even else self._sizes
        block = funcol.reduce_scatter_tensor(buffer, "sum", 0, group, sizes=sizes)
        return Transfer(funcol.wait_tensor(block))

    def all_reduce(self, block: Tensor, mesh_dims: Iterable[int]) -> Transfer:
        """The sum of the blocks along `mesh_dims`, which split no tensor. It may overwrite ours."""
        if len(group := self._group(mesh_dims)) == 1 or block.is_meta:
            return Transfer(block)
        if _is_unobserved(block):
            return Transfer(block, start_all_reduce(block, "sum", group).checked())
        return Transfer(funcol.wait_tensor(funcol.all_reduce(block, "sum", group)))

    def empty(self, like: Tensor, shape: tuple[int, ...], *, is_exact: bool = False) -> Tensor:
        if is_packed(like):
            like = torch.empty(0, device=like.device)
        if like.is_cpu and _is_unobserved(like):
            like = like if like.dtype == self.dtype else like.new_empty(0, dtype=self.dtype)
            return buffers.allocate(like, shape, 1 if is_exact else _SLACK)
        return like.new_empty(shape, dtype=self.dtype)

    def _each_piece(
        self, terms: Iterable[tuple[Tensor, float] | None]
    ) -> Iterator[tuple[tuple[Tensor, float] | None, _Piece]]:
        pairs = zip(terms, self._pieces, strict=True)
        return ((term, piece) for term, pieces in pairs for piece in pieces)

    def _group(self, mesh_dims: Iterable[int]) -> Sequence[int]:
        return self.mesh.ranks_along(self.mesh.get_coordinate() or (), sorted(mesh_dims))


def _is_unobserved(tensor: Tensor) -> bool:
    """A mode or a subclass is shown the same collective as an operator, which makes its result."""
    return type(tensor) is Tensor and not count_dispatch_modes()


def _follows(deal: Deal, peer: int) -> bool:
    """Whether the part of `peer` has the shape of the one before it, and starts at its end."""
    if deal.shapes[peer] != deal.shapes[peer - 1]:
        return False
    before, own = (as_range(*deal.cuts[each].values()) for each in (peer - 1, peer))
    return 0 in deal.shapes[peer] or bool(before and own and before[1] == own[0])


def _piece(deal: Deal, band: range, row: int, offset: int) -> _Piece:
    cut, shape = deal.cuts[band[0]], deal.shapes[band[0]]
    stride = contiguous_strides(shape)
    if len(band) == 1:
        return _Piece(cut, None, shape, stride, offset)
    ((dim, positions),) = cut.items()
    start, _ = as_range(positions) or (0, 0)
    stop = start + len(band) * shape[dim]
    return _Piece(
        {} if stop - start == deal.shape[dim] else {dim: ((start, stop),)},
        dim,
        (*shape[:dim], len(band), *shape[dim:]),
        (*stride[:dim], row, *stride[dim:]),
        offset,
    )
