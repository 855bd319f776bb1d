"""The mode that notes a model's operators, and the calls of modules that they belong to."""

import traceback
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any, final

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from dtensor._planning.call import flattened, map_nested
from dtensor._planning.record import record_of
from dtensor._planning.trial import usable_decomposition
from dtensor._torch import READ_DEVICE, DispatchMode, Operator, is_composite, run_composite
from dtensor.parallel._infer.experts import takes_routing
from dtensor.parallel._infer.fakes import Fakes
from dtensor.parallel._infer.graph import ModuleCall, Node, Trace, Value
from dtensor.parallel._infer.values import Values
from dtensor.parallel._tensor.inputs import first_argument

_LIBRARIES = ("contextlib", "torch", "dtensor", "proxy_trace", "subclass_core", "funcol")
_LOOKUP = torch.ops.aten.embedding.default


def users_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The first of `frames` that is the model's own code."""
    for frame, number in frames:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            return f"{frame.f_code.co_filename}:{number}"
    return "a line of PyTorch"


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


@final
class Recorder(DispatchMode):
    def __init__(self, model: nn.Module, fakes: Fakes) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace, self._fakes, self._values = Trace(), fakes, Values(fakes)
        self._now: Any = WeakTensorKeyDictionary()
        self._call = ModuleCall("", model, None)

    def stand_in(self, tensor: Tensor) -> Tensor:
        """The fake of one of the caller's tensors."""
        if (fake := self._fakes.of(tensor)) is not tensor:
            if isinstance(tensor, nn.Parameter):
                self.value_of(fake.requires_grad_(fake.is_floating_point())).parameter = tensor
            else:
                self._values.know(fake, tensor)
        return fake

    def value_of(self, tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        return self._now.get(tensor) or self._new(tensor)

    def _new(self, tensor: Tensor) -> Value:
        value = Value(
            tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype
        )
        self._now[tensor] = value
        return value

    def forward(
        self, name: str, module: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """A module's `forward`. Hooks would do, but some modules take another path if they have
        any. A part that fails is taken to return a tensor like its input.
        """
        outer, given = self._call, args[0] if args else kwargs.get(first_argument(module) or "")
        self.trace.calls.append(call := ModuleCall(name, module, outer if name else None))
        call.input = self.value_of(given) if isinstance(given, Tensor) else None
        call.experts = outer.experts or (call if takes_routing(module, args, kwargs) else None)
        self._call, start = call, len(self.trace.nodes)
        try:
            output = inner(*args, **kwargs)
        except Exception as error:
            if not name or not isinstance(given, Tensor):
                raise
            self.trace.failure = self.trace.failure or error
            line = users_line(reversed(list(traceback.walk_tb(error.__traceback__))))
            call.doubt = f"{name} cannot be traced, for {first_line(error)}, at {line}"
            for node in self.trace.nodes[start:]:
                node.doubt = call.doubt
            output = torch.empty(given.shape, dtype=given.dtype)
        finally:
            self._call = outer
        call.result, call.end = map_nested(self.value_of, output), len(self.trace.nodes)
        return output

    def __torch_dispatch__(
        self,
        op: Operator,
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if op is READ_DEVICE:
            return args[0].fake_device
        args, kwargs = map_nested(self._own, (args, kwargs or {}))
        operands = [x for x in flattened((args, kwargs)) if isinstance(x, Tensor)]
        if op is torch.ops.aten.lift_fresh.default:
            return operands[0]
        if is_composite(op):
            with self:
                return run_composite(op, *args, **kwargs)
        # What a DTensor would take apart, for want of a rule.
        if any(x.requires_grad for x in operands) and (parts := usable_decomposition(op)):
            with self:
                if (results := parts(*args, **kwargs)) is not NotImplemented:
                    return results
        positional, named = map_nested(self.value_of, (args, kwargs))
        results, is_guess = self._values.run(op, args, kwargs)
        if is_guess and self._call.doubt is None:
            name, line = self._call.name or "the model", users_line(traceback.walk_stack(None))
            self._call.doubt = f"the path of {name} depends on values, at {line}"
        self._note(op, positional, named, results)
        return results

    def _own(self, value: Any) -> Any:
        return self.stand_in(value) if isinstance(value, Tensor) else value

    def _note(self, op: Operator, args: Any, kwargs: dict[str, Any], results: Any) -> None:
        call, trace, schema = self._call, self.trace, record_of(op).schema
        operands = [x for x in flattened((args, kwargs)) if isinstance(x, Value)]
        # A branch decides which of a module's own layers run. What its blocks do is not in doubt.
        is_layer = call.parent is not None and next(call.module.children(), None) is None
        doubt = call.doubt or (call.parent.doubt if call.parent and is_layer else None)
        trace.nodes.append(node := Node(len(trace.nodes), op, args, kwargs, operands, call, doubt))
        node.results = map_nested(lambda x: self._new(x) if isinstance(x, Tensor) else x, results)
        node.outputs = [x for x in flattened(node.results) if isinstance(x, Value)]
        parameter = _only_parameter(node)
        for output in node.outputs:
            output.source, output.parameter = node, parameter
            if schema.is_view or schema.is_inplace:
                output.writes = operands[0].writes
        if schema.is_inplace and operands:
            operands[0].writes.append(node)
        # An expert with no token tells nothing of how its weights are used.
        is_idle = record_of(op).is_blank or any(0 in x.shape for x in node.outputs[:1])
        for operand in dict.fromkeys(operands):
            operand.users.append(node)
            if parameter is None and operand.parameter is not None and not is_idle:
                trace.uses.setdefault(id(operand.parameter), []).append(node)


def _only_parameter(node: Node) -> Tensor | None:
    """That of the first operand, if the others are single numbers, or indices into it."""
    if not node.operands or node.op is _LOOKUP or record_of(node.op).is_blank:
        return None
    first, *others = node.operands
    is_alone = all(x is first or not x.shape or not x.dtype.is_floating_point for x in others)
    is_kept = all(x.dtype.is_floating_point for x in node.outputs)
    return first.parameter if is_alone and is_kept else None
