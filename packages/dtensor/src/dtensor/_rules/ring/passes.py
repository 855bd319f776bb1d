"""One rank's forward and backward pass. Its queries are factor "l", and its keys factor "s".

The keys go round in a few pieces, one after the other. While a rank works on a piece, that is on
its way to the next rank. In the backward pass the piece's gradient follows one step behind.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, final

import torch
from torch import Tensor

from dtensor._layout.layout import Layout
from dtensor._layout.positions import indices
from dtensor._layout.strides import expanded_dims
from dtensor._moves.pieces import blank, end_to_end, take
from dtensor._moves.runs import Run, run_of
from dtensor._moves.share import Share
from dtensor._rules.reductions import summation_dtype
from dtensor._rules.ring.kernels import Fused, Operands, Plain, Softmax, hiding
from dtensor._rules.ring.tiles import Piece, Sight, Tile, piece_of, pieces_of, tiles_of
from dtensor._torch import is_making_graph
from dtensor._torch.dynamo import in_compiler

_Work = tuple[Tile, Fused | Plain, Operands]


class _Stop(NamedTuple):
    """A piece of keys and values, while it is on this rank."""

    step: int
    """How many ranks back its owner is."""
    owners: list[Piece]
    """The pieces that go round together, by step."""
    key: Tensor
    value: Tensor


@final
class Ring:
    def __init__(self, share: Share, given: dict[str, Any], is_fused: bool) -> None:
        self.share, self.is_causal = share, given["is_causal"]
        self.query, self.key, self.value = given["query"], given["key"], given["value"]
        self.mask = _compact(given.get("attn_mask", given.get("attn_bias")))
        self.kept = given.get("kept")
        self.plain = Plain(given["scale"], given.get("rate", 0))
        self.fused = Fused(share.op, given) if is_fused else None
        run = run_of(self.query)
        self.reads_mask = self.query.is_cpu and run is Run.REAL
        # A prediction learns nothing from a tile that is like an earlier one, beside like buffers.
        self.predicted: set[Any] | None = set() if run is Run.PREDICTED and run.may_branch else None
        # Cut as the other ranks' are, so that they match the rank's own keys.
        self.bands = pieces_of(share.ring_positions("l"), self.query.is_cpu)[0]

    def forward(self) -> Softmax:
        if is_making_graph() and not in_compiler():
            return self._at_once()
        output = self._zeros(0)
        total = output.new_zeros(output.shape[:3])
        found = Softmax(output, torch.full_like(total, -math.inf), total)
        for stop in self._stops():
            for tile, kernel, operands in self._work(stop):
                found.add_(tile.queries.span, kernel.forward(operands))
        return found._replace(output=output.to(self.query.dtype))

    def backward(self, grad: Tensor, output: Tensor, statistic: Tensor) -> tuple[Tensor, ...]:
        of_query, *of_own = map(self._zeros, range(3))
        # The gradient that is on its way here: that of the next stop, or after the last our own.
        arriving: Callable[[], Tensor] | None = None
        own = piece_of(())

        def add(totals: Sequence[Tensor], span: slice, terms: Sequence[Tensor]) -> None:
            for total, term in zip(totals, terms, strict=True):
                total[:, :, span].add_(term)

        def add_tile(parcel: Tensor, piece: Piece, work: _Work) -> None:
            tile, kernel, operands = work
            rows = (each[:, :, tile.queries.span] for each in (grad, output, statistic))
            terms = kernel.backward(operands, *rows)
            add([of_query], tile.queries.span, terms[:1])
            add(self._unpacked(parcel, piece), tile.keys.span, terms[1:])

        for stop in self._stops():
            piece = stop.owners[stop.step]
            parcel = of_query.new_zeros(self._count(piece))
            for work in self._work(stop):
                add_tile(parcel, piece, work)
            if stop.step == 0:
                if arriving is not None:
                    add(of_own, own.span, self._unpacked(arriving(), own))
                own, arriving = piece, None
                add(of_own, own.span, self._unpacked(parcel, own))
            else:
                if arriving is not None:
                    parcel += arriving()
                following, arriving = stop.owners[(stop.step + 1) % len(stop.owners)], None
                arriving = self.share.start_passing(parcel, self._count(following), "s")
        if arriving is not None:
            add(of_own, own.span, self._unpacked(arriving(), own))
        return tuple(total.to(self.query.dtype) for total in (of_query, *of_own))

    def _at_once(self) -> Softmax:
        """For a graph that autograd may yet differentiate, as it cannot a kernel's statistic."""
        stops = list(self._stops())
        key, value = (torch.cat(parts, 2) for parts in zip(*(s[2:] for s in stops), strict=True))
        keys = piece_of(tuple(run for stop in stops for run in stop.owners[stop.step].runs))
        sight = Sight.BY_POSITION if self.is_causal else Sight.ALL
        tile = Tile(piece_of(self.share.positions("l")), keys, sight)
        found = self.plain.forward(self._operands(tile, key, value))
        output = self._zeros(0).copy_(found.output)
        return found._replace(output=output.to(self.query.dtype))

    def _stops(self) -> Iterator[_Stop]:
        ranks = pieces_of(self.share.ring_positions("s"), self.query.is_cpu)
        for owners in map(list, zip(*ranks, strict=True)):
            key, value = self.key[:, :, owners[0].span], self.value[:, :, owners[0].span]
            parcel = end_to_end([key.flatten(), value.flatten()]) if owners[1:] else key
            for step, following in enumerate(owners[1:]):
                arriving = self.share.start_passing(parcel, self._count(following), "s")
                yield _Stop(step, owners, key, value)
                key, value = self._unpacked(parcel := arriving(), following)
            yield _Stop(len(owners) - 1, owners, key, value)

    def _work(self, stop: _Stop) -> Iterator[_Work]:
        for band in self.bands:
            for tile in tiles_of(band, stop.owners[stop.step], self.is_causal):
                if tile.sight is Sight.TRIANGLE and self.mask is not None:
                    tile = tile._replace(sight=Sight.BY_POSITION)
                if self.predicted is not None:
                    kind = (tile.queries.length, tile.keys.length, tile.sight, min(stop.step, 2))
                    if kind in self.predicted:
                        continue
                    self.predicted.add(kind)
                operands = self._operands(tile, stop.key, stop.value)
                mask = operands.mask
                if self.reads_mask and mask is not None and mask.amax() == -math.inf:
                    continue
                adds_mask = tile.sight is Sight.BY_POSITION
                fused = self.fused if self.fused and self.fused.takes(operands, adds_mask) else None
                yield tile, fused or self.plain, operands

    def _operands(self, tile: Tile, key: Tensor, value: Tensor) -> Operands:
        query, mask = self.query[:, :, tile.queries.span], _part(self.mask, tile)
        if mask is not None and mask.dtype == torch.bool:
            mask = hiding(mask, None, query.dtype)
        if tile.sight is Sight.BY_POSITION:
            rows, columns = (indices(piece.runs, query.device) for piece in tile[:2])
            mask = hiding(columns <= rows.view(1, 1, -1, 1), mask, query.dtype)
        key, value = key[:, :, tile.keys.span], value[:, :, tile.keys.span]
        is_causal = tile.sight is Sight.TRIANGLE
        return Operands(query, key, value, mask, _part(self.kept, tile), is_causal)

    def _shapes(self, piece: Piece) -> list[tuple[int, ...]]:
        return [(*x.shape[:2], piece.length, x.size(3)) for x in (self.key, self.value)]

    def _count(self, piece: Piece) -> int:
        return sum(map(math.prod, self._shapes(piece)))

    def _unpacked(self, parcel: Tensor, piece: Piece) -> tuple[Tensor, Tensor]:
        of_key, of_value = self._shapes(piece)
        return parcel[: math.prod(of_key)].view(of_key), parcel[math.prod(of_key) :].view(of_value)

    def _zeros(self, result: int) -> Tensor:
        """Where the terms of a result are added up."""
        layout: Layout = self.share.plan.results[result]
        shape, dtype = layout.local_shape(self.share.coordinate), summation_dtype(layout.dtype)
        return blank(self.query, shape, layout.stride, dtype).zero_()


def _compact(mask: Tensor | None) -> Tensor | None:
    """With four dimensions, of which those that only repeat have size 1."""
    if mask is None:
        return None
    for dim in expanded_dims(mask.shape, mask.stride()):
        mask = mask.narrow(dim, 0, 1)
    return mask[(None,) * (4 - mask.ndim)]


def _part(mask: Tensor | None, tile: Tile) -> Tensor | None:
    """A tile of a mask that has this rank's rows, and all columns."""
    if mask is None:
        return None
    mask = mask if mask.size(2) == 1 else mask[:, :, tile.queries.span]
    return mask if mask.size(3) == 1 else take(mask, {3: tile.keys.runs})
