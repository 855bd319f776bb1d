"""Autograd formulas. A gradient is that of the sum of all ranks' losses.

Each formula is made of differentiable operators, and makes the same collectives on every rank.
None holds the rank as a number: the compiler's disk cache gives ranks with the same forward graph
the same backward graph.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from funcol._world.context import find_group

_LINEAR = ("sum", "avg")


def _read_group_rank(like: Tensor, name: str) -> Tensor:
    return like.new_full((), find_group(name).rank, dtype=torch.int64)


_LIBRARY = torch.library.Library("funcol", "DEF")
_LIBRARY.define(
    "group_rank(Tensor like, str group_name) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,)
)
_LIBRARY.impl("group_rank", _read_group_rank, "CompositeExplicitAutograd")
torch.library.register_fake(
    "funcol::group_rank", lambda like, name: like.new_empty((), dtype=torch.int64), lib=_LIBRARY
)


def save_arguments(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Keep the arguments between the tensor and `after`."""
    ctx.arguments = inputs[1:-1]
    ctx.shape = inputs[0].shape


def save_reduction(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.arguments = inputs[1:-1]
    if inputs[1] not in _LINEAR:
        ctx.save_for_backward(inputs[0])


# A formula gets `run(operator_name, *arguments)`, which calls an operator of the forward call's
# back end and waits; then the context, the result's gradient and the forward call's arguments.
Run = Callable[..., Tensor]


def all_reduce(run: Run, ctx: Any, grad: Tensor, reduction: str, group: str) -> Tensor:
    if reduction in _LINEAR:
        return run("all_reduce", grad, reduction, group)
    return _through_reduction(run, ctx, run("all_reduce", grad, "sum", group), reduction, group)


def all_gather_into_tensor(
    run: Run, ctx: Any, grad: Tensor, dim: int, sizes: list[int], group: str
) -> Tensor:
    return run("reduce_scatter_tensor", grad, "sum", dim, sizes, ctx.shape[dim], group)


def reduce_scatter_tensor(
    run: Run,
    ctx: Any,
    grad: Tensor,
    reduction: str,
    dim: int,
    sizes: list[int],
    length: int,
    group: str,
) -> Tensor:
    whole = run("all_gather_into_tensor", grad, dim, sizes, group)
    if reduction in _LINEAR:
        return whole / len(sizes) if reduction == "avg" else whole
    return _through_reduction(run, ctx, whole, reduction, group)


def all_to_all_single(
    run: Run, ctx: Any, grad: Tensor, received: list[int], sent: list[int], group: str
) -> Tensor:
    return run("all_to_all_single", grad, sent, received, group)


def broadcast(run: Run, ctx: Any, grad: Tensor, src: int, group: str) -> Tensor:
    total = run("all_reduce", grad, "sum", group)
    # Fresh zeros would cut this rank out of the collectives of a second backward pass.
    return total.masked_fill(_group_rank(total, group) != src, 0)


def wait_tensor(run: Run, ctx: Any, grad: Tensor) -> Tensor:
    return grad


def _group_rank(like: Tensor, group: str) -> Tensor:
    rank: Tensor = torch.ops.funcol.group_rank.default(like.detach(), group)
    return rank


def _through_reduction(run: Run, ctx: Any, grad: Tensor, reduction: str, name: str) -> Tensor:
    """Turn the gradient of a product, minimum or maximum into that of this rank's part."""
    (own,) = ctx.saved_tensors
    if reduction == "product":
        # Dividing the product by this rank's factor would fail at a zero.
        size = find_group(name).size
        parts = run("all_gather_into_tensor", own.unsqueeze(0), 0, [1] * size, name)
        is_own = torch.arange(size, device=own.device) == _group_rank(grad, name)
        others = parts.masked_fill(is_own.view(size, *[1] * own.ndim), 1)
        return grad * others.prod(0).conj()
    # Ranks that tie share the gradient equally, as the elements of `amax` do.
    own = own.detach()
    holds: Tensor = own == run("all_reduce", own, reduction, name)
    return grad * holds / run("all_reduce", holds.to(torch.int32), "sum", name)
