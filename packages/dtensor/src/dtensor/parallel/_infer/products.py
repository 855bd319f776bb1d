"""The products of weights with other tensors, whichever module makes them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple, final

from torch import Tensor, nn

from dtensor._layout.placement import REPLICATE, Placement, Shard
from dtensor._planning.factors import Axis, factors_of
from dtensor._planning.signature import Factor
from dtensor.parallel._infer.graph import ModuleCall, Node, Trace, Value
from dtensor.parallel._infer.planner import Fit, Planner
from dtensor.parallel._tensor.groups import split_of_units
from dtensor.parallel._tensor.linear import output_dim


class Side(NamedTuple):
    """The features that a product takes, or those that it gives."""

    factor: Factor
    tensor: Value
    dim: int
    weight_dim: int

    @property
    def size(self) -> int:
        return self.tensor.shape[self.dim]


@final
@dataclass(eq=False, frozen=True)
class Product:
    """A matrix product or a convolution. With no `inner` side, a parameter for each feature."""

    node: Node
    weight: Value
    parameter: Tensor
    inner: Side | None
    outer: Side | None

    @property
    def name(self) -> str:
        return self.node.call.name or "the model"

    @property
    def layer(self) -> ModuleCall | None:
        """The call that it is in, if that is of its weight's own layer and acts as a linear one."""
        call = self.node.call
        if weight_of(call.module) is not self.parameter or isinstance(call.module, nn.Embedding):
            return None
        if call.input is None or call.output is None:
            return None
        given, returned = call.input.shape, call.output.shape
        fits = (*given[-1:], *returned[-1:]) == features(call.module) and len(given) == len(
            returned
        )
        return call if fits else None


class Split(NamedTuple):
    """How the features on one side of a product lie, in the terms of `ColwiseParallel`."""

    features: Shard
    group_size: int = 1
    inner_unit: int | None = None
    is_gathered: bool = False
    """Whether the output is then repeated within each group; with no groups, on all ranks."""

    def of_tensor(self, dim: int) -> list[Placement]:
        if self.group_size == 1:
            return [REPLICATE if self.is_gathered else self.features.along(dim)]
        within = split_of_units(self.features, self.group_size, self.inner_unit)
        return [self.features.along(dim), within.along(dim) if type(within) is Shard else within]

    def of_weight(self, dim: int) -> list[Placement]:
        if self.is_gathered:
            return [self.features.along(dim), *[Shard(dim)] * (self.group_size > 1)]
        return self.of_tensor(dim)


def weight_of(layer: nn.Module) -> Tensor | None:
    """The matrix of a linear layer or an embedding, unless that is computed."""
    if output_dim(layer) is None:
        return None
    weight = dict(layer.named_parameters(recurse=False)).get("weight")
    return weight if weight is not None and weight.ndim == 2 else None


def features(layer: nn.Module) -> tuple[int, int]:
    """How many features go in and come out. For an embedding, its rows go in."""
    weight, dim = weight_of(layer), output_dim(layer)
    assert weight is not None, "callers leave out a layer that computes its weight"
    assert dim is not None, "and other modules"
    return weight.size(1 - dim), weight.size(dim)


def products_in(trace: Trace, planner: Planner) -> dict[Node, Product]:
    """In the order of running."""
    nodes = sorted({node for uses in trace.uses.values() for node in uses})
    found = ((node, _product(node, fit)) for node in nodes if (fit := planner.fit(node)))
    return {node: product for node, product in found if product is not None}


def _dims(axes: list[Axis], fit: Fit) -> dict[Factor, int]:
    """The dimension of each factor that ranks could divide."""
    sizes, whole = fit.factors.sizes, fit.factors.whole
    pairs = ((factor, dim) for dim, axis in enumerate(axes) for factor in factors_of(axis))
    return {factor: dim for factor, dim in pairs if sizes[factor] > 1 and factor not in whole}


def _product(node: Node, fit: Fit) -> Product | None:
    dims = [_dims(axes, fit) for axes in fit.factors.inputs]
    # Both factors may be made from parameters, as a table's rows and a layer's weight are.
    for index, weight in reversed(list(enumerate(node.operands))):
        if weight.parameter is None or weight.parameter.ndim < 2:
            continue
        inner = (
            (Side(factor, other, dims[at][factor], dim), dims[at])
            for factor, dim in dims[index].items()
            for at, other in enumerate(node.operands)
            if at != index and factor in fit.summed and factor in dims[at]
            if other.dtype.is_floating_point
        )
        if (found := next(inner, None)) is not None:
            outer = [
                Side(factor, node.outputs[0], dim, dims[index][factor])
                for factor, dim in _dims(fit.factors.outputs[0], fit).items()
                if factor in dims[index] and factor not in found[1]
            ]
            return Product(node, weight, weight.parameter, found[0], outer[-1] if outer else None)
    return None


def scaling(node: Node, fit: Fit) -> Product | None:
    """`node` as a source of features, if it applies a vector of parameters to some."""
    for weight, axes in zip(node.operands, fit.factors.inputs, strict=True):
        if weight.parameter is not None and weight.parameter.shape == (math.prod(weight.shape),):
            outputs = _dims(fit.factors.outputs[0], fit)
            for factor, dim in _dims(axes, fit).items():
                if factor in outputs:
                    side = Side(factor, node.outputs[0], outputs[factor], dim)
                    return Product(node, weight, weight.parameter, None, side)
    return None
