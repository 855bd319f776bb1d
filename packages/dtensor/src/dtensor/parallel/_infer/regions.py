"""The operators between column-parallel products and the row-parallel ones that they feed."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import final

import torch
from torch import Tensor

from dtensor._layout.placement import Shard
from dtensor._planning.record import record_of
from dtensor._planning.signature import Factor
from dtensor.parallel._infer.dealing import splits_for
from dtensor.parallel._infer.graph import Node, Trace, Value, before, reached
from dtensor.parallel._infer.groups import Groups, Passage
from dtensor.parallel._infer.planner import Fit, Planner
from dtensor.parallel._infer.products import Product, Side, products_in

# A statistic of fewer features is not small beside them.
_SHORTEST_NORM = 16
_NO_ROW = "no linear layer follows that could be row-parallel"


class Unshardable(Exception):
    """Its text says why some weights stay whole."""


class Entangled(Unshardable):
    """Some features of a fused weight are needed by all the others, as one key head is."""


@final
@dataclass(frozen=True)
class Model:
    """A trace, with what all its regions ask of it."""

    trace: Trace
    planner: Planner
    products: Mapping[Node, Product]
    feeding: set[Value]
    """All that leads to a product. How other tensors lie, such as outputs, does not matter."""

    @staticmethod
    def of(trace: Trace, planner: Planner) -> "Model":
        products = products_in(trace, planner)
        inputs = (product.inner.tensor for product in products.values() if product.inner)
        return Model(trace, planner, products, reached(inputs, before))

    def matters(self, node: Node) -> bool:
        return node in self.products or not self.feeding.isdisjoint(node.outputs)


@final
class Region:
    """All that is computed from the outputs of `columns`, up to the next products: the `rows`.

    Args:
        may_reduce: Allow small all-reduces on the way: those of a norm across the features, and
            that of one narrowing row whose result comes back, as a state-space mixer's does.

    Raises:
        Unshardable: Those outputs cannot be split by feature.
    """

    def __init__(self, model: Model, columns: Sequence[Product], may_reduce: bool) -> None:
        self.model, self.columns, self._may_reduce = model, list(columns), may_reduce
        self.rows: list[Product] = []
        self.nodes: list[Node] = []
        self.norms: set[Node] = set()
        self._groups = Groups()
        self._labels: dict[Value, Tensor] = {}
        self._waiting: list[Node] = []
        # Up to the node numbered `_scanned`: the rows that each tensor is computed from.
        self._from_rows: dict[Value, set[Product]] = {}
        self._scanned, self._returning = 0, set[Product]()
        for _, tensor, dim, _ in map(self.side, columns):
            shape = [size if at == dim else 1 for at, size in enumerate(tensor.shape)]
            self._reach(tensor, self._groups.new(shape))
        latest = None
        while self._waiting:
            if (node := heapq.heappop(self._waiting)) is not latest:
                self._follow(latest := node)
        if not self.rows:
            raise Unshardable(_NO_ROW)

    def side(self, product: Product) -> Side:
        """That whose features are split."""
        if (side := product.outer if product in self.columns else product.inner) is None:
            raise Unshardable("it has a single output feature")
        return side

    def _reach(self, value: Value, labels: Tensor) -> None:
        self._labels[value] = labels
        for user in value.users:
            heapq.heappush(self._waiting, user)

    def _follow(self, node: Node) -> None:
        self._check_for_residuals(node)
        if self._is_exit(node):
            return
        if node.call.experts is not self.columns[0].node.call.experts:
            raise Unshardable(f"its output goes to or from the experts, at {node}")
        needs_all = f"{node} needs all of its output on one rank"
        if (fit := self.model.planner.fit(node, self._may_be_norm(node))) is None:
            raise Unshardable(needs_all)
        tensors = {i: node.operands[i] for i in fit.read if node.operands[i] in self._labels}
        if not tensors:  # It reads only a dtype, as `new_zeros` does.
            return
        labels = {index: self._labels[tensor] for index, tensor in tensors.items()}
        passage = Passage(self._groups, fit.factors, labels)
        product = self.model.products.get(node)
        if product in self.columns:
            raise Unshardable(f"{node.call.name} would be both column- and row-parallel")
        if product and product.inner and passage.varying == {product.inner.factor}:
            self.rows.append(product)
            self._scanned = self._scanned or node.number
            return
        is_norm = self._may_reduce and _is_norm(fit, passage.varying, len(tensors))
        results = passage.results(fit.factors.whole | fit.talks, passage.varying if is_norm else ())
        if all(self._groups.of(each).numel() == 1 for each in labels.values()):
            raise (Entangled if len(set(tensors.values())) > 1 else Unshardable)(needs_all)
        self.nodes.append(node)
        self.norms.update([node] if is_norm else [])
        for output, each in zip(node.outputs, results, strict=True):
            if 0 not in output.shape and (not is_norm or each.numel() > 1):
                self._reach(output, each)

    def _may_be_norm(self, node: Node) -> bool:
        if not self._may_reduce or (labels := self._labels.get(node.operands[0])) is None:
            return False
        groups = self._groups.of(labels)
        return groups.shape[-1:] == (groups.numel(),)

    def _is_exit(self, node: Node) -> bool:
        """Whether no product needs what it gives, or it only fills a plain tensor, as a cache."""
        if record_of(node.op).schema.is_inplace and node.operands[0] not in self._labels:
            return not node.outputs[0].users
        return not self.model.matters(node)

    def _check_for_residuals(self, node: Node) -> None:
        """Refuse a node that also reads something that a row has computed."""
        if not self.rows:
            return
        rows = {row.node: {row} for row in self.rows}
        for each in self.model.trace.nodes[self._scanned : node.number]:
            if found := rows.get(each, set()).union(*self._rows_of(each)):
                self._from_rows |= dict.fromkeys(each.outputs, found)
        self._scanned = max(self._scanned, node.number)
        self._returning.update(*self._rows_of(node))
        if len(self._returning) > self._may_reduce or not all(map(_narrows, self._returning)):
            raise Unshardable("its output joins the residual stream")

    def _rows_of(self, node: Node) -> list[set[Product]]:
        return [self._from_rows[x] for x in node.operands if x in self._from_rows]

    def splits(self) -> dict[Product, Shard]:
        """How each product's features are split, such that each group of them lies on one rank.

        Raises:
            Unshardable: There is no such split.
        """
        # One mesh dimension splits one tensor dimension: the heads, and not what is in them.
        for labels in self._labels.values():
            while (
                len(dims := [d for d, n in enumerate(self._groups.of(labels).shape) if n > 1]) > 1
            ):
                self._groups.join_along(labels, dims[-1])
        features = {}
        for product in (*self.rows, *self.columns):
            side = self.side(product)
            groups = self._groups.of(self._labels[side.tensor])
            if groups.size(side.dim) == 1:
                raise Entangled(f"{product.name} needs all of its features on one rank")
            features[product] = groups.flatten()
        fed = torch.cat([features[row] for row in self.rows])
        if not all(torch.isin(features[column], fed).any() for column in self.columns):
            raise Unshardable(_NO_ROW)
        if (splits := splits_for(list(features.values()))) is None:
            raise Unshardable("the features that belong together follow no regular pattern")
        return dict(zip(features, splits, strict=True))


def _narrows(row: Product) -> bool:
    return row.inner is not None and (row.outer is None or row.outer.size < row.inner.size)


def _is_norm(fit: Fit, varying: set[Factor], operands: int) -> bool:
    """Whether the operator would join all features, only to get a statistic of them."""
    reduced = fit.talks | (fit.summed if operands == 1 == len(fit.read) else set())
    is_long = any(fit.factors.sizes[factor] >= _SHORTEST_NORM for factor in varying)
    return is_long and varying <= reduced - fit.factors.whole
