"""Moving several tensors with one collective, for which they lie end to end in one buffer.

A rank's *block* holds its part of each tensor, and the *buffer* holds the blocks of all ranks.
Packing, sending and unpacking are apart, so that a caller may add up several buffers or blocks.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, final

import torch
from torch import Tensor

import funcol
from dtensor._caches import cached
from dtensor._layout import split
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import Shard
from dtensor._layout.positions import Positions, total
from dtensor._moves.packed import is_packed
from dtensor._moves.pieces import end_to_end, put, take
from dtensor._moves.runs import Run, run_of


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


@final
class Batch:
    """Tensors of one dtype, of which all or none are split along the last dimension of `mesh`."""

    def __init__(self, deals: Sequence[Deal], mesh: DeviceMesh) -> None:
        self.deals, self.mesh, self._own = deals, mesh, deals[0].own
        blocks = zip(*(deal.shapes for deal in deals), strict=True)
        self._counts = [list(map(math.prod, shapes)) for shapes in blocks]
        self._sizes = list(map(sum, self._counts))
        self.split_dims = [mesh.ndim - 1] if len(self._sizes) > 1 else []

    def pack(self, parts: Iterable[Tensor]) -> Tensor:
        """The caller's block, in new memory."""
        return end_to_end([part.reshape(-1) for part in parts])

    def unpack(self, block: Tensor) -> list[Tensor]:
        """Views of the caller's parts."""
        pairs = zip(block.split(self._counts[self._own]), self.deals, strict=True)
        return [piece.view(deal.shapes[self._own]) for piece, deal in pairs]

    def zeros(self, like: Tensor, dtype: torch.dtype) -> Tensor:
        """A buffer to `add` to."""
        if is_packed(like):
            return torch.zeros(sum(self._sizes), dtype=dtype, device=like.device)
        return like.new_zeros(sum(self._sizes), dtype=dtype)

    def add(self, buffer: Tensor, terms: Iterable[tuple[Tensor, float] | None]) -> None:
        """Add to each tensor in `buffer` a whole one times a factor, unless its term is None."""
        for term, pieces in zip(terms, self._pieces(buffer), strict=True):
            if term is not None:
                for piece, cut, shape in pieces:
                    piece.view(shape).add_(take(term[0], cut), alpha=term[1])

    def wholes(self, buffer: Tensor) -> list[Tensor]:
        """The tensors in `buffer`, each in new memory."""
        wholes = [buffer.new_empty(deal.shape) for deal in self.deals]
        for whole, pieces in zip(wholes, self._pieces(buffer), strict=True):
            for piece, cut, shape in pieces:
                put(whole, cut, piece.view(shape))
        return wholes

    def all_gather(self, block: Tensor) -> Tensor:
        """The buffer of the ranks' blocks."""
        gather = functools.partial(funcol.all_gather_tensor, gather_dim=0, sizes=self._sizes)
        return self._send(gather, block, self.split_dims, sum(self._sizes))

    def reduce_scatter(self, buffer: Tensor) -> Tensor:
        """The caller's block of the sum of the ranks' buffers."""
        scatter = functools.partial(
            funcol.reduce_scatter_tensor, reduceOp="sum", scatter_dim=0, sizes=self._sizes
        )
        return self._send(scatter, buffer, self.split_dims, self._sizes[self._own])

    def all_reduce(self, block: Tensor, mesh_dims: Iterable[int]) -> Tensor:
        """The sum of the blocks along `mesh_dims`, which split no tensor."""
        reduce = functools.partial(funcol.all_reduce, reduceOp="sum")
        return self._send(reduce, block, mesh_dims, len(block))

    def _send(
        self, collective: Callable[..., Tensor], flat: Tensor, mesh_dims: Iterable[int], length: int
    ) -> Tensor:
        group = self.mesh.ranks_along(self.mesh.get_coordinate() or (), sorted(mesh_dims))
        if len(group) == 1:
            return flat
        if flat.is_meta:
            return flat.new_empty(length)
        return funcol.wait_tensor(collective(flat, group=group))

    def _pieces(self, buffer: Tensor) -> list[Iterable[tuple[Tensor, Any, Any]]]:
        """For each tensor, each rank's piece of `buffer` with its cut and shape."""
        count = len(self.deals)
        if run_of(buffer) in (Run.PREDICTED, Run.META):
            return [()] * count  # With no values to copy, spare an operator for each piece.
        pieces = buffer.split([length for block in self._counts for length in block])
        return [
            zip(pieces[index::count], deal.cuts, deal.shapes, strict=True)
            for index, deal in enumerate(self.deals)
        ]
