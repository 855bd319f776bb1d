"""From the splits of a region's features to placements of its parameters, by the planner."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from dtensor._layout.layout import Layout
from dtensor._layout.placement import REPLICATE, Placement, Shard
from dtensor._planning.route import communicates
from dtensor.parallel._infer.graph import Node, Value
from dtensor.parallel._infer.planner import Planner
from dtensor.parallel._infer.products import Product, Split
from dtensor.parallel._infer.regions import Region, Unshardable

Placements = tuple[Placement, ...]


class Sharding(NamedTuple):
    """A way to shard the products of a region, and the other parameters that it reads."""

    splits: Mapping[Product, Split]
    rows: Sequence[Product]
    placed: Mapping[tuple[Node, int], Placements]
    """For each use of a parameter, by its `id`."""
    region: Region | None = None

    @property
    def columns(self) -> list[Product]:
        return [product for product in self.splits if product not in self.rows]

    @property
    def group_size(self) -> int:
        return max(split.group_size for split in self.splits.values())


def checked(region: Region, splits: Mapping[Product, Split], planner: Planner) -> Sharding:
    """Plan each operator as a DTensor would. Only a norm may communicate."""
    layouts, placed = {}, dict(unchecked(splits, region.rows, planner).placed)
    for column in region.columns:
        side, split = region.side(column), splits[column]
        layouts[side.tensor] = planner.placed(side.tensor, split.of_tensor(side.dim))
        weight = planner.placed(column.weight, split.of_weight(side.weight_dim))
        if (step := planner.step(column.node, {column.weight: weight})) is None:
            raise Unshardable(f"{column.node} would communicate")
        placed = _beside(column.node, step.targets, planner) | placed  # Its bias.
    for node in region.nodes:
        step = planner.step(node, layouts)
        if step is None or (step.talks and node not in region.norms):
            raise Unshardable(f"{node} would communicate")
        for output, layout in zip(node.outputs, step.outputs, strict=True):
            layouts[output] = layout.reduced() if node in region.norms else layout
        placed |= _beside(node, step.targets, planner)
    for row in region.rows:
        side = region.side(row)
        wanted = planner.placed(side.tensor, splits[row].of_tensor(side.dim))
        if communicates(layouts[side.tensor], wanted):
            raise Unshardable(f"the input of {row.name} would have to move")
    return Sharding(splits, region.rows, placed, region)


def unchecked(splits: Mapping[Product, Split], rows: list[Product], planner: Planner) -> Sharding:
    """Place only the weights. After a gather, nothing is left that could have to communicate."""
    placed = {}
    for product, split in splits.items():
        side = product.inner if product in rows else product.outer
        assert side is not None, "a region has found features on that side"
        found = _at_its_source(product.weight, split.of_weight(side.weight_dim), planner)
        if found is None:
            raise Unshardable(f"{product.name} computes its weight in a way that no split follows")
        placed[product.node, id(product.parameter)] = found
    return Sharding(splits, rows, placed)


def _beside(
    node: Node, targets: Sequence[Layout], planner: Planner
) -> dict[tuple[Node, int], Placements]:
    """The parameters of which each rank would use a part. Whole, their gradients take a gather."""
    found = (
        (operand, _at_its_source(operand, target.reduced().placements, planner))
        for operand, target in zip(node.operands, targets, strict=True)
        if operand.parameter is not None and target.splits
    )
    return {(node, id(x.parameter)): placements for x, placements in found if placements}


def _at_its_source(
    value: Value, wanted: Sequence[Placement], planner: Planner
) -> Placements | None:
    """The placements of the parameter that `value` is made from, under which it lies as wanted."""
    chain = [value]
    while (source := chain[0].source) is not None:
        chain.insert(0, source.operands[0])
    for placements in _guesses(chain[0].shape, value.shape, wanted):
        layout: Layout | None = planner.placed(chain[0], placements)
        for made in chain[1:]:
            assert made.source is not None, "only the parameter has none"
            step = layout and planner.step(made.source, {made.source.operands[0]: layout})
            layout = step and step.outputs[made.source.outputs.index(made)]
        if layout is not None and layout is planner.placed(value, wanted):
            return placements
    return None


def _guesses(
    shape: Sequence[int], made: Sequence[int], wanted: Sequence[Placement]
) -> Iterator[Placements]:
    """The same split of a dimension as long; or of one that a view has cut, or joined to others."""
    splits = [(mesh_dim, p) for mesh_dim, p in enumerate(wanted) if isinstance(p, Shard)]
    length = made[splits[0][1].dim]
    run = sum(period for period, _ in splits[0][1].sections(length))

    def spelled(dim: int, times: int, over: int) -> Placements | None:
        found: list[Placement] = [REPLICATE] * len(wanted)
        for mesh_dim, shard in splits:
            scaled = [(p * times, u * times) for p, u in shard.sections(length)]
            if any(size % over for section in scaled for size in section):
                return None
            sections = tuple((p // over, u // over) for p, u in scaled)
            (period, unit), *others = sections
            is_single = period == shape[dim] and not others
            found[mesh_dim] = (
                Shard(dim, unit=unit) if is_single else Shard.of_sections(dim, sections)
            )
        return tuple(found)

    guesses = [spelled(dim, 1, 1) for dim, size in enumerate(shape) if size == length]
    for dim, size in enumerate(shape):
        if size != length and size % run == 0:
            guesses += [spelled(dim, 1, 1), spelled(dim, size // run, 1)]
        elif 1 < size < run and run % size == 0:
            guesses.append(spelled(dim, 1, run // size))
    return filter(None, guesses)
