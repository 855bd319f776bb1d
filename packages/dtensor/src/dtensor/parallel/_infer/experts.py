"""Modules that take tokens with their routing, and how their stacked weights are best split."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dtensor._errors import ShardingError
from dtensor._layout.placement import Shard
from dtensor.parallel._experts.forms import form_of
from dtensor.parallel._experts.stacks import stacks_of
from dtensor.parallel._experts.style import ExpertParallel
from dtensor.parallel._infer.graph import Node, Trace, Value

aten = torch.ops.aten

# Of the fullest rank's share to an even one. Past it, the hidden features divide better.
_MOST_IMBALANCE = 1.15
_KEEPING_APART = (aten.transpose.int, aten._to_copy.default, aten.clone.default)


def takes_routing(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    with contextlib.suppress(ShardingError):
        return form_of(module, args, kwargs) is not None and bool(stacks_of(module))
    return False


def experts_in(trace: Trace) -> list[nn.Module]:
    """The modules that take routing at each of their calls."""
    others = {call.module for call in trace.calls if call.experts is not call}
    return [
        module for module in {call.module: None for call in trace.calls} if module not in others
    ]


def can_split_by_expert(module: nn.Module, trace: Trace) -> bool:
    """Whether it picks an expert before anything else, and has no shared one and no dropout."""
    stacks = stacks_of(module)
    if any(weight.ndim > 1 and name not in stacks for name, weight in module.named_parameters()):
        return False
    if any(isinstance(part, nn.Dropout) and part.p > 0 for part in module.modules()):
        return False
    uses = [(x, node) for x in stacks.values() for node in trace.uses.get(id(x), ())]
    return bool(uses) and all(_picks(stack, node, module) for stack, node in uses)


def is_even(module: nn.Module, ranks: int) -> bool:
    count = len(next(iter(stacks_of(module).values())))
    return math.ceil(count / ranks) * ranks <= _MOST_IMBALANCE * count


def by_hidden_features(module: nn.Module, placed: Mapping[int, Any]) -> ExpertParallel | None:
    """The style for the placements that pairing has found, if they are all the stacks'."""
    stacks = stacks_of(module)
    found = {name: placed[id(p)][0][0] for name, p in module.named_parameters() if id(p) in placed}
    splits = {n: s for n, s in found.items() if n in stacks and isinstance(s, Shard) and s.dim > 0}
    return ExpertParallel(hidden=True, hidden_splits=splits) if splits == found != {} else None


def _picks(stack: Tensor, use: Node, module: nn.Module) -> bool:
    if use.call.experts is None or use.call.experts.module is not module:
        return False
    value: Value = next(x for x in use.operands if x.parameter is stack)
    first = use
    while value.source is not None:
        first = first if value.source.op in _KEEPING_APART else value.source
        value = value.source.operands[0]
    if first.op in (aten.select.int, aten.unbind.int):
        return [*first.args[1:], 0][0] == 0
    if first.op is aten.index.Tensor:
        return first.args[1][0] is not None
    return "grouped_mm" in first.op.__name__
