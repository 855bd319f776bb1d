"""Which way each random operator goes."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor

from dtensor._layout.layout import Layout
from dtensor._layout.meshes import common_mesh
from dtensor._moves.moves import move
from dtensor._moves.runs import run_of
from dtensor._planning.call import flattened
from dtensor._planning.plan import make_plan
from dtensor._planning.record import Handler, record_of
from dtensor._planning.schema import describe
from dtensor._rng import multinomial
from dtensor._rng.calls import draws, switch_of
from dtensor._rng.derived import DERIVED, Arguments
from dtensor._rng.generators import (
    adopt,
    fresh_seed,
    reseeded,
)
from dtensor._rng.operators import in_step
from dtensor._runtime.calls import call_of
from dtensor._runtime.sharded import Sharded
from dtensor._torch import Operator, schema_of

aten = torch.ops.aten

# How many numbers these use up depends on every earlier element, so they run whole.
_SEQUENTIAL = (
    *(aten.poisson, aten.binomial, aten._standard_gamma, aten._sample_dirichlet),
    aten.rrelu_with_noise,
)


@functools.cache
def handler_for(op: Operator, ordinary: Handler) -> Handler:
    """The handler of the random operator `op`. `ordinary` is the one it would otherwise have."""
    schema, switch = describe(op), switch_of(op)
    is_rrelu = op.name().startswith("aten::rrelu_with_noise")

    def run(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        is_off = switch is not None and not draws(op, args, kwargs)
        if is_off and not is_rrelu:
            return ordinary(op, args, kwargs)
        given = schema.defaults | dict(zip(schema.names, args, strict=False)) | kwargs
        if is_off:
            return _rrelu_in_evaluation(op, given)
        items = flattened((args, kwargs))
        tensors = [item for item in items if isinstance(item, Sharded)]
        generator = next((item for item in items if isinstance(item, Generator)), None)
        if op in DERIVED:
            return DERIVED[op](tensors[0], generator, given)
        if op is aten.multinomial.default and multinomial.is_batch(args[0]):
            return multinomial.sample(args[0], args[1], given["replacement"], generator)
        mesh, local = common_mesh([t._layout.mesh for t in tensors]), tensors[0]._local_tensor
        shard = None if schema.outs or local.is_meta else _shard_index(op, args, kwargs)
        with contextlib.ExitStack() as stack:
            results: list[Tensor] = []
            if run_of(local).is_recorded:
                position = _read_operand(op, args)
                first = local if position is None else args[position]._current()
                copy, results = stack.enter_context(in_step(first, mesh, shard, generator))
                if position is not None:
                    args = list(args)
                    args[position] = Sharded._wrap(copy, args[position]._layout)
            elif (generator := adopt(mesh, generator, local)) and shard is not None:
                stack.enter_context(reseeded(generator, fresh_seed(generator) + shard))
            result = ordinary(op, args, kwargs)
            results += [r._local_tensor for r in flattened(result) if isinstance(r, Sharded)]
        ran_whole = op.overloadpacket in _SEQUENTIAL or (
            record_of(op).is_checked and not schema.written
        )
        if ran_whole and isinstance(result, Sharded) and not schema.outs:
            return _split_like(result, tensors[0])
        return result

    return run


def _rrelu_in_evaluation(op: Operator, given: Arguments) -> Any:
    source, slope = given["self"], (given["lower"] + given["upper"]) / 2
    if "out" in given:
        return aten.leaky_relu.out(source, slope, out=given["out"])
    if describe(op).is_inplace:
        return aten.leaky_relu_.default(source, slope)
    result = aten.leaky_relu.default(source, slope)
    return result if describe(op).written else (result, given["noise"].clone())


def _shard_index(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> int | None:
    """Which share this rank has of a fused kernel's work; None if every rank does all of it.

    Such a kernel draws for its local tensors. So shares need different seeds, and replicas one.
    Attention's rule widens its share to the whole call instead.
    """
    if record_of(op).rule is None or op.name().startswith("aten::_scaled_dot_product"):
        return None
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


def _read_operand(op: Operator, args: Sequence[Any]) -> int | None:
    """The position of the first DTensor that `op` only reads."""
    for position, (arg, declared) in enumerate(zip(args, schema_of(op).arguments, strict=False)):
        if isinstance(arg, Sharded) and declared.alias_info is None:
            return position
    return None


def _split_like(result: Sharded, operand: Sharded) -> Sharded:
    """Each rank keeps only its part of a replicated result, which takes no communication."""
    source, like = result._layout, operand._layout.reduced()
    fits = (source.mesh, source.shape) == (like.mesh, like.shape)
    if not (fits and source.is_replicated and like.splits):
        return result
    target = source.placed(like.placements, like.order)
    return result._wrap(move(result._local_tensor, source, target, copy=True), target)
