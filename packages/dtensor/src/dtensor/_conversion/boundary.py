"""The differentiable ways into a DTensor, out of one, and from one layout to another.

A gradient is a global tensor, right in any layout. Each backward pass moves it to where the
forward pass's input lay, apart from pending reductions: a sum's terms all get the whole gradient.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_exporting

from dtensor._caches import cached
from dtensor._conversion import recorded
from dtensor._conversion.data_mesh import dims_within
from dtensor._layout.launch import get_rank
from dtensor._layout.layout import Layout
from dtensor._layout.placement import REPLICATE, Partial, Placement, Shard
from dtensor._moves.moves import Move, move, mover
from dtensor._runtime.sharded import Sharded, replicated_layout
from subclass_core import skip_dynamo


class _Function(torch.autograd.Function):
    apply: ClassVar[Callable[..., Any]]  # PyTorch leaves it without annotations.


def from_local(
    cls: type[Sharded],
    local: Tensor,
    layout: Layout,
    grad_placements: Sequence[Placement] | None = None,
) -> Any:
    if is_exporting() and recorded.is_wanted():
        return recorded.from_local(local, layout, grad_placements)
    if not (local.requires_grad and torch.is_grad_enabled()):
        return sharing(cls, local, layout)
    for placement in layout.placements:
        if isinstance(placement, Partial) and placement.reduce_op not in ("sum", "avg"):
            return _from_nonlinear_terms(cls, local, layout, placement.reduce_op)
    return _FromLocal.apply(local, cls, layout, grad_placements)


def sharing(cls: type[Sharded], local: Tensor, layout: Layout) -> Sharded:
    """A leaf in the memory of `local`, which the program keeps."""
    tensor = cls._wrap(local.detach(), layout)
    tensor._is_exposed = True
    return tensor


def to_local(tensor: Sharded, grad_placements: Sequence[Placement] | None = None) -> Any:
    if is_exporting() and recorded.is_wanted():
        return recorded.to_local(tensor, tensor._layout, grad_placements, False)
    if tensor.requires_grad and torch.is_grad_enabled():
        local = _ToLocal.apply(tensor, tensor._layout, grad_placements, False)
    else:
        local = tensor._current().detach()
    tensor._expose(local)
    return local


def copy_to_local(
    tensor: Sharded, target: Layout, grad_placements: Sequence[Placement] | None = None
) -> Any:
    """The caller's part under `target`, in memory of its own."""
    if is_exporting() and recorded.is_wanted():
        return recorded.to_local(tensor, target, grad_placements, True)
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return move(tensor._current(), tensor._layout, target, copy=True)
    return _ToLocal.apply(tensor, target, grad_placements, True)


def redistribute(tensor: Sharded, target: Layout) -> Any:
    if is_exporting() and recorded.is_wanted():
        return recorded.redistribute(tensor, target, None)
    if target is tensor._layout:
        return tensor
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return _moved(tensor, target)
    return _Redistribute.apply(tensor, target, None)


def redistribute_as(tensor: Sharded, target: Layout, backward_dtype: torch.dtype) -> Any:
    """`redistribute`, sending values in the dtype of `target` and their gradient in another."""
    if is_exporting() and recorded.is_wanted():
        return recorded.redistribute(tensor, target, backward_dtype)
    return _Redistribute.apply(tensor, target, backward_dtype)


def as_sharded(cls: type[Sharded], tensor: Tensor, like: Layout) -> Any:
    """`tensor`, which counts as replicated on the mesh of `like` if it is plain."""
    if isinstance(tensor, Sharded):
        return tensor
    tensor = tensor.resolve_conj().resolve_neg()
    return from_local(cls, tensor, replicated_layout(tensor, like.mesh))


def is_moved(tensor: Sharded) -> bool:
    """Whether `tensor` comes straight from a differentiable `redistribute`."""
    return hasattr(tensor.grad_fn, "backward_dtype")


def _moved(tensor: Sharded, target: Layout) -> Sharded:
    copy, layout = _copying(tensor._layout, target, get_rank())
    result = tensor._wrap(copy(tensor._current()), layout)
    if tensor._data_mesh is not None:
        result._data_mesh = tensor._data_mesh
    return result


@cached
def _copying(source: Layout, target: Layout, rank: int) -> tuple[Move, Layout]:
    return mover(source, target, rank, True), target.dense()


def placed_for(layout: Layout, grad: Sharded) -> Layout:
    """Where `grad`, the gradient of a tensor that lies as `layout`, is moved to."""
    home = layout.reduced()
    return grad._layout.placed(home.placements, home.order, home.mesh)


def _as_sums(placements: Sequence[Placement]) -> list[Placement]:
    return [Partial() if p.is_partial() else p for p in placements]


def _averaged_over(layout: Layout) -> int:
    pairs = zip(layout.mesh.shape, layout.placements, strict=True)
    return math.prod(ways for ways, placement in pairs if placement.is_partial("avg"))


class _Redistribute(_Function):
    @staticmethod
    @skip_dynamo
    def forward(ctx: Any, tensor: Any, target: Layout, backward_dtype: torch.dtype | None) -> Any:
        ctx.cls, ctx.source, ctx.target = type(tensor), tensor._layout, target
        ctx.backward_dtype = backward_dtype
        return _moved(tensor if tensor.dtype == target.dtype else tensor.to(target.dtype), target)

    @staticmethod
    @skip_dynamo
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        sharded = as_sharded(ctx.cls, grad, ctx.target)
        if ctx.backward_dtype is not None:
            sharded = sharded.to(ctx.backward_dtype)
        return redistribute(sharded, placed_for(ctx.source, sharded)), None, None


class _FromLocal(_Function):
    @staticmethod
    @skip_dynamo
    def forward(
        ctx: Any,
        local: Tensor,
        cls: type[Sharded],
        layout: Layout,
        grad_placements: Sequence[Placement] | None,
    ) -> Tensor:
        ctx.cls, ctx.layout, ctx.shape = cls, layout, local.shape
        ctx.grad_placements = grad_placements
        return sharing(cls, local, layout)

    @staticmethod
    @skip_dynamo
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        sharded = as_sharded(ctx.cls, grad, ctx.layout)
        # Each term's own second derivative is a term of the whole one.
        terms = _as_sums(ctx.layout.placements)
        target, scale = placed_for(ctx.layout, sharded), 1
        if ctx.grad_placements is not None:
            # Whereas the terms of a sum of gradients all get the whole second derivative.
            pairs = zip(terms, ctx.grad_placements, strict=True)
            terms = [REPLICATE if wanted.is_partial() else p for p, wanted in pairs]
            scale = _averaged_over(target.placed(ctx.grad_placements))
            target = target.placed(_as_sums(ctx.grad_placements), ctx.layout.order)
        if target is sharded._layout:
            local = to_local(sharded, terms)
        else:
            local = copy_to_local(sharded, target, terms)
        if ctx.layout.mesh.get_coordinate() is None:
            return local.new_zeros(ctx.shape), None, None, None
        ways = _averaged_over(ctx.layout)
        return local if ways == scale else local / (ways / scale), None, None, None


class _ToLocal(_Function):
    @staticmethod
    @skip_dynamo
    def forward(
        ctx: Any,
        tensor: Sharded,
        target: Layout,
        grad_placements: Sequence[Placement] | None,
        copy: bool,
    ) -> Tensor:
        ctx.cls, ctx.source, ctx.target = type(tensor), tensor._layout, target
        ctx.grad_placements, ctx.copy, ctx.data_mesh = grad_placements, copy, tensor._data_mesh
        if copy:
            return move(tensor._current(), tensor._layout, target, copy=True).detach()
        # As a view, autograd refuses to write to it, which would bypass the DTensor's history.
        local = tensor._current()
        return local.view_as(local)

    @staticmethod
    @skip_dynamo
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        target: Layout = ctx.target
        if isinstance(grad, Sharded):  # The local tensor went on to meet a DTensor.
            grad = copy_to_local(grad, grad._layout.replicated())
        if ctx.grad_placements is None and (ways := _averaged_over(target)) > 1:
            grad = grad * ways
        placements = list(ctx.grad_placements or target.reduced().placements)
        if ctx.grad_placements is None and ctx.data_mesh is not None:
            # Each rank's copy of a fully sharded parameter may have met a batch of its own.
            for m in dims_within(target.mesh, ctx.data_mesh, get_rank()):
                if target.placements[m].is_replicate():
                    placements[m], grad = Partial(), grad / target.mesh.shape[m]
        layout = Layout.of(target.mesh, placements, target.shape, grad.dtype, order=target.order)
        terms = _second_derivative_of_terms(target, layout) if grad.requires_grad else None
        sharded = from_local(ctx.cls, grad.resolve_conj().resolve_neg(), layout, terms)
        if ctx.copy:
            sharded = redistribute(sharded, placed_for(ctx.source, sharded))
        if ctx.data_mesh is not None:
            sharded._data_mesh = ctx.data_mesh
        return sharded, None, None, None


def _second_derivative_of_terms(tensor: Layout, grad: Layout) -> list[Placement] | None:
    """Terms of a sum share one gradient, and each gets only a term of that one's gradient."""
    pairs = zip(tensor.placements, grad.placements, strict=True)
    shared = [(p.is_partial("sum") or p.is_partial("avg")) and g.is_replicate() for p, g in pairs]
    if not any(shared):
        return None
    others = grad.reduced().placements
    return [Partial() if term else other for term, other in zip(shared, others, strict=True)]


def _from_nonlinear_terms(cls: type[Sharded], local: Tensor, layout: Layout, reduction: str) -> Any:
    """The terms of a product, minimum or maximum. Their gradients depend on one another."""
    pending = [m for m, placement in enumerate(layout.placements) if placement.is_partial()]
    placements = [
        Shard(0) if p.is_partial() else p.along(p.dim + 1) if isinstance(p, Shard) else p
        for p in layout.placements
    ]
    count = math.prod(layout.mesh.shape[m] for m in pending)
    stacked = Layout.of(
        layout.mesh, placements, (count, *layout.shape), layout.dtype, order=layout.order
    )
    terms = from_local(cls, local.unsqueeze(0), stacked)
    reduce: Any = {"product": torch.prod, "min": torch.amin, "max": torch.amax}[reduction]
    return with_history_of(reduce(terms, 0), sharing(cls, local, layout))


def with_history_of(tensor: Tensor, value: Tensor) -> Tensor:
    """`value`, another representation of `tensor`, whose gradient goes to `tensor`."""
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return value
    result: Tensor = _WithHistory.apply(tensor, [value])
    return result


class _WithHistory(_Function):
    @staticmethod
    @skip_dynamo
    def forward(ctx: Any, tensor: Tensor, value: list[Tensor]) -> Tensor:
        return value[0]  # In a list, so that autograd does not take the result for an input's view.

    @staticmethod
    @skip_dynamo
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return grad, None
