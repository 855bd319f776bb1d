"""One captured call: its guards, its flat program, and what is left to do around that."""

import operator
import threading
from typing import Any, NamedTuple, final

import torch
from torch import Tensor

from dtensor._capture import calls
from dtensor._capture.encoding import encode
from dtensor._capture.lowering import lower
from dtensor._capture.shards import Makers, Shards
from dtensor._capture.uses import Uses
from dtensor._rules import products
from dtensor._runtime import compiled
from dtensor._runtime.labels import active_ledger
from dtensor._torch import increment_versions, without_autocast, without_torch_function
from funcol._internals import confirm, here
from proxy_trace import TraceError
from proxy_trace._internals import (
    NEEDS_GRADIENTS,
    Arguments,
    Flat,
    Recording,
    runner_of,
    simplify,
)

_FORM = operator.attrgetter("shape", "dtype")
_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class Miss(NamedTuple):
    """Why a program does not hold for a call. Nothing has been done."""

    reason: str
    is_stale: bool = False
    """Whether it is unlikely to hold again, and keeps tensors alive for nothing."""


@final
class Program:
    def __init__(
        self,
        recording: Recording,
        arguments: Arguments,
        result: Any,
        uses: Uses,
        confirmed: set[tuple[int, ...]],
    ) -> None:
        """Raises `TraceError` if no replay would be right."""
        objects, around = arguments.objects, recording.found()
        makers = Makers(objects, around)
        kept = [each._local_tensor for key, each in uses.met.items() if key in around]
        flat, self._build, self._guard = recording.finish(
            result, makers.take_apart, calls.NAMESPACES, compiled.holds_items, kept
        )
        self._constants = recording.constants
        self._places = self._present_places()
        self._shards = Shards(objects, around, self._constants, uses)
        # The trace cannot tell an argument from the same object under another name.
        everything = enumerate([*objects, *arguments.plain])
        self._pins = [(index, each) for index, each in everything if id(each) in around]
        tensors = [*self._constants, *self._shards.around]
        self._trainable = tensors if recording.depends_on_requires_grad else []
        self._flags = list(map(_REQUIRES_GRAD, self._trainable))
        self._confirmed = sorted(confirmed)
        self._note_writes(flat, arguments, recording.results.outputs)
        self._lock = threading.Lock()  # Its kernels have one place for their results.
        with torch.inference_mode(False), torch.no_grad(), without_autocast():
            self._compile(flat)
        self._shards.finish_trace(objects, uses, makers.made)

    def _note_writes(self, flat: Flat, arguments: Arguments, outputs: list[Tensor]) -> None:
        buffers = {view.buffer for step in flat.steps for view in step.writes}
        self._written = sorted(b.argument for b in buffers if b.argument is not None)
        self._written_around = [b.original for b in buffers if b.original is not None]
        plain = [*(arguments.plain[i] for i in self._written), *self._written_around]
        if any(x.grad_fn is not None for x in (*plain, *self._shards.written(arguments.objects))):
            raise TraceError(NEEDS_GRADIENTS)
        # The function may have entered inference mode by itself.
        self._is_inference = any(tensor.is_inference() for tensor in (*plain, *outputs))
        if self._is_inference and not torch.is_inference_mode_enabled():
            new = (t for t, v in zip(outputs, flat.outputs, strict=True) if not v.buffer.is_shared)
            if not all(tensor.is_inference() for tensor in new):
                raise TraceError("Only a part of it runs under torch.inference_mode().")

    def _compile(self, flat: Flat) -> None:
        calls.call_collectives_directly(flat, active_ledger())
        simplify(flat)
        if products.has_kernels:
            lower(flat)
            calls.choose_products(flat)
            self._addressed = encode(flat)
        self._run = runner_of(flat)

    def _present_places(self) -> list[Any]:
        """`.data =` and `module.to()` change all this, and leave a tensor the same object."""
        tensors = self._constants
        ways = (Tensor.data_ptr, Tensor.stride, _FORM)
        return [list(map(way, tensors)) for way in ways]

    def staleness(self) -> Miss | None:
        """Why the state around the function does not suit it, if it does not."""
        try:
            self._guard.check()
            self._shards.refresh()
        except TraceError as error:
            is_other_mode = any(module.training != flag for module, flag in self._guard.modules)
            return Miss(str(error).partition(". ")[0] + ".", not is_other_mode or self._has_moved())
        if self._has_moved():
            return Miss("A tensor that it uses has new memory.", is_stale=True)
        if list(map(_REQUIRES_GRAD, self._trainable)) != self._flags:
            return Miss("Other tensors require grad.")
        return None

    def _has_moved(self) -> bool:
        return self._present_places() != self._places

    def replay(self, arguments: Arguments) -> Any:
        """The call's result, or a `Miss`."""
        everything = [*arguments.objects, *arguments.plain] if self._pins else []
        if any(everything[index] is not each for index, each in self._pins):
            return Miss("It was traced on a tensor that it also finds by another name.")
        if not self._lock.acquire(blocking=False):
            return Miss("Another thread is replaying it.")
        outer = here.subject
        try:
            with without_torch_function():
                return self.staleness() or self._carry_out(arguments)
        finally:
            here.subject = outer
            self._lock.release()

    def _carry_out(self, arguments: Arguments) -> Any:
        objects, plain, shards = arguments.objects, arguments.plain, self._shards
        here.subject = subject = shards.subject(objects)
        with torch.inference_mode() if self._is_inference else torch.no_grad(), without_autocast():
            if isinstance(outputs := self._run(plain), str):
                return Miss(outputs)
            written = [plain[i] for i in self._written]
            increment_versions([*written, *self._written_around, *shards.written(objects)])
            shards.finish(objects, subject)
            result = self._build(objects, outputs)
        for ranks in self._confirmed:
            confirm(ranks)
        return result
