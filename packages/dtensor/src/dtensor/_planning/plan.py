"""From a call to its plan. Every rank derives the same one, from global metadata alone."""

from dataclasses import dataclass, field, replace
from typing import Any, final

from dtensor._layout.groups import members_dim
from dtensor._layout.layout import Layout
from dtensor._layout.strides import expanded_dims
from dtensor._planning.call import Call, flattened, map_nested
from dtensor._planning.declaring import Rule
from dtensor._planning.factors import fit
from dtensor._planning.metadata import Unknown, infer
from dtensor._planning.options import Options, choose
from dtensor._planning.projection import FactorSplits
from dtensor._planning.search import Search
from dtensor._planning.signature import Factor, Signature
from dtensor._planning.terms import in_float32, rounds_terms


@final
@dataclass(eq=False)
class Plan:
    """Where a call's operands must lie, and where its results then do."""

    call: Call
    targets: list[Layout]
    results: Any = Unknown
    """The results, nested as the operator returns them. If `Unknown`, they are replicated."""
    signature: Signature | None = None
    """None where the operator runs on whole tensors."""
    sizes: dict[Factor, int] = field(default_factory=dict)
    splits: FactorSplits = field(default_factory=dict)
    wide: "Plan | None" = None
    """The same work in float32, which runs instead. Its results are reduced, and then rounded."""

    @property
    def is_last_resort(self) -> bool:
        """Whether operands are gathered for want of a rule."""
        return self.signature is None and not _is_replicated(self.call)


def make_plan(call: Call) -> Plan:
    """The plan that the operator's rule gives, or else the one that runs it on whole tensors."""
    rule = call.record.rule
    whole = Plan(call, [operand.replicated(call.mesh) for operand in call.operands])
    # A view's strides and offset follow from its global base, whatever the local tensor's are.
    is_view, is_replicated = call.schema.is_view, _is_replicated(call)
    may_spread = not is_view and members_dim(call.mesh) is not None
    if not is_view and (
        rule is None or (is_replicated and not may_spread) or _writes_to_repeats(call)
    ):
        return whole
    results = infer(call)
    if is_view:
        whole.results = results
    if rule is None or results is Unknown:
        return whole
    if is_replicated and not may_spread and call.symbols():
        return whole  # A rule could only add guards.
    call.results = flattened(results)
    signature = rule(call)
    if isinstance(signature, Options):
        return whole if is_replicated and may_spread else _from_options(call, signature, results)
    if signature is None or (factors := fit(signature, call)) is None:
        return whole

    search = Search(call, signature, factors)
    choice = search.run()
    if is_replicated and may_spread and not choice.factor_splits:
        return whole
    targets = [choice.applied(index, operand) for index, operand in enumerate(search.operands)]
    for index in search.unread:
        # It moves only if the operator would otherwise see the wrong local shape.
        here = search.operands[index]
        if here.splits == targets[index].splits or not any(factors.inputs[index]):
            targets[index] = call.operands[index]
    placed = (
        choice.applied(index, result) if isinstance(result, Layout) else result
        for index, result in enumerate(call.results, len(targets))
    )
    results = map_nested(lambda _: next(placed), results)
    plan = Plan(call, targets, results, signature, factors.sizes, choice.factor_splits)
    return _widened(plan, rule) if rounds_terms(call, flattened(results)) else plan


def _widened(plan: Plan, rule: Rule) -> Plan:
    call = Call(plan.call.op, *map_nested(in_float32, (plan.call.args, plan.call.kwargs)))
    call.results, targets, terms = map_nested(
        in_float32, (plan.call.results, plan.targets, plan.results)
    )
    signature = rule(call)  # Its local function may depend on the dtypes.
    assert isinstance(signature, Signature), "a rule that takes half precision takes float32"
    wide = Plan(call, targets, terms, signature, plan.sizes, plan.splits)
    if call.schema.is_inplace:
        return replace(plan, wide=wide)
    totals = map_nested(lambda x: x.reduced() if isinstance(x, Layout) else x, plan.results)
    return replace(plan, wide=wide, results=totals)


def _from_options(call: Call, options: Options, results: Any) -> Plan:
    layouts = iter(choose(options, call))
    targets = [next(layouts) for _ in call.operands]
    results = map_nested(lambda item: next(layouts) if isinstance(item, Layout) else item, results)
    return Plan(call, targets, results, Signature(()))


def _writes_to_repeats(call: Call) -> bool:
    """Most operators refuse an expanded output, but only a rank that sees the repeats can tell."""
    return any(
        slot.name in call.schema.written and expanded_dims(operand.shape, operand.stride)
        for slot, operand in zip(call.slots, call.operands, strict=True)
    )


def _is_replicated(call: Call) -> bool:
    return all(operand.is_replicated for operand in call.operands)
