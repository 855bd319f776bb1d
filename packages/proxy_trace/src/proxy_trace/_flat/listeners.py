"""The tracer's parts, made to note what they would refuse and let the function go on."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, final

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.nn.parameter import is_lazy

from proxy_trace._errors import TraceError, refusal
from proxy_trace._flat.flatten import Form
from proxy_trace._flat.state import WholeSurroundings
from proxy_trace._graph.builder import GraphBuilder, Memory
from proxy_trace._recording.gradients import GradientLog
from proxy_trace._recording.reads import GRAD_FIELD, PRINTING, ReadWatcher
from proxy_trace._recording.recorder import Recorder
from proxy_trace._torch import redispatches, storage_key, storage_of
from proxy_trace._wrappers import take_apart
from subclass_core import skip_dynamo
from subclass_core._internals import Operator, in_backward_pass, without_torch_function

Listener = Callable[[Operator, tuple[Any, ...], dict[str, Any]], None]

NEEDS_GRADIENTS = "It needs gradients. Call it under torch.no_grad() or torch.inference_mode()."


@dataclass
class Notes:
    refusal: TraceError | None = None
    """The first reason why no program can stand in for the call."""
    has_grad_on: bool = False
    """Whether any operator has run with gradients enabled."""

    def refuse(self, error: TraceError) -> None:
        self.refusal = self.refusal or error


@final
class Builder(GraphBuilder):
    """Arguments are constants to it, and it makes no fake tensors."""

    def __init__(self, notes: Notes) -> None:
        super().__init__(None, None, record_stack_traces=False)
        self._notes = notes

    def argument(self, value: Any) -> Any:
        try:
            return super().argument(value)
        except TraceError as error:
            self._notes.refuse(error)
            return None

    def describe(self, tensor: Tensor) -> Any:
        is_dense = tensor.layout == torch.strided and storage_of(tensor) is not None
        is_odd = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
        if not is_dense or is_odd or redispatches(type(tensor)):
            cause = "It has a sparse, quantized, nested or lazily conjugated tensor."
            self._notes.refuse(refusal(cause, "Only dense tensors are captured."))
            return None
        geometry = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return Form(*geometry, tensor.dtype, tensor.device, storage_key(tensor))

    def _unseen_alias(self, tensor: Tensor, memory: Memory) -> Node:
        node = self.call(torch.ops.aten.alias.default, (memory.nodes[0],))
        node.meta["val"] = self.describe(tensor)
        return node


@final
class Watcher(ReadWatcher):
    def __init__(
        self, notes: Notes, builder: Builder, log: GradientLog, around: WholeSurroundings
    ) -> None:
        super().__init__(builder, log, None, around, guard_reads=True)
        self._notes = notes

    @skip_dynamo
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in PRINTING or func in GRAD_FIELD:
            cause = "It turns a tensor into text." if func in PRINTING else "It uses a `.grad`."
            self._notes.refuse(refusal(cause, "Do that outside the captured function."))
        elif args and is_lazy(args[0]):
            self._notes.refuse(TraceError("It has a parameter with no shape yet."))
        if self._notes.refusal is not None:
            return func(*args, **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)

    def _inspect(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        try:
            super()._inspect(func, args, kwargs)
        except TraceError as error:
            self._notes.refuse(error)


@final
class SideRecorder(Recorder):
    def __init__(
        self,
        notes: Notes,
        builder: Builder,
        log: GradientLog,
        watcher: Watcher,
        listener: Listener,
    ) -> None:
        super().__init__(builder, log, watcher, {})
        self._notes, self._listener = notes, listener

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        notes, kwargs = self._notes, kwargs or {}
        if not isinstance(func, Operator):
            notes.refuse(refusal(f"{func} holds functions of its own.", "Use torch.where."))
        elif in_backward_pass():
            notes.refuse(TraceError(NEEDS_GRADIENTS))
        elif torch.is_grad_enabled():
            notes.has_grad_on = True
        if notes.refusal is not None:
            return func(*args, **kwargs)
        is_outermost = not self.nested
        if is_outermost if types else func.namespace != "aten":
            with self, without_torch_function():
                self._listener(func, args, kwargs)
        try:
            return super().__torch_dispatch__(func, types, args, kwargs)
        except Exception:
            if is_outermost:  # If the function goes on, it has taken a way that no check knows.
                notes.refuse(refusal(f"It catches an error of {func}.", "Test the values first."))
            raise

    def _look_inside(self, wrapper: Tensor) -> None:
        try:
            take_apart(wrapper)
        except TraceError as error:
            self._notes.refuse(error)

    def _bind(self, op: Operator, value: Any, node: Node, *rest: Any) -> None:
        try:
            super()._bind(op, value, node, *rest)
        except TraceError as error:
            self._notes.refuse(error)


@contextlib.contextmanager
def sparing_nested_tensors(objects: Iterable[Any], notes: Notes) -> Iterator[None]:
    """`nn.TransformerEncoder` gives zeros for padding, but only while no function mode listens."""

    def forward(own: Any, src: Any, mask: Any = None, *args: Any, **kwargs: Any) -> Any:
        if (args[0] if args else kwargs.get("src_key_padding_mask")) is None:
            return own(src, mask, *args, **kwargs)
        cause = "nn.TransformerEncoder turns a padded batch into a nested tensor."
        notes.refuse(refusal(cause, "Make it with enable_nested_tensor=False."))
        with without_torch_function():
            return own(src, mask, *args, **kwargs)

    encoders = (x for x in objects if type(x) is nn.TransformerEncoder and "forward" not in vars(x))
    with contextlib.ExitStack() as stack:
        for each in (x for x in encoders if x.use_nested_tensor and not x.training):
            vars(each)["forward"] = functools.partial(forward, each.forward)
            stack.callback(vars(each).pop, "forward")
        yield
