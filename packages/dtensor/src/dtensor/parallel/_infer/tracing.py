"""Running a model on fake tensors, to get its graph."""

import functools
import traceback
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dtensor._api.substitution import substituted
from dtensor._errors import ShardingError
from dtensor._torch import tree_flatten, tree_unflatten
from dtensor.parallel._infer.fakes import Fakes
from dtensor.parallel._infer.graph import Trace
from dtensor.parallel._infer.recording import Recorder, first_line, users_line
from dtensor.parallel._infer.values import ReadingItems
from proxy_trace import PythonState, TraceError


class UntraceableError(ShardingError, TraceError):
    """The model did not run on tensors without data."""


def trace(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Trace:
    """Run `model` in evaluation mode on fake CPU tensors. It is left as it was."""
    recorder = Recorder(model, fakes := Fakes())
    stand_in = functools.partial(substituted, recorder.stand_in)
    leaves, structure = tree_flatten((tuple(args), dict(kwargs)))
    # With no gradient to compute, some modules call a fused operator, not their layers.
    with warnings.catch_warnings(action="ignore"), torch.enable_grad():
        leaves = list(map(stand_in, leaves))
        recorder.trace.arguments = [recorder.value_of(x) for x in leaves if isinstance(x, Tensor)]
        args, kwargs = tree_unflatten(leaves, structure)
        # The model may write to an argument, such as a key-value cache.
        with PythonState(model, *(x for x in leaves if not isinstance(x, Tensor))) as state:
            state.replace(stand_in)
            for name, part in model.named_modules():
                forward = functools.partial(recorder.forward, name, part, part.forward)
                vars(forward)["__wrapped__"] = part.forward  # Callers may look at its signature.
                # Training may drop whole layers at random.
                vars(part).update(training=False, forward=forward)
            try:
                with fakes.mode, recorder, ReadingItems():
                    model(*args, **kwargs)
            except Exception as error:
                if recorder.trace.failure is None:
                    raise untraceable(model, error) from error
    return recorder.trace


def untraceable(model: nn.Module, error: Exception) -> UntraceableError:
    names = {id(module): name for name, module in model.named_modules()}
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    found = (names.get(id(frame.f_locals.get("self"))) for frame, _ in frames)
    module = next((name for name in found if name is not None), "")
    where = f"its module {module!r}" if module else "its forward"
    return UntraceableError(
        f"infer_plan cannot trace {type(model).__name__}: it stopped in {where}, at "
        f"{users_line(frames)}, with {first_line(error)}\n"
        "The model's weights have no values there. If the example arguments are right, write "
        "the plan by hand: ColwiseParallel for the layers that start each attention or MLP and "
        "RowwiseParallel for the one that ends it, as in\n"
        "    {'blocks.*.up': ColwiseParallel(), 'blocks.*.down': RowwiseParallel()}\n"
        "with unit=<the size of a head> on both in an attention. Or call infer_plan on one block."
    )
