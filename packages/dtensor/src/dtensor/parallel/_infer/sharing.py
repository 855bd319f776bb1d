"""Ranks that share features: a key head, where there are too few, or a layer's whole output."""

import collections
import contextlib
import math
from collections.abc import Iterator

from dtensor._layout.placement import Shard
from dtensor.parallel._infer.graph import Node, Value, reached
from dtensor.parallel._infer.pairs import Pairs
from dtensor.parallel._infer.placing import Sharding, checked, unchecked
from dtensor.parallel._infer.planner import Planner
from dtensor.parallel._infer.products import Product, Split, scaling
from dtensor.parallel._infer.regions import Region, Unshardable
from dtensor.parallel._tensor.groups import in_groups

# A layer alone repays a gather if it has this many bytes, and its like this share of the model's.
_LONE_BYTES, _LONE_SHARE = 2**20, 0.03
_GATHERED = Split(Shard(-1), is_gathered=True)


class _Planners(dict[int, Planner]):
    """By group size."""

    def __missing__(self, size: int) -> Planner:
        return self.setdefault(size, Planner(in_groups(self[1].mesh, size)))


def share(pairs: Pairs, total_bytes: int) -> None:
    planners = _Planners({1: pairs.model.planner})
    for sharding in {id(each): each for each in pairs.shardings.values()}.values():
        for region, splits, size in _in_groups(sharding, planners[1].mesh.size()):
            with contextlib.suppress(Unshardable):
                pairs.add(checked(region, splits, planners[size]))
                break
    for column in pairs.entangled:
        if pairs.is_free(column) and column.layer is not None:
            with contextlib.suppress(Unshardable):
                _gather_for_a_row(pairs, column, planners)
    lone: dict[tuple[int, ...], list[Product]] = collections.defaultdict(list)
    for product in filter(pairs.is_free, pairs.model.products.values()):
        if product.layer and product.outer and product.parameter.nbytes >= _LONE_BYTES:
            lone[product.parameter.shape] += [] if product.node.doubt else [product]
    for products in lone.values():
        sizes = {id(product.parameter): product.parameter.nbytes for product in products}
        for product in products if sum(sizes.values()) >= _LONE_SHARE * total_bytes else ():
            with contextlib.suppress(Unshardable):
                pairs.add(unchecked({product: _GATHERED}, [], planners[1]))
    pairs.drop_conflicts()


def _head_size(row: Product) -> int:
    """The last dimension of what was flattened to give the row its input."""
    assert row.inner is not None, "a row has an input"
    value, size = row.inner.tensor, row.inner.size
    while value.shape[-1:] == (size,) and value.source is not None:
        like = (x for x in value.source.operands if math.prod(x.shape) == math.prod(value.shape))
        if (earlier := next(like, None)) is None:
            break
        value = earlier
    return value.shape[-1] if size % value.shape[-1] == 0 else size


def _in_groups(
    sharding: Sharding, ranks: int
) -> Iterator[tuple[Region, dict[Product, Split], int]]:
    """Ways to give each key head to several ranks, if that leaves each rank fewer query heads."""
    row, region = sharding.rows[0], sharding.region
    shard = sharding.splits[row].features
    if region is None or len(sharding.rows) > 1 or shard.period or type(shard.unit) is not int:
        return
    width, head = region.side(row).size, _head_size(row)
    keys, queries = width // shard.unit, shard.unit // head
    if keys >= ranks or shard.unit % head or not all(x.layer for x in sharding.splits):
        return
    sizes = [size for size in range(1, ranks + 1) if ranks % size == 0]
    size = min(sizes, key=lambda n: math.ceil(keys / (ranks // n)) * math.ceil(queries / n))
    for is_fused in (False, True) if size > 1 else ():
        splits = {row: Split(shard, size, head)}
        for column in region.columns:
            own = sharding.splits[column].features
            if region.side(column).size < width:
                splits[column] = Split(own, size)
            elif is_fused or type(own.unit) is not int or own.unit % queries:
                splits[column] = Split(own, size, is_gathered=True)
            else:
                splits[column] = Split(own, size, own.unit // queries)
        yield region, splits, size


def _gather_for_a_row(pairs: Pairs, column: Product, planners: _Planners) -> None:
    """Gather a fused layer's output, and divide the heads again as soon as something can."""
    model, ranks = pairs.model, planners[1].mesh.size()
    assert column.outer is not None, "a region has followed its features"

    def onward(value: Value) -> Iterator[Value]:
        nodes = (node for node in value.users if node not in model.products)
        return (x for node in nodes for x in node.outputs if x in model.feeding)

    nodes: list[Node] = sorted({n for x in reached([column.outer.tensor], onward) for n in x.users})
    rows = [model.products[node] for node in nodes if node in model.products]
    if len(rows) != 1 or not pairs.is_free(row := rows[0]) or row.node.doubt or not row.inner:
        return
    fits = ((node, model.planner.fit(node)) for node in nodes if node is not row.node)
    for source in filter(None, (scaling(node, fit) for node, fit in fits if fit)):
        with contextlib.suppress(Unshardable):
            pairs.add(pairs.solved([source], may_reduce=True))
            pairs.add(unchecked({column: _GATHERED}, [], planners[1]))
            return
    # With no parameter for each head, it is for attention to divide the queries within one group.
    if row.layer is not None and (head := _head_size(row)) < row.inner.size:
        splits = {
            column: Split(Shard(-1, unit=column.outer.size), ranks, is_gathered=True),
            row: Split(Shard(-1, unit=row.inner.size), ranks, head),
        }
        pairs.add(unchecked(splits, rows, planners[ranks]))
