"""Reshapes. Both shapes are written as products of common factors, which then pass through."""

import math
from collections.abc import Callable, Sequence
from typing import final

import torch
from torch import Tensor

from dtensor._layout.sizes import is_static, known, simplest
from dtensor._planning.call import Call
from dtensor._planning.declaring import rule
from dtensor._planning.signature import Factor, Signature, Term
from dtensor._rules.dims import along
from dtensor._rules.views import moving

aten = torch.ops.aten


@final
class _Side:
    """One of the two shapes, as it is taken apart from the left."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape, self.dim = [simplest(size) for size in shape], 0
        self.factors: list[list[Factor]] = [[] for _ in shape]
        self.left = self.shape[0] if shape else 1

    @property
    def done(self) -> bool:
        return self.dim == len(self.shape)

    def take(self, factor: Factor, size: int) -> None:
        """Make `factor` the next one of the current dimension."""
        self.factors[self.dim].append(factor)
        self.left = simplest(self.left // size)
        if self.left == 1:
            self.dim += 1
            self.left = 1 if self.done else self.shape[self.dim]

    @property
    def terms(self) -> list[Term]:
        return [tuple(factors) or None for factors in self.factors]


def _divisor_among(first: int, second: int) -> int | None:
    """The one of two sizes that divides the other, with a guard only if neither is known to."""
    for holds in (known, bool):
        for size, other in ((first, second), (second, first)):
            if holds(other % size == 0):
                return size
    return None


def _copy(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor.reshape(shape).clone(memory_format=torch.contiguous_format)


@rule(aten.view, blind_to="all sizes", local_view=Tensor.view, methods=("reshape", "flatten"))
@rule([aten.squeeze, aten.unsqueeze], blind_to="all sizes", local_view=Tensor.view)
@rule(aten._reshape_alias)
@rule(aten._unsafe_view, reshape=Tensor.reshape)
@rule([aten.view_copy.default, aten.squeeze_copy, aten.unsqueeze_copy], reshape=_copy)
def _reshaped(call: Call, reshape: Callable[..., Tensor] = Tensor.view) -> Signature:
    before, after = call["self"].shape, call.results[0].shape
    old, new = _Side(before), _Side(after)
    sizes: dict[Factor, int] = {}
    whole: list[Factor] = []

    def share(size: int, *sides: _Side) -> Factor:
        sizes[factor := len(sizes)] = size
        for side in sides:
            side.take(factor, size)
        return factor

    while not (old.done and new.done) and math.prod(before) != 0:
        if old.left == 1 and not old.done:
            # A dimension of size 1 can be sharded too, so it needs a place in the new shape.
            if not new.done:
                share(1, old, new)
            elif after:
                new.factors[-1].append(share(1, old))
            else:
                whole.append(share(1, old))
        elif new.left == 1:
            whole.append(share(1, new))
        elif (divisor := _divisor_among(old.left, new.left)) is not None:
            share(divisor, old, new)
        else:
            if is_static(old.left, new.left) and (common := math.gcd(old.left, new.left)) > 1:
                share(common, old, new)
            # The rest is mixed, up to where a dimension ends in both shapes.
            taken = {old: 1, new: 1}
            while taken[old] == 1 or taken[old] != taken[new]:
                side = old if taken[old] <= taken[new] else new
                taken[side] *= side.left
                whole.append(share(side.left, side))
    return moving(
        [old.terms],
        [new.terms],
        sizes=sizes,
        whole=whole,
        local=lambda s, x, *_: reshape(x, s.shape),
    )


@rule(aten.view.dtype)
def _view_as_dtype(call: Call) -> Signature:
    tensor = call["self"]
    resized = tensor.dtype.itemsize != call["dtype"].itemsize
    return along(call, [tensor.ndim - 1] if resized else [])
