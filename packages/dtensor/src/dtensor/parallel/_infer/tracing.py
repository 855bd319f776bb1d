"""A model's graph on fake tensors, with the calls of the layers that a style can shard."""

import copy
import functools
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, final

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from dtensor._errors import ShardingError
from dtensor._planning.trial import usable_decomposition
from dtensor._runtime.recorded import LIBRARY
from dtensor._torch import Operator, decomposed_operators, tree_flatten, tree_unflatten
from dtensor.parallel._edges import first_argument
from dtensor.parallel._infer.fakes import faked
from dtensor.parallel._linear import output_dim
from proxy_trace import TraceError, make_fx

LIBRARY.define("mark(Tensor tensor, int layer, bool is_output) -> ()")
torch.library.register_fake("dtensor::mark", lambda *_: None, lib=LIBRARY)
_MARK = torch.ops.dtensor.mark.default
_GROUPED_MM = torch.ops.aten._grouped_mm.default
_LIBRARIES = ("contextlib", "torch", "dtensor", "proxy_trace", "subclass_core", "funcol")


class UntraceableError(ShardingError, TraceError):
    """The model did not run on tensors without data."""


class LayerCall(NamedTuple):
    name: str
    layer: nn.Module
    input: Node
    output: Node


@final
class Trace:
    """The nodes of a graph, and which of them are inside a layer.

    Attributes:
        position: The place of each node in the order of running.
        calls: The layers' calls in that order, if they took one tensor and returned one.
        inside: For each node that a layer ran, that layer's call.
        arguments: The nodes of the example's tensors.
        read_elsewhere: The `id` of each parameter that is read outside such a call.
    """

    def __init__(
        self, graph: Graph, layers: Sequence[tuple[str, nn.Module]], weights: Sequence[Tensor]
    ) -> None:
        self.position = {node: index for index, node in enumerate(graph.nodes)}
        self.nodes: list[Node] = list(self.position)
        self.calls: list[LayerCall] = []
        self.inside: dict[Node, LayerCall] = {}
        entered: dict[int, Node] = {}
        for mark in graph.find_nodes(op="call_function", target=_MARK):
            tensor, number, is_output = mark.args
            if not is_output:
                entered[number] = mark
            elif (start := entered.pop(number, None)) is not None:
                name, layer = layers[number]
                self.calls.append(call := LayerCall(name, layer, start.all_input_nodes[0], tensor))
                run = self.nodes[self.position[start] : self.position[mark] + 1]
                self.inside |= dict.fromkeys(run, call)
        inputs = graph.find_nodes(op="placeholder")
        self.arguments: list[Node] = inputs[len(weights) :]
        self.read_elsewhere = {
            id(weight)
            for weight, node in zip(weights, inputs, strict=False)
            if any(user not in self.inside for user in node.users)
        }

    def describe(self, node: Node) -> str:
        """An operator, and the module that ran it."""
        name = getattr(node.target, "overloadpacket", node.target)
        path, _ = list(node.meta["nn_module_stack"].values())[-1]
        return f"{name} in {path.removeprefix('model').removeprefix('.') or 'the model'}"


def trace(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Trace:
    """Run `model` in evaluation mode on fake CPU tensors. It is left as it was."""
    layers = [(name, m) for name, m in model.named_modules() if output_dim(m) is not None]
    weights = list(model.parameters())
    leaves, structure = tree_flatten((tuple(args), dict(kwargs)))
    places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    try:
        with faked(model) as fakes, warnings.catch_warnings(action="ignore"):
            for part in model.modules():
                part.training = False  # Training may drop whole layers at random.
            for number, (_, layer) in enumerate(layers):
                keyword = first_argument(layer)
                layer.forward = functools.partial(_marked, number, layer.forward, keyword)
            # The model may write to an argument, such as a key-value cache.
            leaves = [fakes.of(x) if isinstance(x, Tensor) else _copied(x) for x in leaves]

            def run(stand_ins: list[Tensor], tensors: list[Tensor]) -> Any:
                fakes.replace(weights, stand_ins)
                filled = dict(enumerate(leaves)) | dict(zip(places, tensors, strict=True))
                positional, named = tree_unflatten(list(filled.values()), structure)
                result = model(*positional, **named)
                return [leaf for leaf in tree_flatten(result)[0] if isinstance(leaf, Tensor)]

            tracer = make_fx(
                _Caller(model, run), _decompositions(), "fake", record_module_stack=True
            )
            # With no gradient to compute, some modules call a fused operator, not their layers.
            with torch.enable_grad():
                stand_ins = [fakes.of(w).requires_grad_(w.is_floating_point()) for w in weights]
                module = tracer(stand_ins, [leaves[index] for index in places])
    except Exception as error:
        raise _untraceable(model, error) from error
    return Trace(module.graph, layers, weights)


@final
class _Caller(nn.Module):
    """Lets the tracer name the modules of `model`."""

    def __init__(self, model: nn.Module, run: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.forward = model, run


def _copied(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except Exception:
        return value


def _marked(number: int, forward: Any, keyword: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A layer's `forward`. Hooks would do, but some modules take another path if they have any."""
    if isinstance(given := args[0] if args else kwargs.get(keyword), Tensor):
        _MARK(given, number, False)
    if isinstance(output := forward(*args, **kwargs), Tensor):
        _MARK(output, number, True)
    return output


def _decompositions() -> dict[Operator, Callable[..., Any]]:
    """What a DTensor would take apart, for want of a rule."""
    found = {op: usable_decomposition(op) for op in decomposed_operators()}
    found[_GROUPED_MM] = _grouped_in_bfloat16
    return {op: parts for op, parts in found.items() if parts is not None}


def _grouped_in_bfloat16(left: Tensor, right: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Mixtures of experts use this operator, whose fake kernel takes no other dtype."""
    if left.dtype == torch.bfloat16:
        return NotImplemented
    return _GROUPED_MM(left.bfloat16(), right.bfloat16(), *args, **kwargs).to(left.dtype)


def _untraceable(model: nn.Module, error: Exception) -> UntraceableError:
    names = {id(module): name for name, module in model.named_modules()}
    module, line = "", ""
    # The tracer rewords some errors, and only the first has the model's frames.
    errors: list[BaseException] = [error]
    while (earlier := errors[-1].__cause__ or errors[-1].__context__) and earlier not in errors:
        errors.append(earlier)
    for frame, number in (step for e in errors for step in traceback.walk_tb(e.__traceback__)):
        module = names.get(id(frame.f_locals.get("self")), module)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            line = f", at {frame.f_code.co_filename}:{number}"
    where = f"its module {module!r}" if module else "its forward"
    return UntraceableError(
        f"infer_plan cannot trace {type(model).__name__}: it stopped in {where}{line}, with "
        f"{type(error).__name__}: {error}\n"
        "The model runs on tensors that have no values. If the example arguments are right, write "
        "the plan by hand: ColwiseParallel for the layers that start each attention or MLP and "
        "RowwiseParallel for the one that ends it, as in\n"
        "    {'blocks.*.up': ColwiseParallel(), 'blocks.*.down': RowwiseParallel()}\n"
        "with unit=<the size of a head> on both in an attention. Or call infer_plan on one block."
    )
