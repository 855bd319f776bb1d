"""Reduce-scattering a module's gradients, with one collective for each dtype.

A gradient that lies on the data mesh is one global tensor, whose terms are added. Any other is its
rank's own, and the ranks' are averaged. If all ranks have the same one, that changes nothing.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import final

import torch
from torch import Tensor

import funcol
from dtensor._conversion.data_mesh import along_data, spanned
from dtensor._conversion.gradients import at_rest
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import REPLICATE, Partial
from dtensor._moves.batch import Batch, Transfer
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
        self,
        parameters: Sequence[DTensor],
        dtypes: Sequence[torch.dtype],
        grads: Sequence[Tensor | None],
        *,
        at_once: bool,
    ) -> Callable[[], list[DTensor | None]]:
        """Begin to reduce, and return what waits for the mean gradients.

        They are None where no rank has one, or the reduction is put off. With `at_once` it is not,
        and what was put off before stays apart. `dtypes` are those of the gathered parameters.
        """
        sent = [self.dtype if self.dtype and each.is_floating_point else each for each in dtypes]
        begun: list[tuple[list[int], _Bucket]] = []
        for indices, batch in batches(parameters, sent, self.data, has_flags=True):
            key = tuple(id(parameters[i]) for i in indices)
            bucket = None if at_once else self.buckets.pop(key, None)
            bucket = bucket or _Bucket([parameters[i] for i in indices], batch)
            bucket.add([grads[i] for i in indices])
            if self._advance(bucket, at_once):
                begun.append((indices, bucket))
            else:
                self.buckets[key] = bucket
        return functools.partial(self.finish, begun, len(parameters))

    def flush(self) -> None:
        """Reduce what was put off, for a module that the last backward pass has not reached."""
        for key, bucket in list(self.buckets.items()):
            if self._advance(bucket):
                del self.buckets[key]
                for parameter, grad in zip(bucket.parameters, bucket.finish(), strict=True):
                    if grad is not None:
                        grad = at_rest(parameter, grad)
                        parameter.grad = grad if parameter.grad is None else parameter.grad + grad

    def _advance(self, bucket: "_Bucket", at_once: bool = False) -> bool:
        """Begin the collectives that are not put off, and tell whether that is all of them."""
        if not (at_once or self.syncs):
            return False
        bucket.scatter()
        if not (at_once or self.all_reduces) and self.data.ndim > 1:
            bucket.set_aside()
            return False
        bucket.combine()
        return True

    def finish(self, begun: list[tuple[list[int], "_Bucket"]], count: int) -> list[DTensor | None]:
        results: dict[int, DTensor | None] = {}
        for indices, bucket in begun:
            results.update(zip(indices, bucket.finish(), strict=True))
        return [results.get(index) for index in range(count)]


@final
class _Bucket:
    """The gradients that travel together. Each peer's block ends with a flag for each parameter.

    A flag says that the parameter was used, so ranks need not use the same ones. Parameters that
    every rank holds whole have one block, which is all-reduced.
    """

    def __init__(self, parameters: list[DTensor], batch: Batch) -> None:
        self.parameters, self.batch, self.data = parameters, batch, batch.mesh
        self.used = [False] * len(parameters)
        self.unsent: Tensor | None = None
        self.received: Transfer | None = None

    def add(self, grads: Sequence[Tensor | None]) -> None:
        batch, like = self.batch, self.parameters[0]._local_tensor
        flags = batch.empty(like, batch.deals[-1].shape).fill_(1)
        for index, grad in enumerate(grads):
            if grad is None:
                flags[:, index] = 0
            else:
                self.used[index] = True
        pairs = zip(grads, self.parameters, strict=True)
        found = (None if grad is None else self._term(grad, p) for grad, p in pairs)
        terms = itertools.chain(found, [(flags, 1)])
        if self.unsent is None:
            self.unsent = batch.filled(like, terms)
        else:
            batch.add(self.unsent, terms)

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
            begun = sending_all(self.parameters, self.data, self.batch.reduce_scatter, self.unsent)
            earlier, self.unsent = self.received, None
            self.received = begun if earlier is None else Transfer(earlier.wait() + begun.wait())

    def set_aside(self) -> None:
        """Keep the block apart from its buffer, which is as large as the whole gradients."""
        self.received = Transfer(self._block().clone())

    def combine(self) -> None:
        """Begin to add the replicas' blocks. Theirs is often the slower link, between hosts."""
        copies = set(range(self.data.ndim)) - set(self.batch.split_dims)
        if copies:
            send = self.batch.all_reduce
            self.received = sending_all(self.parameters, self.data, send, self._block(), copies)

    def _block(self) -> Tensor:
        assert self.received is not None, "scatter() comes first"
        return self.received.wait()

    def finish(self) -> list[DTensor | None]:
        *parts, flags = self.batch.unpack(self._block())
        used = self._used_anywhere(flags)
        return [
            _gradient_of(p, part, self.data) if flag else None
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


def _gradient_of(parameter: DTensor, part: Tensor, data: DeviceMesh) -> DTensor:
    grad = DTensor._wrap(part.to(parameter.dtype, copy=True), parameter._layout)
    grad._label = derive(1, label_of(parameter))
    grad._data_mesh = data  # Autograd may add it to one that is a rank's own.
    return grad
