"""Which features must lie on the same rank, worked out from the sharding rules.

Each output feature of a layer gets a number. A tensor computed from it has *labels*: the number of
the feature behind each element, in a tensor that broadcasts to its shape. Where an operator's rule
keeps a dimension whole, sums over it or pairs two elements, their features join one group. After
an attention, a group is a key head with its queries and values.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import final

import torch
from torch import Tensor

from dtensor._planning.factors import Axis, Factors, factors_of
from dtensor._planning.signature import Factor, Window


@final
class Groups:
    """A union-find whose operations take whole tensors of features."""

    def __init__(self) -> None:
        self._root = torch.arange(0)

    def new(self, shape: Sequence[int]) -> Tensor:
        """Labels of this shape, each in a group of its own."""
        labels = torch.arange(torch.Size(shape).numel()) + len(self._root)
        self._root = torch.cat([self._root, labels])
        return labels.view(*shape)

    def join(self, first: Tensor, second: Tensor) -> None:
        first, second = (labels.flatten() for labels in torch.broadcast_tensors(first, second))
        while not torch.equal(left := self._root[first], right := self._root[second]):
            self._root.scatter_reduce_(0, left.maximum(right), left.minimum(right), "amin")
            while not torch.equal(above := self._root[self._root], self._root):
                self._root = above

    def join_along(self, labels: Tensor, dim: int) -> Tensor:
        """Join the features along `dim`, which then has size 1."""
        if labels.size(dim) > 1:
            self.join(labels, labels.narrow(dim, 0, 1))
        return labels.narrow(dim, 0, 1)

    def of(self, labels: Tensor) -> Tensor:
        """One feature of each element's group, with size 1 along what makes no difference."""
        labels = self._root[labels]
        for dim in range(labels.ndim):
            if labels.size(dim) > 1 and bool((labels == labels.narrow(dim, 0, 1)).all()):
                labels = labels.narrow(dim, 0, 1)
        return labels


@final
class Passage:
    """Labels on their way through an operator, from its operands at these indices."""

    def __init__(self, groups: Groups, factors: Factors, operands: Mapping[int, Tensor]) -> None:
        self._groups, self._factors, self._space = groups, factors, _Space(factors)
        self._parts = [
            (self._space.entered(groups, labels, factors.inputs[index]), factors.inputs[index])
            for index, labels in operands.items()
        ]
        self.varying = {
            factor
            for factor, dim in self._space.dim.items()
            if any(labels.size(dim) > 1 for labels, _ in self._parts)
        }

    def results(self, whole: set[Factor], apart: Collection[Factor]) -> list[Tensor]:
        """Their labels. Features join along `whole` and what a result lacks, but never `apart`."""
        groups, space, parts = self._groups, self._space, self._parts
        windowed = {
            axis.factor
            for labels, axes in parts
            for axis in axes
            if isinstance(axis, Window) and labels.size(space.dim[axis.factor]) > 1
        }
        shape = [max(sizes) for sizes in zip(*(labels.shape for labels, _ in parts), strict=True)]
        for factor in windowed:
            shape[space.dim[factor]] = space.sizes[factor]
        joint = groups.new(shape) if windowed else parts[0][0].expand(shape)
        for labels, axes in parts[0 if windowed else 1 :]:
            if (covered := space.within(joint, axes)).numel():
                groups.join(covered, labels)
        outputs = [
            (axes, {f for x in axes for f in factors_of(x)}) for axes in self._factors.outputs
        ]
        for axes, kept in outputs:
            whole = whole | (set(space.dim) - kept if axes else set())
        for factor in (whole & set(space.dim)).difference(apart):
            joint = groups.join_along(joint, space.dim[factor])
        return [
            space.left(groups, joint, axes)
            if axes and kept.issuperset(apart)
            else joint.new_zeros(())
            for axes, kept in outputs
        ]


@final
class _Space:
    """Labels with one dimension for each factor of an operator."""

    def __init__(self, factors: Factors) -> None:
        axes = itertools.chain(*factors.inputs, *factors.outputs)
        named = dict.fromkeys(factor for axis in axes for factor in factors_of(axis))
        self.dim, self.sizes = {factor: dim for dim, factor in enumerate(named)}, factors.sizes

    def entered(self, groups: Groups, labels: Tensor, axes: Sequence[Axis]) -> Tensor:
        """An operand's labels, in this space."""
        sizes: dict[Factor, int] = {}
        for dim, axis in enumerate(axes):
            if not axis or any(factor in sizes for factor in factors_of(axis)):
                labels = groups.join_along(labels, dim)
            elif isinstance(axis, Window) and labels.size(dim) > 1:
                sizes[axis.factor] = labels.size(dim)
            elif labels.size(dim) > 1:
                sizes |= {factor: self.sizes[factor] for factor in factors_of(axis)}
        dims = [self.dim[factor] for factor in sizes]
        labels = labels.reshape([*sizes.values(), *[1] * (len(self.dim) - len(dims))])
        return groups.of(labels.movedim(list(range(len(dims))), dims))

    def within(self, joint: Tensor, axes: Sequence[Axis]) -> Tensor:
        """The part of `joint` that a tensor with these axes covers."""
        for axis in axes:
            if isinstance(axis, Window) and joint.size(dim := self.dim[axis.factor]) > 1:
                joint = joint.narrow(dim, axis.start, axis.stop - axis.start)
        return joint

    def left(self, groups: Groups, joint: Tensor, axes: Sequence[Axis]) -> Tensor:
        """The labels of a result with these axes."""
        labels = self.within(joint, axes)
        if not labels.numel():
            return labels.new_zeros([1] * len(axes))
        full, shape, order = list(labels.shape), [], []
        for axis in axes:
            dims = [
                self.dim[factor] for factor in factors_of(axis) if self.dim[factor] not in order
            ]
            if len(dims) > 1 and any(full[dim] > 1 for dim in dims):
                for factor in factors_of(axis):
                    full[self.dim[factor]] = self.sizes[factor]
            shape.append(torch.Size(full[dim] for dim in dims).numel())
            order += dims
        for dim in set(range(labels.ndim)) - set(order):
            labels, full[dim] = groups.join_along(labels, dim), 1
            order.append(dim)
        return groups.of(labels.expand(full).permute(order).reshape(shape))
