"""Running a model on fake tensors, to get its graph."""

import functools
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, final

import torch
from torch import Tensor, nn

from dtensor._api.substitution import substituted
from dtensor._errors import ShardingError
from dtensor._planning.trial import usable_decomposition
from dtensor._torch import Operator, decomposed_operators, tree_flatten, tree_unflatten
from dtensor.parallel._infer.fakes import Fakes
from dtensor.parallel._infer.graph import MARK, Trace
from dtensor.parallel._infer.positions import KnownPositions
from dtensor.parallel._tensor.inputs import first_argument
from dtensor.parallel._tensor.linear import output_dim
from proxy_trace import PythonState, TraceError, make_fx

_GROUPED_MM = torch.ops.aten._grouped_mm.default
_LIBRARIES = ("contextlib", "torch", "dtensor", "proxy_trace", "subclass_core", "funcol")


class UntraceableError(ShardingError, TraceError):
    """The model did not run on tensors without data."""


def trace(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Trace:
    """Run `model` in evaluation mode on fake CPU tensors. It is left as it was."""
    layers = [(name, m) for name, m in model.named_modules() if output_dim(m) is not None]
    weights = list(model.parameters())
    leaves, structure = tree_flatten((tuple(args), dict(kwargs)))
    places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    fakes = Fakes()

    def run(stand_ins: list[Tensor], tensors: list[Tensor]) -> Any:
        fakes.assign(weights, stand_ins)
        filled = dict(enumerate(leaves)) | dict(zip(places, tensors, strict=True))
        positional, named = tree_unflatten(list(filled.values()), structure)
        others = [leaf for leaf in leaves if not isinstance(leaf, Tensor)]
        # Inside the trace, so that what the model stores does not become an output of the graph.
        with PythonState(model, *others) as state, KnownPositions():
            state.replace(functools.partial(substituted, fakes.in_place_of))
            for part in model.modules():
                part.training = False  # Training may drop whole layers at random.
            for number, (_, layer) in enumerate(layers):
                keyword = first_argument(layer)
                layer.forward = functools.partial(_marked, number, layer.forward, keyword)
            result = model(*positional, **named)
            return [leaf for leaf in tree_flatten(result)[0] if isinstance(leaf, Tensor)]

    try:
        # With no gradient to compute, some modules call a fused operator, not their layers.
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            # The model may write to an argument, such as a key-value cache.
            leaves = [fakes.of(x) if isinstance(x, Tensor) else fakes.copied(x) for x in leaves]
            stand_ins = [fakes.of(w).requires_grad_(w.is_floating_point()) for w in weights]
            options: dict[str, Any] = {"record_module_stack": True, "follow_state": False}
            tracer = make_fx(_Caller(model, run), _decompositions(), "fake", **options)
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


def _marked(number: int, forward: Any, keyword: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A layer's `forward`. Hooks would do, but some modules take another path if they have any."""
    if isinstance(given := args[0] if args else kwargs.get(keyword), Tensor):
        MARK(given, number, False)
    if isinstance(output := forward(*args, **kwargs), Tensor):
        MARK(output, number, True)
    return output


def _decompositions() -> dict[Operator, Callable[..., Any]]:
    found = {op: functools.partial(_taken_apart, op) for op in decomposed_operators()}
    return {**found, _GROUPED_MM: _grouped_in_bfloat16}


def _taken_apart(op: Operator, /, *args: Any, **kwargs: Any) -> Any:
    """What a DTensor would take apart, for want of a rule."""
    parts = usable_decomposition(op)
    return NotImplemented if parts is None else parts(*args, **kwargs)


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
    cause = str(error).strip().partition("\n")[0]  # The tracer goes on to name its own options.
    return UntraceableError(
        f"infer_plan cannot trace {type(model).__name__}: it stopped in {where}{line}, with "
        f"{type(error).__name__}: {cause}\n"
        "The model runs on tensors that have no values. If the example arguments are right, write "
        "the plan by hand: ColwiseParallel for the layers that start each attention or MLP and "
        "RowwiseParallel for the one that ends it, as in\n"
        "    {'blocks.*.up': ColwiseParallel(), 'blocks.*.down': RowwiseParallel()}\n"
        "with unit=<the size of a head> on both in an attention. Or call infer_plan on one block."
    )
