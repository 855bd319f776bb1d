"""Where a call arrives that the compiled interpreter has not run, and which ones have handlers."""

from collections.abc import Sequence
from typing import Any

import torch

from dtensor._handlers import (  # noqa: F401
    attention,
    composites,
    draws,
    encoders,
    foreach,
    geometry,
    iterations,
    layers,
    norms,
    outs,
    values,
)
from dtensor._handlers.own_batches import data_mesh_of, run_beside_batches
from dtensor._layout.launch import get_rank
from dtensor._planning.declaring import declare
from dtensor._planning.record import declared, record_of
from dtensor._planning.schema import describe, overloads
from dtensor._runtime.calls import run
from dtensor._runtime.steps import labelled, step_of
from dtensor._torch import Operator, is_composite, run_composite


def dispatch(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    record = record_of(op)
    way = record.handler or run
    if record.handler and not record.labels_within:
        way = _handle
    data = data_mesh_of((*args, *kwargs.values()) if kwargs else args)
    return (
        way(op, args, kwargs) if data is None else run_beside_batches(way, data, op, args, kwargs)
    )


def _handle(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    record = record_of(op)
    return labelled(step_of(record, args, kwargs), record, record.handler or run, args, kwargs)


def _is_taken_apart(op: Operator) -> bool:
    """Autograd would have done that, had `inference_mode` not skipped it."""
    return is_composite(op) and "rule" not in declared.get(op, ())


def take_apart(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return run_composite(op, *args, **kwargs)


def _seed_gradient(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A backward pass begins with this. To ask for a simulated rank keeps it in that thread."""
    get_rank()
    return run(op, args, kwargs)


declare(torch.ops.aten.ones_like.default, handler=_seed_gradient, labels_within=True)

# Of these, the first that accepts an operator counts.
declare(foreach.takes_lists, handler=foreach.run_over_lists, labels_within=True)
declare(_is_taken_apart, handler=take_apart, labels_within=True)
declare(lambda op: torch.Tag.inplace_view in op.tags, handler=geometry.change_view)
declare(draws.may_draw, is_random=True, handler=draws.run_in_step)
declare(lambda op: bool(describe(op).outs), handler=outs.run_with_outs)

_COPIES = "detach alias clone _to_copy copy_ new_empty_strided"
declare(overloads(_COPIES), keeps_label=True)
