"""Pairing column-parallel products with the row-parallel ones that follow them."""

import collections
import contextlib
from collections.abc import Iterable, Sequence
from typing import final

from dtensor.parallel._infer.graph import Node
from dtensor.parallel._infer.placing import Placements, Sharding, checked
from dtensor.parallel._infer.products import Product, Split
from dtensor.parallel._infer.regions import Entangled, Model, Region, Unshardable
from dtensor.parallel._tensor.linear import output_dim

# A pair that is this much narrower inside, as a low-rank adapter is, does not repay its all-reduce.
_NARROWEST = 8
# Nor does one that needs another for a norm, and widens so much. It is latent, or gives scores.
_NARROWEST_WITH_NORM = 2


@final
class Pairs:
    """Goes through the products in order. One is a row if earlier ones can feed it; else a column.

    Attributes:
        shardings: That of each paired product.
        reasons: Why the others are not paired, by the `id` of their parameters.
        entangled: The columns that fail only because some of their features are needed by all.
        closed: The `id` of each parameter that is not to be paired.
    """

    def __init__(self, model: Model, closed: Iterable[int]) -> None:
        self.model, self.closed = model, set(closed)
        self.shardings: dict[Product, Sharding] = {}
        self.reasons: dict[int, str] = {}
        self.entangled: dict[Product, None] = {}
        self._dropped: set[Product] = set()  # Their first reason is the better one.

    def find(self, may_reduce: bool) -> None:
        """Pair what is left. See `Region` for `may_reduce`."""
        feeders: dict[Product, dict[Product, list[Product]]] = collections.defaultdict(dict)
        for product in self.model.products.values():
            if product not in self.shardings or self._is_row(product):
                self._pair(feeders[product], may_reduce)
            if self.is_free(product):
                try:
                    rows = self._region([product], may_reduce).rows
                except Unshardable as error:
                    self._explain(product, error)
                    if may_reduce:
                        self._join_a_neighbour(product)
                    continue
                for row in rows:
                    feeders[row][product] = rows
        self.drop_conflicts()

    def is_free(self, product: Product) -> bool:
        return product not in self.shardings and id(product.parameter) not in self.closed

    def add(self, sharding: Sharding) -> None:
        self.shardings |= dict.fromkeys(sharding.splits, sharding)

    def _is_row(self, product: Product) -> bool:
        return product in self.shardings and product in self.shardings[product].rows

    def _explain(self, product: Product, error: Unshardable) -> None:
        if product not in self._dropped:
            self.reasons[id(product.parameter)] = str(error)
        if isinstance(error, Entangled):
            self.entangled[product] = None

    def _region(self, columns: Sequence[Product], may_reduce: bool) -> Region:
        for column in columns:
            self._check(column, "it")
        region = Region(self.model, columns, may_reduce)
        for row in region.rows:
            self._check(row, f"the next layer, {row.name},")
            if not (self.is_free(row) or self._is_row(row)):
                raise Unshardable(f"the next layer, {row.name}, cannot be row-parallel too")
        least = _NARROWEST_WITH_NORM if region.norms else _NARROWEST
        if all(r.outer and least * region.side(r).size < r.outer.size for r in region.rows):
            raise Unshardable("it is too narrow to repay an all-reduce")
        return region

    def _check(self, product: Product, subject: str) -> None:
        if product.node.doubt is not None:
            raise Unshardable(product.node.doubt)
        if any(use not in self.model.products for use in self._uses(product)):
            raise Unshardable(f"{subject} has a weight that is also read outside its forward")

    def _uses(self, product: Product) -> list[Node]:
        return self.model.trace.uses[id(product.parameter)] if product.inner else []

    def solved(self, columns: Sequence[Product], may_reduce: bool) -> Sharding:
        region = self._region(columns, may_reduce)
        splits = {product: Split(shard) for product, shard in region.splits().items()}
        return checked(region, splits, self.model.planner)

    def _pair(self, feeders: dict[Product, list[Product]], may_reduce: bool) -> None:
        """Shard all `feeders` together, or else as many as go together, the widest first."""
        if not (new := [column for column in feeders if column not in self.shardings]):
            return
        near = [each for c, rows in feeders.items() if not self._is_row(c) for each in (c, *rows)]
        earlier = (self.shardings[each] for each in near if each in self.shardings)
        kept = list({c: None for each in earlier for c in each.columns})
        try:
            self.add(self.solved([*kept, *new], may_reduce))
        except Unshardable:
            for column in sorted(new, key=lambda c: -c.outer.size if c.outer else 0):
                try:
                    self.add(self.solved([*kept, column], may_reduce))
                    kept.append(column)
                except Unshardable as error:
                    self._explain(column, error)

    def _join_a_neighbour(self, product: Product) -> None:
        """Its output may reach a row only by a write, into a tensor that another column shapes."""
        caller = product.node.call.parent
        for other, sharding in self.shardings.items():
            if other.node.call.parent is caller and not self._is_row(other):
                with contextlib.suppress(Unshardable):
                    joined = self.solved([*sharding.columns, product], may_reduce=True)
                    if set(joined.rows) == set(sharding.rows):
                        self.add(joined)
                return

    def placements(self) -> dict[int, tuple[Placements, int]]:
        """With its group size, for each parameter that all its uses want to lie in one way."""
        wanted = {
            use: (placements, sharding.group_size)
            for sharding in {id(each): each for each in self.shardings.values()}.values()
            for use, placements in sharding.placed.items()
        }
        found = {
            key: {wanted.get((node, key)) for node in uses if self.model.matters(node)}
            for key, uses in self.model.trace.uses.items()
        }
        return {key: way for key, ways in found.items() if len(ways) == 1 and (way := ways.pop())}

    def drop_conflicts(self) -> None:
        """A weight has one placement, however often and by however many layers it is used."""
        while True:
            placed = self.placements()
            if not (torn := [p for p in self.shardings if id(p.parameter) not in placed]):
                return
            self.closed.update(id(product.parameter) for product in torn)
            for first in torn:
                sharding = self.shardings.get(first)
                for product in sharding.splits if sharding else ():
                    self.reasons[id(product.parameter)] = self._conflict(first, product)
                    self.shardings.pop(product, None)
                    self._dropped.add(product)

    def _conflict(self, torn: Product, product: Product) -> str:
        is_inside = [output_dim(use.call.module) is not None for use in self._uses(torn)]
        if all(is_inside) or not any(is_inside):
            return f"the uses of {torn.name}'s weight need different splits"
        subject = "it" if torn is product else f"its partner, {torn.name},"
        return f"{subject} has a weight that is also read outside its forward"
