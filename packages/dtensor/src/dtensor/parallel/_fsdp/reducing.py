"""Reduce-scattering a module's gradients, with one collective for each dtype.

A gradient that lies on the data mesh is one global tensor, whose terms are added. Any other is its
rank's own, and the ranks' are averaged. If all ranks have the same one, that changes nothing.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import final

import torch
from torch import Tensor

import funcol
from dtensor._conversion.data_mesh import along_data, spanned
from dtensor._conversion.gradients import at_rest
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import REPLICATE, Partial, Shard
from dtensor._moves.batch import Batch, Deal, dealt
from dtensor._moves.control import Control
from dtensor._moves.moves import move
from dtensor._moves.runs import Run, run_of
from dtensor._runtime.labels import label_of, sending_all
from dtensor._tensor import DTensor
from dtensor.parallel._fsdp.placing import batches
from funcol._internals import derive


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
        results: dict[int, DTensor | None] = {}
        for dtype, deals in batches(parameters, self.data, self.dtype):
            key = tuple(id(parameters[i]) for i in deals)
            bucket = None if at_once else self.buckets.get(key)
            bucket = bucket or _Bucket(
                [parameters[i] for i in deals], deals.values(), self.data, dtype
            )
            bucket.add([grads[i] for i in deals])
            if at_once:
                bucket.scatter()
                reduced = bucket.finish()
            else:
                self.buckets[key] = bucket
                reduced = self._advance(key)
            results.update(zip(deals, reduced, strict=False))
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

    def __init__(
        self, parameters: list[DTensor], deals: Iterable[Deal], data: DeviceMesh, dtype: torch.dtype
    ) -> None:
        self.parameters, self.data, self.dtype = parameters, data, dtype
        first, *others = deals
        ways = len(first.cuts)
        flags = dealt((ways, len(parameters)), Shard(0), ways, first.own)
        self.batch = Batch([first, *others, flags], data)
        self.used = [False] * len(parameters)
        self.unsent: Tensor | None = None
        self.received: Tensor | None = None

    def add(self, grads: Sequence[Tensor | None]) -> None:
        if self.unsent is None:
            self.unsent = self.batch.zeros(self.parameters[0]._local_tensor, self.dtype)
        flags = self.unsent.new_ones(self.batch.deals[-1].shape)
        for index, grad in enumerate(grads):
            if grad is None:
                flags[:, index] = 0
            else:
                self.used[index] = True
        pairs = zip(grads, self.parameters, strict=True)
        terms = (None if grad is None else self._term(grad, p) for grad, p in pairs)
        self.batch.add(self.unsent, itertools.chain(terms, [(flags, 1)]))

    def _term(self, grad: Tensor, parameter: DTensor) -> tuple[Tensor, float]:
        """This rank's term of the gradient, and its weight in the mean."""
        data = self.data
        if not isinstance(grad, DTensor):
            if grad.is_sparse:
                grad = grad.to_dense()
            return grad, 1 / data.size()
        spans = spanned(grad.device_mesh, data, funcol.get_rank())
        if any(spans) or parameter.device_mesh != data:
            terms = tuple(Partial() if span else REPLICATE for span in spans)
            target = along_data(parameter._layout, data, terms).dense(grad.dtype)
        else:
            target = grad._layout.replicated()
        ways = math.prod(size for size, span in zip(data.shape, spans, strict=True) if not span)
        return move(grad._current(), grad._layout, target), 1 / ways

    def scatter(self) -> None:
        if self.unsent is not None:
            block = sending_all(self.parameters, self.data, self.batch.reduce_scatter, self.unsent)
            self.unsent = None
            self.received = block if self.received is None else self.received + block

    def finish(self) -> list[DTensor | None]:
        assert self.received is not None, "scatter() comes first"
        copies = set(range(self.data.ndim)) - set(self.batch.split_dims)
        total = sending_all(
            self.parameters, self.data, self.batch.all_reduce, self.received, copies
        )
        *parts, flags = self.batch.unpack(total)
        used = self._used_anywhere(flags)
        return [
            _gradient_of(p, part) if flag else None
            for p, part, flag in zip(self.parameters, parts, used, strict=True)
        ]

    def _used_anywhere(self, flags: Tensor) -> Sequence[float]:
        run = run_of(flags)
        if not flags.is_cpu and run.may_branch and self.data.size() > 1:
            # Reading the flags would wait for the accelerator, so the hosts tell each other.
            control = Control("finding unused parameters", self.data.ranks, run)
            return control.most(*map(int, self.used))
        is_known = all(self.used) or self.data.size() == 1 or run in (Run.PREDICTED, Run.META)
        return self.used if is_known else flags.tolist()[0]


def _gradient_of(parameter: DTensor, part: Tensor) -> DTensor:
    grad = DTensor._wrap(part.to(parameter.dtype, copy=True), parameter._layout)
    grad._label = derive(1, label_of(parameter))
    return grad
