"""Calls with `out=`: compute the result as usual, then write it where the output lies."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dtensor._planning.call import flattened, map_nested
from dtensor._planning.route import communicates
from dtensor._planning.schema import describe, functional_variant
from dtensor._runtime.moves import move
from dtensor._runtime.oversight import Notice, announce
from dtensor._runtime.sharded import Sharded
from dtensor._torch import Operator


def run_with_outs(
    cls: type[Sharded], op: Operator, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    schema, variant = describe(op), functional_variant(op)
    given = [kwargs[name] for name in schema.outs]
    options = {name: value for name, value in kwargs.items() if name not in schema.outs}
    outs, results = flattened(given), None
    # An output's dtype can decide the dtype of the computation, or be refused.
    if variant is not None and not _may_convert(op, args, outs):
        results = flattened(variant(*args, **options))
        if [r.dtype for r in results] != [out.dtype for out in outs]:
            results = None
    if results is None:
        results = _run_whole(op, args, kwargs)
    for out, result in zip(outs, results, strict=True):
        _write(out, result)
    return None if not schema.returned else given[0] if len(given) == 1 else tuple(given)


def _may_convert(op: Operator, args: Sequence[Any], outs: list[Tensor]) -> bool:
    """Whether a trial of the functional variant could go wrong, or draw random numbers twice."""
    dtypes = [arg.dtype for arg in flattened(args) if isinstance(arg, Tensor)]
    return torch.Tag.nondeterministic_seeded in op.tags and outs[0].dtype not in dtypes[:1]


def _run_whole(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    schema = describe(op)
    inputs = (args, {name: value for name, value in kwargs.items() if name not in schema.outs})
    layouts = [arg._layout for arg in flattened(inputs) if isinstance(arg, Sharded)]
    if sent := [(x, x.replicated()) for x in layouts if communicates(x, x.replicated())]:
        announce(Notice(str(op), sent, is_last_resort=True))

    def whole(arg: Any) -> Any:
        if not isinstance(arg, Sharded):
            return arg
        return move(arg._current(), arg._layout, arg._layout.replicated())

    whole_args, whole_kwargs = map_nested(whole, inputs)
    blanks = map_nested(
        lambda out: torch.empty(out.shape, dtype=out.dtype, device=out.device),
        {name: kwargs[name] for name in schema.outs},
    )
    op(*whole_args, **whole_kwargs, **blanks)
    for name, given, changed in zip(schema.names, args, whole_args, strict=False):
        if isinstance(given, Sharded) and name in schema.written:
            given.copy_(changed)
    return flattened(blanks)


def _write(out: Tensor, result: Tensor) -> None:
    if out.shape != result.shape:
        if isinstance(out, Sharded) and isinstance(result, Sharded) and out.numel() == 0:
            out._become(result)
            return
        out.resize_(result.shape)
    out.copy_(result)
