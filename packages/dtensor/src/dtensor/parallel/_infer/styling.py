"""From the placements of parameters to the styles that give them."""

import collections
from collections.abc import Iterable
from typing import Any

from torch import nn

from dtensor._layout.placement import REPLICATE
from dtensor.parallel._infer.graph import ModuleCall, Trace
from dtensor.parallel._infer.pairs import Pairs
from dtensor.parallel._infer.products import Product, Split
from dtensor.parallel._tensor.linear import ColwiseParallel, RowwiseParallel, output_dim
from dtensor.parallel._tensor.parameters import ShardParameters
from dtensor.parallel._tensor.style import ParallelStyle

Styles = dict[nn.Module, ParallelStyle]


def styles_for(model: nn.Module, pairs: Pairs, tables: Iterable[ModuleCall]) -> Styles:
    """A layer's own style where that does the same, since it says less and does more."""
    placed, styles = pairs.placements(), Styles()
    uses = collections.defaultdict(list)
    for product, sharding in pairs.shardings.items():
        split, is_row = sharding.splits[product], product in sharding.rows
        style = _of_layer(product, split, is_row, placed[id(product.parameter)][0])
        uses[id(product.parameter)].append((product.node.call.module, style, is_row))
    ends = set()
    for found in uses.values():
        if all(style is not None for _, style, _ in found):
            styles |= {module: style for module, style, _ in found if style is not None}
        else:
            ends |= {module for module, _, is_row in found if is_row}
    for call in tables:
        is_table = isinstance(call.module, nn.Embedding)
        styles[call.module] = RowwiseParallel() if is_table else ColwiseParallel()
    for module in model.modules():
        named = module.named_parameters(recurse=False)
        own = {name: placed[id(p)] for name, p in named if id(p) in placed}
        if module not in styles and (own or module in ends):
            size = max((size for _, size in own.values()), default=1)
            placements: Any = {
                name: way if size > 1 else way[0] for name, (way, n) in own.items() if n == size
            }
            output = REPLICATE if module in ends else None
            styles[module] = ShardParameters(placements, output_layouts=output, group_size=size)
    return styles


def _of_layer(product: Product, split: Split, is_row: bool, wanted: Any) -> ParallelStyle | None:
    if product.layer is None:
        return None
    dim = output_dim(product.layer.module)
    if {shard.dim for shard in wanted if shard.is_shard()} != {1 - (dim or 0) if is_row else dim}:
        return None
    options: dict[str, Any] = {"unit": split.features.unit, "period": split.features.period}
    options |= {"group_size": split.group_size, "inner_unit": split.inner_unit}
    if split.is_gathered:
        options |= (
            {"gathers_group": True} if split.group_size > 1 else {"output_layouts": REPLICATE}
        )
    return (RowwiseParallel if is_row else ColwiseParallel)(**options)


def with_idle_modules(model: nn.Module, trace: Trace, styles: Styles) -> Styles:
    """A module that did not run lies as one like it that did, as an expert with no token does, or
    a cross-attention. A single layer is like another only within one list.
    """
    called = {x.module for x in trace.calls if x.input is None or 0 not in x.input.shape}
    found = dict(styles)
    pairs = [(parent, child) for parent in model.modules() for child in parent.children()]
    idle = [pair for pair in pairs if called.isdisjoint(pair[1].modules())]
    models = {
        _kind(parent, child): child
        for parent, child in (pairs if idle else ())
        if not styles.keys().isdisjoint(child.modules())
    }
    for parent, child in idle:
        if (like := models.get(_kind(parent, child))) is not None:
            twins = zip(child.modules(), like.modules(), strict=True)
            found = {own: styles[other] for own, other in twins if other in styles} | found
    return found


def _kind(parent: nn.Module, child: nn.Module) -> Any:
    if sum(weight.ndim > 1 for weight in child.parameters()) > 1:
        return structure_of(child)
    return structure_of(child), parent if isinstance(
        parent, nn.ModuleList | nn.ModuleDict
    ) else child


def structure_of(module: nn.Module) -> Any:
    """Equal for modules that take the same styles."""
    shapes = [(name, x.shape) for name, x in module.named_parameters()]
    return (*map(type, module.modules()), *shapes)
