"""Random operators whose own kernels draw, once the ranks' generators are in one state.

Those that are made of a fill have their handlers in `_rng/derived.py`.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor

from dtensor._handlers.outs import run_with_outs
from dtensor._layout.layout import Layout
from dtensor._layout.meshes import common_mesh
from dtensor._moves.moves import move
from dtensor._moves.runs import run_of
from dtensor._planning.call import flattened
from dtensor._planning.declaring import declare
from dtensor._planning.plan import make_plan
from dtensor._planning.record import record_of
from dtensor._planning.schema import describe
from dtensor._rng import derived, multinomial  # noqa: F401
from dtensor._rng.generators import adopt, fresh_seed, reseeded
from dtensor._rng.operators import in_step
from dtensor._runtime.calls import call_of, run
from dtensor._runtime.sharded import Sharded
from dtensor._torch import Operator

aten = torch.ops.aten


def may_draw(op: Operator) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags or "generator" in describe(op).names


for _name in ("dropout_p", "dropout", "training"):
    declare(
        lambda op, name=_name: op.namespace == "aten" and name in describe(op).names, switch=_name
    )


def run_in_step(
    op: Operator, args: Sequence[Any], kwargs: dict[str, Any], runs_whole: bool = False
) -> Any:
    record = record_of(op)
    schema, ordinary = record.schema, run_with_outs if record.schema.outs else run
    if not record.draws(args, kwargs):
        return ordinary(op, args, kwargs)
    items = flattened((args, kwargs))
    tensors = [item for item in items if isinstance(item, Sharded)]
    given = next((item for item in items if isinstance(item, Generator)), None)
    mesh, local = common_mesh([t._layout.mesh for t in tensors]), tensors[0]._local_tensor
    is_divided = record.rule and not (record.draws_whole or schema.outs or local.is_meta)
    shard = _shard_index(op, args, kwargs) if is_divided else None
    with contextlib.ExitStack() as stack:
        results: list[Tensor] = []
        if run_of(local).is_recorded:
            read = [i for i in range(len(args)) if schema.names[i] not in schema.written]
            position = next((i for i in read if isinstance(args[i], Sharded)), None)
            first = local if position is None else args[position]._current()
            copy, results = stack.enter_context(in_step(first, mesh, shard, given))
            if position is not None:
                args = list(args)
                args[position] = Sharded._wrap(copy, args[position]._layout)
        elif (generator := adopt(mesh, given, local)) is not None and shard is not None:
            stack.enter_context(reseeded(generator, fresh_seed(generator) + shard))
        result = ordinary(op, args, kwargs)
        results += [r._local_tensor for r in flattened(result) if isinstance(r, Sharded)]
    runs_whole |= record.is_checked and not schema.written
    is_new = isinstance(result, Sharded) and not schema.outs
    return _split_like(result, tensors[0]) if runs_whole and is_new else result


def _shard_index(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> int | None:
    """Which share this rank has of a fused kernel's work; None if every rank does all of it.

    Such a kernel draws for its local tensors. So shares need different seeds, and replicas one.
    """
    plan = make_plan(call_of(op, args, kwargs))
    mesh = plan.call.mesh
    results = [result for result in flattened(plan.results) if isinstance(result, Layout)]
    divided = [
        mesh_dim
        for mesh_dim, ways in enumerate(mesh.shape)
        if ways > 1 and not all(result.placements[mesh_dim].is_replicate() for result in results)
    ]
    if not divided:
        return None
    index, coordinate = 0, mesh.get_coordinate() or (0,) * mesh.ndim
    for mesh_dim in divided:
        index = index * mesh.shape[mesh_dim] + coordinate[mesh_dim]
    return index


def _split_like(result: Sharded, operand: Sharded) -> Sharded:
    """Each rank keeps only its part of a replicated result, which takes no communication."""
    source, like = result._layout, operand._layout.reduced()
    fits = (source.mesh, source.shape) == (like.mesh, like.shape)
    if not (fits and source.is_replicated and like.splits):
        return result
    target = source.placed(like.placements, like.order)
    return result._wrap(move(result._local_tensor, source, target, copy=True), target)


def run_whole(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """How many numbers an element uses up depends on every earlier one, so these have no rule."""
    return run_in_step(op, args, kwargs, runs_whole=True)


def run_rrelu(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    schema = describe(op)
    if (given := schema.named(args, kwargs))["training"]:
        return run_whole(op, args, kwargs)
    source, slope = given["self"], (given["lower"] + given["upper"]) / 2
    if schema.outs:
        return aten.leaky_relu.out(source, slope, out=given["out"])
    if schema.is_inplace:
        return aten.leaky_relu_.default(source, slope)
    result = aten.leaky_relu.default(source, slope)
    return result if schema.written else (result, given["noise"].clone())


def _multinomial(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not multinomial.is_batch(args[0]):
        return run_in_step(op, args, kwargs)
    given = describe(op).named(args, kwargs)
    return multinomial.sample(args[0], args[1], given["replacement"], given["generator"])


declare(
    [aten.poisson, aten.binomial, aten._standard_gamma, aten._sample_dirichlet], handler=run_whole
)
declare(
    [aten.rrelu_with_noise, aten.rrelu_with_noise_, aten.rrelu_with_noise_functional],
    handler=run_rrelu,
)
declare(aten.multinomial.default, handler=_multinomial)
