"""The operators between column-parallel layers and the row-parallel ones that they feed."""

import heapq
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, final

import torch
from torch import Tensor, nn
from torch.fx import Node, map_arg

from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import Shard
from dtensor._planning.call import Call, flattened, map_nested
from dtensor._planning.factors import Factors, fit
from dtensor._planning.metadata import Unknown
from dtensor._planning.plan import make_plan
from dtensor._planning.route import communicates
from dtensor._planning.signature import Factor, Signature
from dtensor._torch import Operator
from dtensor.parallel._infer.dealing import splits_for
from dtensor.parallel._infer.graph import LayerCall, Trace, reached
from dtensor.parallel._infer.groups import Groups, follow


class Unshardable(Exception):
    """Its text says why some layers stay whole."""


@final
class Region:
    """All that is computed from the outputs of `columns`, up to the next layers: the `rows`.

    Raises:
        Unshardable: Those outputs cannot be split by feature.
    """

    def __init__(self, trace: Trace, mesh: DeviceMesh, columns: Sequence[LayerCall]) -> None:
        self.trace, self.mesh, self.columns = trace, mesh, list(columns)
        self.rows: list[LayerCall] = []
        self._nodes: list[Node] = []
        self._groups = Groups()
        self._labels: dict[Node, Any] = {}
        self._waiting: list[Node] = []
        for call in columns:
            *batch, features = call.output.meta["val"].shape
            self._reach(call.output, self._groups.new([*[1] * len(batch), features]))
        while self._waiting:
            node = heapq.heappop(self._waiting)
            if node not in self._labels and (labels := self._follow(node)) is not None:
                self._nodes.append(node)
                self._reach(node, labels)
        if not self.rows:
            raise Unshardable("no linear layer follows that could be row-parallel")

    def _reach(self, node: Node, labels: Any) -> None:
        self._labels[node] = labels
        for user in node.users:
            call = self.trace.inside.get(user)
            if call is None and user.op == "call_function":
                heapq.heappush(self._waiting, user)
            elif call is not None and call.output is not node and call not in self.rows:
                if call.input is not node or isinstance(call.layer, nn.Embedding):
                    raise Unshardable(f"{call.name} needs all of its features")
                self.rows.append(call)

    def _follow(self, node: Node) -> Any:
        """The labels of a node's results; None if it reads only a dtype, as `new_zeros` does."""
        if node.target is operator.getitem:
            return self._labels[node.args[0]][node.args[1]]  # type: ignore[index]
        if self._passes_a_row(node):
            raise Unshardable("its output joins the residual stream")
        fitted = self._fitted(node)
        if fitted is not None:
            factors, whole, operands = fitted
            if not operands:
                return None
            results = follow(self._groups, factors, whole, operands)
            if any(self._groups.of(labels).numel() > 1 for labels in operands.values()):
                return results[0] if isinstance(node.meta["val"], Tensor) else results
        raise Unshardable(f"{self.trace.describe(node)} needs all of its output on one rank")

    def _passes_a_row(self, node: Node) -> bool:
        """Whether `node` also reads something that a row has computed."""
        outputs = {row.output for row in self.rows if row.output < node}
        earliest = min(outputs, default=node)
        seen = reached([node], lambda x: (y for y in x.all_input_nodes if y >= earliest))
        return not outputs.isdisjoint(seen)

    def _call(self, node: Node, value: Callable[[Node], Any]) -> Call:
        return Call(node.target, *map_arg((node.args, node.kwargs), value))  # type: ignore[arg-type]

    def _whole(self, node: Node) -> Any:
        """The replicated layout of each of a node's tensors."""
        return map_nested(
            lambda x: Layout.like(x, self.mesh) if isinstance(x, Tensor) else x,
            node.meta.get("val"),
        )

    def _fitted(self, node: Node) -> tuple[Factors, set[Factor], dict[int, Tensor]] | None:
        """The factors of a node's rule, those that it takes communication to divide, and labels."""
        if not isinstance(node.target, Operator):
            return None
        call = self._call(node, self._whole)
        call.results = flattened(self._whole(node))
        sizes = [n for x in (*call.operands, *call.results) for n in getattr(x, "shape", ())]
        if not all(type(size) is int for size in sizes):
            return None
        signature = _signature(call)
        if signature is None or (factors := fit(signature, call)) is None:
            return None
        whole = factors.whole | _talks_along(signature, factors.sizes)
        sources = [slot.get(node.args, node.kwargs) for slot in call.slots]
        labels = {
            index: self._labels[source]
            for index, (slot, source) in enumerate(zip(call.slots, sources, strict=True))
            if source in self._labels
            and (slot.name not in signature.unread or any(factors.inputs[index]))
        }
        return factors, whole, labels

    def splits(self) -> dict[LayerCall, Shard]:
        """How each layer's features are split, such that no operator of the region communicates.

        Raises:
            Unshardable: There is no such split.
        """
        # One mesh dimension splits one tensor dimension: the heads, and not what is in them.
        for labels in flattened(list(self._labels.values())):
            while (
                len(dims := [d for d, n in enumerate(self._groups.of(labels).shape) if n > 1]) > 1
            ):
                self._groups.join_along(labels, dims[-1])
        ends = {row: row.input for row in self.rows} | {c: c.output for c in self.columns}
        features = []
        for call, node in ends.items():
            groups = self._groups.of(self._labels[node])
            if groups.size(-1) == 1:
                raise Unshardable(f"{call.name} needs all of its features on one rank")
            features.append(groups.flatten())
        if (splits := splits_for(features)) is None:
            raise Unshardable("the features that belong together follow no regular pattern")
        found = dict(zip(ends, splits, strict=True))
        self._verify(found)
        return found

    def _verify(self, splits: Mapping[LayerCall, Shard]) -> None:
        """Plan each operator as a DTensor would."""

        def split(node: Node, call: LayerCall) -> Any:
            whole = self._whole(node)
            return whole.placed([splits[call].along(whole.ndim - 1)])

        layouts = {call.output: split(call.output, call) for call in self.columns}
        for node in self._nodes:
            if node.target is operator.getitem:
                layouts[node] = layouts[node.args[0]][node.args[1]]  # type: ignore[index]
                continue
            call = self._call(node, lambda x: layouts[x] if x in layouts else self._whole(x))
            if (results := _results_if_local(call, self._whole(node))) is Unknown:
                raise Unshardable(f"{self.trace.describe(node)} would communicate")
            layouts[node] = results
        for row in self.rows:
            if communicates(layouts[row.input], split(row.input, row)):
                raise Unshardable(f"the input of {row.name} would have to move")


def _draws_elementwise(call: Call) -> bool:
    """Random operators have no rules, since they take a way of their own."""
    shapes = {x.shape for x in (*call.operands, *call.results) if isinstance(x, Layout)}
    is_random = torch.Tag.nondeterministic_seeded in call.op.tags
    return is_random and call.record.rule is None and len(shapes) == 1


def _signature(call: Call) -> Signature | None:
    if _draws_elementwise(call):
        return Signature(["..."] * len(call.operands), ["..."])
    rule = call.record.rule
    signature = None if rule is None else rule(call)
    return signature if isinstance(signature, Signature) else None


def _results_if_local(call: Call, whole: Any) -> Any:
    """The layouts of a call's results, or `Unknown` if it needs the other ranks."""
    call.results = flattened(whole)
    if _draws_elementwise(call):
        return map_nested(lambda result: result.placed(call.operands[0].placements), whole)
    plan = make_plan(call)
    moves = list(zip(call.operands, plan.targets, strict=True))
    if call.schema.is_inplace:
        moves.append((plan.targets[0], call.operands[0]))
    if any(communicates(*move) for move in moves):
        return Unknown
    if plan.signature is not None and _talks_along(plan.signature, plan.splits):
        return Unknown
    if call.schema.is_inplace:
        return call.operands[0]
    return whole if plan.results is Unknown else plan.results


def _talks_along(signature: Signature, factors: Iterable[Factor]) -> set[Factor]:
    """Those of `factors` whose division makes the operator itself communicate."""
    when = signature.when
    return {f for f in factors if signature.communicates and (when is None or f in when)}
