"""The dispatch mode that runs each operator and adds it to the graph."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Node

from proxy_trace._checks import check_shape, check_value
from proxy_trace._errors import refusal, user_line
from proxy_trace._formulas import SYMBOLIC
from proxy_trace._graph.builder import GraphBuilder
from proxy_trace._graph.operators import (
    Traits,
    draws_numbers,
    made_blocking,
    shape_follows_data,
    tensors_in,
    traits_of,
)
from proxy_trace._recording.gradients import GradientLog
from proxy_trace._recording.reads import ReadWatcher, data_read
from proxy_trace._torch import follows_data, in_rewound_recomputation, redispatches
from proxy_trace._wrappers import take_apart
from subclass_core._internals import (
    DispatchMode,
    FakeTensor,
    Operator,
    in_backward_pass,
    run_composite,
    unobserved,
    without_torch_function,
)

aten = torch.ops.aten

_DEVICE = torch.ops.prim.device.default

Decompositions = Mapping[Any, Callable[..., Any]]


class Recorder(DispatchMode):
    """Records operators on plain tensors, after subclasses and decompositions have had them."""

    # So that they arrive here, and get our error.
    supports_higher_order_operators = True

    def __init__(
        self,
        builder: GraphBuilder,
        log: GradientLog,
        watcher: ReadWatcher,
        decompositions: Decompositions,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._builder = builder
        self._log = log
        self.watcher = watcher
        self._decompositions = decompositions
        self._decomposing: set[Operator] = set()
        self.addresses_storage = False
        self.nested = 0
        """How many operators are being taken apart."""

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is _DEVICE and type(args[0]) is FakeTensor:  # Autograd asks all the time.
            return args[0].fake_device
        kwargs = kwargs or {}
        if not isinstance(func, Operator):
            raise refusal(
                f"{func} holds functions of its own, which the tracer cannot record.",
                "Write it with tensor operators, such as torch.where.",
            )
        if self.watcher.printing:
            return func(*args, **kwargs)
        composites = self.watcher.composites
        if composites is not None and composites.skipped_keys is not None:
            replace = self._decompose if func in self._decompositions else None
            with self._nesting():
                return composites.resume(self, func, args, kwargs, replace)
        if types and (subclasses := [cls for cls in types if redispatches(cls)]):
            return self._redispatch(func, subclasses, args, kwargs)
        if func in self._decompositions and func not in self._decomposing:
            result = self._decompose(func, args, kwargs)
            if result is not NotImplemented:
                return result
        traits = traits_of(func)
        if traits.is_composite_for(args):
            # These arrive where autograd is off: inside a subclass, or in inference mode.
            with self:
                return run_composite(func, *args, **kwargs)
        with without_torch_function():
            if traits.query:
                plain = func.namespace == "profiler"
                return func(*args, **kwargs) if plain else self._run(func, traits, args, kwargs)
            if func is aten.lift_fresh.default:
                return self._record_literal(args[0])
            return self._record(func, traits, args, kwargs)

    @contextmanager
    def _nesting(self) -> Iterator[None]:
        self.nested += 1
        try:
            yield
        finally:
            self.nested -= 1

    def _redispatch(
        self, op: Operator, types: list[type], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Give the operator to the subclasses, with both modes on again for what they run."""
        tensors = tensors_in([args, list(kwargs.values())])
        with without_torch_function():
            self._log.meet(tensors)
        for cls in types:
            self._log.lose(f"the subclass {cls.__name__}")
            wrapper: Any = next((t for t in tensors if type(t) is cls), cls)
            recorded = len(self._builder.graph.nodes)
            with self._nesting(), self, self.watcher:
                result = wrapper.__torch_dispatch__(op, tuple(types), args, kwargs)
            if result is NotImplemented:
                continue
            if len(self._builder.graph.nodes) == recorded and tensors_in(result):
                self._look_inside(wrapper)
            return result
        return NotImplemented

    def _look_inside(self, wrapper: torch.Tensor) -> None:
        """Refuse a subclass that computes out of our sight."""
        take_apart(wrapper)

    def _decompose(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._decomposing.add(op)  # A decomposition may call the operator that it replaces.
        try:
            with self._nesting(), self, self.watcher:
                return self._decompositions[op](*args, **kwargs)
        finally:
            self._decomposing.remove(op)

    def _run(
        self, op: Operator, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        fakes = self._builder.fakes
        return op(*args, **kwargs) if fakes is None else fakes.run(op, traits, args, kwargs)

    def _record_literal(self, tensor: torch.Tensor) -> torch.Tensor:
        """`torch.tensor(...)`: each replay gets a new copy, which it is free to write to."""
        with unobserved():
            snapshot = tensor.clone()
        source = self._builder.attribute("tensor", snapshot)
        node = self._builder.call(aten.lift_fresh_copy.default, (source,))
        lift = aten.lift_fresh.default
        result: torch.Tensor = self._run(lift, traits_of(lift), (tensor,), {})
        self._builder.bind(result, node, varies=False)
        return result

    def _record(
        self, op: Operator, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        builder = self._builder
        if traits.non_blocking is not None:
            args, kwargs = made_blocking(traits.non_blocking, args, kwargs)
        if not traits.repeatable and in_backward_pass() and draws_numbers(op, args, kwargs):
            _refuse_repeated_draw(op)
        node_args = tuple(map(builder.argument, args))
        node_kwargs = {name: builder.argument(value) for name, value in kwargs.items()}
        inputs = tensors_in([args, list(kwargs.values())])
        self._log.meet(inputs)
        varies = not traits.repeatable or any(map(builder.varies, inputs))
        if traits.repeatable:
            result = self._run(op, traits, args, kwargs)
        else:
            with self.watcher.surroundings.draws.around(op, args, kwargs):
                result = self._run(op, traits, args, kwargs)
        if not varies and isinstance(result, int | float | complex):
            return result

        sizes = builder.sizes
        if sizes.follows_data:
            sizes.assert_assumptions()
            if traits.written and builder.fakes is not None:
                builder.fakes.forget_lengths()
        node = builder.call(op, node_args, node_kwargs)
        self._log.note(node)
        self.addresses_storage |= traits.addresses_storage
        written = traits.written_tensors(args, kwargs) if traits.written else []
        # With gradients off the write goes to a detached alias, and the tensor keeps its history.
        unmoved = written if not torch.is_grad_enabled() else []
        self._bind(op, result, node, varies, unmoved)
        if varies:
            for tensor in written:
                builder.mark_varying(tensor)
        if varies and traits.dynamic_shape and shape_follows_data(op, args):
            for tensor in tensors_in(result):
                if not isinstance(tensor, FakeTensor):
                    shape = list(tensor.shape)
                    builder.call(check_shape, (builder.node_of(tensor), shape, user_line()))
        return result

    def _define_new_symbols(self, value: Any, node: Node) -> None:
        sizes = self._builder.sizes
        if isinstance(value, SYMBOLIC) or (isinstance(value, FakeTensor) and follows_data(value)):
            sizes.follows_data = True
            sizes.define(value, node)

    def _bind(
        self, op: Operator, value: Any, node: Node, varies: bool, unmoved: list[torch.Tensor]
    ) -> None:
        """Attach one result, or each part of one, to the node that yields it."""
        builder = self._builder
        if isinstance(value, torch.Tensor):
            if unmoved and any(value is tensor for tensor in unmoved):
                node.meta["val"] = builder.describe(value)
            else:
                builder.bind(value, node, varies=varies)
            self._define_new_symbols(value, node)
        elif isinstance(value, SYMBOLIC):
            node.meta["val"] = value
            self._define_new_symbols(value, node)
        elif isinstance(value, list | tuple):
            parts = []
            for index, item in enumerate(value):
                part = builder.call(operator.getitem, (node, index))
                self._bind(op, item, part, varies, unmoved)
                parts.append(part.meta["val"])
            node.meta["val"] = parts if isinstance(value, list) else tuple(parts)
        elif value is None or isinstance(value, int | float | complex | str):
            node.meta["val"] = value
            if value is not None and traits_of(op).reads_data:
                if not self.watcher.guard_reads:
                    is_item = op is aten._local_scalar_dense.default
                    raise data_read("item(), or a branch on a tensor," if is_item else str(op))
                builder.call(check_value, (node, value, user_line()))
        else:
            raise refusal(
                f"{op} returns a {type(value).__name__}, whose use the graph cannot follow.",
                "Use an operator that returns tensors, such as a functional collective.",
            )


def _refuse_repeated_draw(op: Operator) -> None:
    if in_rewound_recomputation():
        raise refusal(
            f"checkpoint resets the generator so that {op} draws the same numbers again. That "
            "takes no operator, so a replay would draw new ones, and get another gradient.",
            "Keep dropout outside the checkpoint, or trace the function without checkpointing.",
        )
