"""Runs a function on its real arguments, and records it on the side.

That run is the call itself, with all its effects. So whatever cannot be recorded is noted, and the
function goes on.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, final

import torch
from torch import Tensor
from torch.fx import Node

from proxy_trace._errors import TraceError, refusal
from proxy_trace._flat.arguments import Arguments, Same
from proxy_trace._flat.flatten import Form, flatten
from proxy_trace._flat.program import Flat
from proxy_trace._flat.results import Results, TakeApart
from proxy_trace._flat.state import HoldsItems, WholeGuard, WholeSurroundings
from proxy_trace._graph.builder import GraphBuilder, Memory
from proxy_trace._recording.gradients import GradientLog
from proxy_trace._recording.reads import GRAD_FIELD, PRINTING, ReadWatcher
from proxy_trace._recording.recorder import Recorder
from proxy_trace._torch import redispatches, storage_key, storage_of
from proxy_trace._wrappers import take_apart
from subclass_core import skip_dynamo
from subclass_core._internals import Operator, in_backward_pass, without_torch_function

OnSubclass = Callable[[Operator, tuple[Any, ...], dict[str, Any]], None]

NEEDS_GRADIENTS = "It needs gradients. Call it under torch.no_grad() or torch.inference_mode()."


@final
class Recording:
    """One call of a function. `run` it, and then `finish`.

    Attributes:
        refusal: The first reason why no program can stand in for the call.
        constants: After `finish`, the plain tensors that the program finds around the function.
    """

    def __init__(self, fn: Callable[..., Any], arguments: Arguments, on_subclass: OnSubclass):
        """`on_subclass` hears of each operator that a subclass takes, and may record others."""
        self.refusal: TraceError | None = None
        self.has_grad_on = False
        self._fn, self._arguments = fn, arguments
        self._builder = builder = _Builder(self)
        others = [each.value for each in arguments.key if type(each) is Same]
        others += {type(each): None for each in arguments.objects if not isinstance(each, Tensor)}
        self._surroundings = WholeSurroundings(builder, fn, others)
        self._watcher = _Watcher(self, builder, log := GradientLog(), self._surroundings)
        self._recorder = _Recorder(self, builder, log, self._watcher, on_subclass)
        self.results = Results(arguments.objects)
        self.constants: list[Tensor] = []

    def refuse(self, error: TraceError) -> None:
        self.refusal = self.refusal or error

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        torch.clear_autocast_cache()  # A cached cast would be taken for a constant.
        with self._watcher, self._recorder:
            return self._fn(*args, **kwargs)

    def found(self) -> dict[int, Any]:
        """By id, the objects that the function can reach without its arguments."""
        known = (reach.objects.items() for reach in self._surroundings.reaches)
        return {key: value for key, (_, value) in itertools.chain.from_iterable(known)}

    def finish(
        self,
        result: Any,
        take_apart: TakeApart,
        trusted: Collection[str],
        holds_items: HoldsItems | None,
    ) -> tuple[Flat, Callable[..., Any], WholeGuard]:
        """The program, the function that makes the result from its outputs, and its guard.

        Raises:
            TraceError: No program can stand in for the call.
        """
        builder, results, plain, found = (
            self._builder,
            self.results,
            self._arguments.plain,
            self.found(),
        )
        if self.refusal is not None:
            raise self.refusal
        build = results.take(result, found, take_apart)
        if any(tensor.requires_grad for tensor in results.outputs):
            raise TraceError(NEEDS_GRADIENTS)
        outputs = [builder.node_of(tensor) for tensor in results.outputs]
        given, storages = set(map(id, plain)), set(map(storage_key, plain))
        held = (x for x in builder.attributes.values() if isinstance(x, Tensor))
        self.constants = [x for x in held if builder.is_external(x) and id(x) not in given]
        if any(id(x) not in found and storage_key(x) in storages for x in self.constants):
            raise TraceError("It makes an alias of an argument without an operator.")
        if self.refusal is not None:
            raise self.refusal
        self.has_grad_on |= self._surroundings.asks_about_gradients
        kept = (x for x in results.kept if isinstance(x, Tensor))
        watched = {id(x): x for x in (*self.constants, *kept)}
        guard = self._surroundings.guard(watched, holds_items)
        return flatten(builder.graph, builder.attributes, plain, outputs, trusted), build, guard


@final
class _Builder(GraphBuilder):
    """Arguments are constants to it, and it makes no fake tensors."""

    def __init__(self, recording: Recording) -> None:
        super().__init__(None, None, record_stack_traces=False)
        self._recording = recording

    def argument(self, value: Any) -> Any:
        try:
            return super().argument(value)
        except TraceError as error:
            self._recording.refuse(error)
            return None

    def describe(self, tensor: Tensor) -> Any:
        is_dense = tensor.layout == torch.strided and storage_of(tensor) is not None
        is_odd = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
        if is_odd or not is_dense or redispatches(type(tensor)):
            cause = "It has a sparse, quantized, nested or lazily conjugated tensor."
            self._recording.refuse(refusal(cause, "Only dense tensors are captured."))
            return None
        geometry = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        return Form(*geometry, tensor.dtype, tensor.device, storage_key(tensor))

    def _unseen_alias(self, tensor: Tensor, memory: Memory) -> Node:
        node = self.call(torch.ops.aten.alias.default, (memory.nodes[0],))
        node.meta["val"] = self.describe(tensor)
        return node


@final
class _Watcher(ReadWatcher):
    def __init__(
        self, recording: Recording, builder: _Builder, log: GradientLog, around: WholeSurroundings
    ) -> None:
        super().__init__(builder, log, None, around, guard_reads=True)
        self._recording = recording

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
            self._recording.refuse(refusal(cause, "Do that outside the captured function."))
        if self._recording.refusal is not None:
            return func(*args, **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)

    def _inspect(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        try:
            super()._inspect(func, args, kwargs)
        except TraceError as error:
            self._recording.refuse(error)


@final
class _Recorder(Recorder):
    def __init__(
        self,
        recording: Recording,
        builder: _Builder,
        log: GradientLog,
        watcher: _Watcher,
        on_subclass: OnSubclass,
    ) -> None:
        super().__init__(builder, log, watcher, {})
        self._recording, self._on_subclass = recording, on_subclass

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        recording, kwargs = self._recording, kwargs or {}
        if not isinstance(func, Operator):
            recording.refuse(refusal(f"{func} holds functions of its own.", "Use torch.where."))
        elif in_backward_pass():
            recording.refuse(TraceError(NEEDS_GRADIENTS))
        elif torch.is_grad_enabled():
            recording.has_grad_on = True
        if recording.refusal is not None:
            return func(*args, **kwargs)
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _redispatch(
        self, op: Operator, types: list[type], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if not self.nested:
            with self, without_torch_function():
                self._on_subclass(op, args, kwargs)
        return super()._redispatch(op, types, args, kwargs)

    def _look_inside(self, wrapper: Tensor) -> None:
        try:
            take_apart(wrapper)
        except TraceError as error:
            self._recording.refuse(error)

    def _bind(self, op: Operator, value: Any, node: Node, *rest: Any) -> None:  # type: ignore[override]
        try:
            super()._bind(op, value, node, *rest)
        except TraceError as error:
            self._recording.refuse(error)
