"""Edges in autograd's graph that carry no gradient, and only make a backward pass go there.

A rank that has not used a tensor must still take part in the collectives of its gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from subclass_core import skip_dynamo


def anchored(tensors: Sequence[Tensor], anchors: Sequence[Tensor]) -> Any:
    """Aliases of `tensors`, whose backward pass also visits the `anchors`."""
    return _Join.apply(len(tensors), *tensors, *anchors)


class _Join(torch.autograd.Function):
    apply: ClassVar[Callable[..., Any]]

    @staticmethod
    @skip_dynamo
    def forward(ctx: Any, count: int, *tensors: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.anchors = len(tensors) - count
        # As a view, autograd would refuse a write to it.
        return tuple(tensor.detach() for tensor in tensors[:count])

    @staticmethod
    @skip_dynamo
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, *grads, *[None] * ctx.anchors
