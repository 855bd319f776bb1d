"""Rules in the form of PyTorch's `register_sharding`: lists of acceptable placements."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, final

from dtensor._errors import ShardingError
from dtensor._layout.checks import checked_placements
from dtensor._layout.layout import Layout
from dtensor._layout.meshes import seen_from
from dtensor._layout.placement import REPLICATE, Placement, Shard, reductions_commute
from dtensor._planning import costs
from dtensor._planning.call import Call


@final
@dataclass(frozen=True)
class Options:
    """What one mesh dimension may do: (the results' placements, the arguments') pairs."""

    pairs: Sequence[tuple[Sequence[Placement | None], Sequence[Any]]]


def choose(options: Options, call: Call) -> list[Layout]:
    """The layouts of the operands, then of the results, that are cheapest to reach."""
    operands = [seen_from(call.mesh, operand) for operand in call.operands]
    tensors = operands + [result for result in call.results if isinstance(result, Layout)]
    rows: list[list[Placement]] = [[REPLICATE] * len(tensors)]
    rows += [_row(pair, call, tensors) for pair in options.pairs]
    chosen: list[list[Placement]] = []
    for mesh_dim in range(call.mesh.ndim):
        allowed = [
            row for row in rows if all(map(reductions_commute, zip(*chosen, row, strict=True)))
        ]
        chosen.append(min(allowed, key=lambda row: _cost(operands, tensors, chosen, row, mesh_dim)))
    return [tensor.placed(column) for tensor, *column in zip(tensors, *chosen, strict=True)]


def _row(pair: Any, call: Call, tensors: list[Layout]) -> list[Placement]:
    outputs, inputs = ([p for p in side if p is not None] for side in pair)
    if len(inputs) != len(call.operands) or len(inputs) + len(outputs) != len(tensors):
        raise ShardingError(
            f"The function given to register_sharding for {call.op} returned {pair!r}. Each pair "
            f"needs placements for {len(tensors) - len(call.operands)} result(s), then for "
            f"{len(call.operands)} tensor argument(s); None stands for any other."
        )
    return [
        checked_placements([placement] * call.mesh.ndim, call.mesh, tensor.ndim)[0]
        for placement, tensor in zip(inputs + outputs, tensors, strict=True)
    ]


def _cost(
    operands: list[Layout],
    tensors: list[Layout],
    chosen: list[list[Placement]],
    row: list[Placement],
    mesh_dim: int,
) -> tuple[bool, float]:
    now = 0.0
    for index, operand in enumerate(operands):
        column = [placements[index] for placements in (*chosen, row)]
        splits = tuple((m, p) for m, p in enumerate(column) if isinstance(p, Shard))
        now += costs.move_cost(operand, mesh_dim, row[index], splits)
    pairs = list(zip(tensors, row, strict=True))[len(operands) :]
    return now > 0, now + sum(costs.later_cost(result, mesh_dim, p) for result, p in pairs)
