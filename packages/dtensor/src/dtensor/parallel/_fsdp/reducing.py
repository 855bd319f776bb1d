"""Reduce-scattering a module's gradients, with one collective for each dtype.

A gradient that lies on the data mesh is one global tensor, whose terms are added. Any other is its
rank's own, and the ranks' are averaged. If all ranks have the same one, that changes nothing.
"""

import math
from collections.abc import Sequence
from typing import final

import torch
from torch import Tensor

import funcol
from dtensor._conversion.data_mesh import along_data, spanned
from dtensor._conversion.gradients import at_rest
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import REPLICATE, Partial
from dtensor._moves.moves import move
from dtensor._moves.pieces import take
from dtensor._moves.runs import Run, run_of
from dtensor._tensor import DTensor
from dtensor.parallel._fsdp.gathering import shard_group
from dtensor.parallel._fsdp.placing import deal


@final
class Reducer:
    """Reduces gradients, and keeps those whose reduction has been put off."""

    def __init__(self, data: DeviceMesh, dtype: torch.dtype | None) -> None:
        self.data, self.dtype = data, dtype
        self.syncs = self.all_reduces = True
        self.divisor: float = data.size()
        self.buckets: dict[tuple[int, ...], _Bucket] = {}

    def reduce(
        self, parameters: Sequence[DTensor], grads: Sequence[Tensor | None], *, at_once: bool
    ) -> list[DTensor | None]:
        """The mean gradients; None where no rank has one, or the reduction is put off.

        With `at_once` it is not, and what was put off before stays apart.
        """
        kinds: dict[tuple[torch.dtype, bool], list[int]] = {}
        for index, parameter in enumerate(parameters):
            dtype = self.dtype if self.dtype and parameter.is_floating_point() else parameter.dtype
            whole = deal(parameter._layout, self.data, funcol.get_rank()).dim is None
            kinds.setdefault((dtype, whole), []).append(index)
        results: dict[int, DTensor | None] = {}
        for (dtype, _), indices in kinds.items():
            key = tuple(id(parameters[i]) for i in indices)
            bucket = None if at_once else self.buckets.get(key)
            bucket = bucket or _Bucket([parameters[i] for i in indices], self.data, dtype)
            bucket.add([grads[i] for i in indices])
            if at_once:
                bucket.scatter()
                reduced = bucket.finish()
            else:
                self.buckets[key] = bucket
                reduced = self._advance(key)
            results.update(zip(indices, reduced, strict=False))
        for grad in results.values():
            if grad is not None:
                grad._data_mesh = self.data  # Autograd may add it to one that is a rank's own.
        return [results.get(index) for index in range(len(parameters))]

    def flush(self) -> None:
        """Reduce what was put off, for a module that the last backward pass has not reached."""
        for key, bucket in list(self.buckets.items()):
            for parameter, grad in zip(bucket.parameters, self._advance(key), strict=False):
                if grad is not None:
                    grad = at_rest(parameter, grad)
                    parameter.grad = grad if parameter.grad is None else parameter.grad + grad

    def _advance(self, key: tuple[int, ...]) -> list[DTensor | None]:
        if not self.syncs:
            return []
        self.buckets[key].scatter()
        if not self.all_reduces and self.data.ndim > 1:
            return []
        return self.buckets.pop(key).finish()


@final
class _Bucket:
    """The gradients that travel together. Each peer's block ends with a flag for each parameter.

    A flag says that the parameter was used, so ranks need not use the same ones. Parameters that
    every rank holds whole have one block, which is all-reduced.
    """

    def __init__(self, parameters: list[DTensor], data: DeviceMesh, dtype: torch.dtype) -> None:
        self.parameters, self.data, self.dtype = parameters, data, dtype
        self.deals = [deal(p._layout, data, funcol.get_rank()) for p in parameters]
        self.is_whole = self.deals[0].dim is None
        self.shapes = [[d.shape] if self.is_whole else d.shapes for d in self.deals]
        self.counts = [
            [*map(math.prod, block), len(parameters)] for block in zip(*self.shapes, strict=True)
        ]
        self.used = [False] * len(parameters)
        self.unsent: Tensor | None = None
        self.received: Tensor | None = None

    def add(self, grads: Sequence[Tensor | None]) -> None:
        if self.unsent is None:
            like = self.parameters[0]._local_tensor
            self.unsent = like.new_zeros(sum(map(sum, self.counts)), dtype=self.dtype)
        # A prediction has no values to copy, and spares an operator for each peer's piece.
        counts = [count for block in self.counts for count in block]
        pieces = () if run_of(self.unsent) is Run.PREDICTED else self.unsent.split(counts)
        width = len(grads) + 1
        for index, (grad, dealt) in enumerate(zip(grads, self.deals, strict=True)):
            if grad is None:
                continue
            self.used[index] = True
            term, ways = self._term(grad, self.parameters[index])
            for peer, piece in enumerate(pieces[index::width]):
                part = term if dealt.dim is None else take(term, {dealt.dim: dealt.positions[peer]})
                piece.view(part.shape).add_(part, alpha=1 / ways)
        for flags in pieces[width - 1 :: width]:
            flags.fill_(1)
            for index in (index for index, used in enumerate(self.used) if not used):
                flags[index] = 0

    def _term(self, grad: Tensor, parameter: DTensor) -> tuple[Tensor, int]:
        """This rank's term of the gradient, and the number of ranks that it is averaged over."""
        data = self.data
        if not isinstance(grad, DTensor):
            if grad.is_sparse:
                grad = grad.to_dense()
            return grad, data.size()
        spans = spanned(grad.device_mesh, data, funcol.get_rank())
        if any(spans) or parameter.device_mesh != data:
            terms = tuple(Partial() if span else REPLICATE for span in spans)
            target = along_data(parameter._layout, data, terms).dense(grad.dtype)
        else:
            target = grad._layout.replicated()
        ways = math.prod(size for size, span in zip(data.shape, spans, strict=True) if not span)
        return move(grad._current(), grad._layout, target), ways

    def scatter(self) -> None:
        if (flat := self.unsent) is None:
            return
        if not (self.is_whole or flat.is_meta):
            group, sizes = shard_group(self.data), list(map(sum, self.counts))
            flat = funcol.reduce_scatter_tensor(flat, "sum", 0, group, sizes=sizes)
            flat = funcol.wait_tensor(flat)
        self.unsent = None
        self.received = flat if self.received is None else self.received + flat

    def finish(self) -> list[DTensor | None]:
        data, flat = self.data, self.received
        assert flat is not None, "scatter() comes first"
        if flat.is_meta:
            pairs = zip(self.parameters, self.used, strict=True)
            return [
                DTensor._wrap(torch.empty_like(p._local_tensor), p._layout) if used else None
                for p, used in pairs
            ]
        dims = range(data.ndim if self.is_whole else data.ndim - 1)
        if len(group := data.ranks_along(data.get_coordinate() or (), dims)) > 1:
            flat = funcol.wait_tensor(funcol.all_reduce(flat, "sum", group))
        own = 0 if self.is_whole else data.get_local_rank(-1)
        *pieces, flags = flat.split(self.counts[own])
        # Reading waits for the device.
        used = self.used if all(self.used) or run_of(flat) is Run.PREDICTED else flags.tolist()
        return [
            DTensor._wrap(piece.view(shapes[own]).to(p.dtype, copy=True), p._layout)
            if flag
            else None
            for p, piece, shapes, flag in zip(
                self.parameters, pieces, self.shapes, used, strict=True
            )
        ]
