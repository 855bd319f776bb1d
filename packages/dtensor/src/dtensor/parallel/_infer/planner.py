"""What the rules say of a traced operator. A model's blocks ask the same, so answers are kept."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, final

import torch

from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import REPLICATE, Placement, Shard
from dtensor._planning.call import Call, flattened, map_nested
from dtensor._planning.factors import Factors, factors_of, fit
from dtensor._planning.metadata import Unknown
from dtensor._planning.plan import make_plan
from dtensor._planning.route import communicates
from dtensor._planning.signature import Factor, Signature, talks_along
from dtensor.parallel._infer.graph import Node, Value


class Fit(NamedTuple):
    factors: Factors
    """With an entry for each of the node's outputs. An empty one has no dimensions."""
    summed: set[Factor]
    """Those that the first result lacks."""
    talks: set[Factor]
    """Those whose division makes the operator itself communicate."""
    read: list[int]
    """The operands whose elements count."""


class Step(NamedTuple):
    """Where a node's operands are wanted and its outputs lie, if no operand has to be sent."""

    targets: list[Layout]
    outputs: list[Layout]
    talks: bool


@final
class Planner:
    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh = mesh
        self._fits: dict[Any, Fit | None] = {}
        self._steps: dict[Any, Step | None] = {}
        self._whole: dict[Any, Layout] = {}

    def placed(self, value: Value, placements: Sequence[Placement]) -> Layout:
        return self.whole(value).placed(placements)

    def whole(self, value: Value) -> Layout:
        if (found := self._whole.get(key := _form(value))) is None:
            shape, stride, offset, dtype = key
            placements = (REPLICATE,) * self.mesh.ndim
            found = Layout.of(self.mesh, placements, shape, dtype, stride=stride, offset=offset)
            self._whole[key] = found
        return found

    def fit(self, node: Node, is_split: bool = False) -> Fit | None:
        """None if the operator has no rule for this call.

        A norm's rule divides its features only if they are so, which `is_split` supposes.
        """
        if (key := (_key(node), is_split)) not in self._fits:
            first = node.operands[0]
            layouts = {first: self.placed(first, [Shard(len(first.shape) - 1)])} if is_split else {}
            self._fits[key] = _fit(self._call(node, layouts))
        return self._fits[key]

    def step(self, node: Node, layouts: Mapping[Value, Layout]) -> Step | None:
        """The plan that a DTensor would make, if that moves nothing between ranks."""
        if (key := (_key(node), *map(layouts.get, node.operands))) not in self._steps:
            self._steps[key] = _step(self._call(node, layouts))
        return self._steps[key]

    def _call(self, node: Node, layouts: Mapping[Value, Layout]) -> Call:
        def described(item: Any) -> Any:
            return layouts.get(item) or self.whole(item) if isinstance(item, Value) else item

        call = Call(node.op, *map_nested(described, (node.args, node.kwargs)))
        call.results = [self.whole(x) if type(x) is Value else x for x in flattened(node.results)]
        return call


def _form(item: Any) -> Any:
    if type(item) is Value:
        return item.shape, item.stride, item.offset, item.dtype
    return tuple(map(_form, item)) if isinstance(item, list | tuple) else item


def _key(node: Node) -> Any:
    return id(node.op), _form((node.args, tuple(node.kwargs.items()), node.outputs))


def _draws_elementwise(call: Call) -> bool:
    """Random operators have no rules, since they take a way of their own."""
    shapes = {x.shape for x in (*call.operands, *call.results) if isinstance(x, Layout)}
    is_random = torch.Tag.nondeterministic_seeded in call.op.tags
    return is_random and call.record.rule is None and len(shapes) == 1


def _fit(call: Call) -> Fit | None:
    signature: Any = Signature(["..."] * len(call.operands), ["..."])
    if not _draws_elementwise(call):
        signature = call.record.rule and call.record.rule(call)
    if not isinstance(signature, Signature) or (factors := fit(signature, call)) is None:
        return None
    pairs = zip(factors.outputs, call.results, strict=True)
    outputs = [[] if 0 in x.shape else axes for axes, x in pairs if isinstance(x, Layout)]
    factors = dataclasses.replace(factors, outputs=outputs)
    kept = {f for axes in factors.outputs[:1] for axis in axes for f in factors_of(axis)}
    read = [
        index
        for index, slot in enumerate(call.slots)
        if slot.name not in signature.unread or any(factors.inputs[index])
    ]
    return Fit(factors, set(factors.sizes) - kept, _talks_along(signature, factors.sizes), read)


def _step(call: Call) -> Step | None:
    whole = [x for x in call.results if isinstance(x, Layout)]
    if _draws_elementwise(call):
        return Step(call.operands, [x.placed(call.operands[0].placements) for x in whole], False)
    plan = make_plan(call)
    moves = list(zip(call.operands, plan.targets, strict=True))
    if call.schema.is_inplace:
        moves.append((plan.targets[0], call.operands[0]))
    if any(communicates(*move) for move in moves):
        return None
    results = call.operands[0] if call.schema.is_inplace else plan.results
    outputs = whole if results is Unknown else [x for x in flattened(results) if type(x) is Layout]
    talks = plan.signature is not None and bool(_talks_along(plan.signature, plan.splits))
    return Step(plan.targets, outputs, talks)


def _talks_along(signature: Signature, factors: Iterable[Factor]) -> set[Factor]:
    return {factor for factor in factors if talks_along(signature, factor)}
