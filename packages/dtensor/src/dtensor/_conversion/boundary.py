"""The differentiable ways into a DTensor, out of one, and from one layout to another.

A gradient is a global tensor, right in any layout. Each backward pass moves it to where the
forward pass's input lay, apart from pending reductions: a sum's terms all get the whole gradient.
"""

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_exporting

from dtensor._caches import cached
from dtensor._conversion import recorded
from dtensor._conversion.data_mesh import dims_within
from dtensor._conversion.transforms import LinearMap, innermost, layout_of
from dtensor._errors import ShardingError
from dtensor._layout.launch import get_rank
from dtensor._layout.layout import Layout
from dtensor._layout.placement import REPLICATE, Partial, Placement, Replicate, Shard
from dtensor._moves.control import Control
from dtensor._moves.moves import Move, mover
from dtensor._moves.runs import run_of
from dtensor._runtime.claims import claim_replicas, sending
from dtensor._runtime.labels import label_of, relabel
from dtensor._runtime.sharded import Sharded, replicated_layout
from dtensor._torch import bare_apply, is_differentiated, is_transformed
from funcol._internals import ANONYMOUS, GRADIENT, derive
from subclass_core import skip_dynamo

_Placements = Sequence[Placement] | None

_NONLINEAR: dict[str, Any] = {"product": torch.prod, "min": torch.amin, "max": torch.amax}


def from_local(local: Tensor, layout: Layout, grad_placements: _Placements = None) -> Any:
    if is_exporting() and recorded.is_wanted():
        return recorded.from_local(local, layout, grad_placements)
    if not is_differentiated(local):
        return sharing(local, layout)
    for placement in layout.placements:
        if isinstance(placement, Partial) and placement.reduce_op in _NONLINEAR:
            return _from_nonlinear_terms(local, layout, placement.reduce_op)
    return _FromLocal.run(local, layout, grad_placements)


def sharing(local: Tensor, layout: Layout) -> Any:
    """A leaf in the memory of `local`, which the program keeps."""
    tensor = Sharded._wrap(local.detach(), layout)
    tensor._is_exposed = True
    if Replicate in map(type, layout.placements):
        tensor._is_doubted = True
    return tensor


def trusted(tensor: Any) -> Any:
    """`tensor`, of whose replicas each rank will read only what it alone keeps."""
    if isinstance(inner := innermost(tensor), Sharded):
        inner._is_doubted = False
    return tensor


def to_local(tensor: Any, grad_placements: _Placements = None) -> Any:
    if is_exporting() and recorded.is_wanted():
        return recorded.to_local(tensor, tensor._layout, grad_placements, False)
    if not is_differentiated(tensor):
        tensor._expose(local := tensor._current().detach())
        return local
    local = _ToLocal.run(tensor, layout_of(tensor), grad_placements, False)
    # A transform's wrapper is no view. Autograd refuses a write to a result of `unbind` as well.
    return local.unsqueeze(0).unbind()[0] if is_transformed() else local


def to_terms(tensor: Any, grad: Layout) -> Any:
    """The local tensor, whose gradient is a part of one that lies as `grad`, on any larger mesh."""
    return _ToLocal.run(tensor, grad, grad.placements, False)


def copy_to_local(tensor: Any, target: Layout, grad_placements: _Placements = None) -> Any:
    """The caller's part under `target`, in memory of its own."""
    if is_exporting() and recorded.is_wanted():
        return recorded.to_local(tensor, target, grad_placements, True)
    if not is_differentiated(tensor):
        return sending(tensor, mover(tensor._layout, target, get_rank(), True), tensor._current())
    return _ToLocal.run(tensor, target, grad_placements, True)


def redistribute(tensor: Any, target: Layout, backward_dtype: torch.dtype | None = None) -> Any:
    """With `backward_dtype`: a copy in the dtype of `target`, whose gradient is sent in that."""
    if is_exporting() and recorded.is_wanted():
        return recorded.redistribute(tensor, target, backward_dtype)
    if backward_dtype is None:
        if target is (tensor._layout if isinstance(tensor, Sharded) else layout_of(tensor)):
            return tensor
        if not is_differentiated(tensor):
            return _moved(tensor, target)
    return _Redistribute.run(tensor, target, backward_dtype)


def as_sharded(tensor: Tensor, like: Layout) -> Any:
    """`tensor`, which counts as replicated on the mesh of `like` if it is plain."""
    if layout_of(tensor) is not None:
        return tensor
    tensor = tensor.resolve_conj().resolve_neg()
    return from_local(tensor, replicated_layout(tensor, like.mesh))


def as_plain(tensor: Tensor) -> Any:
    """`tensor`, made whole if it is a DTensor."""
    layout = layout_of(tensor)
    return tensor if layout is None else copy_to_local(tensor, layout.replicated())


def like_gradient_of(layout: Layout, grad: Tensor) -> Any:
    """`grad`, moved to where the gradient of a tensor that lies as `layout` belongs."""
    sharded = as_sharded(grad, layout)
    return redistribute(sharded, _placed_as(layout.reduced(), sharded))


def is_moved(tensor: Sharded) -> bool:
    """Whether `tensor` comes straight from a differentiable `redistribute`."""
    return type(tensor.grad_fn).__name__ == f"{_Redistribute.__name__}Backward"


def _moved(tensor: Sharded, target: Layout) -> Sharded:
    copy, layout = _copying(tensor._layout, target, get_rank())
    result = tensor._wrap(sending(tensor, copy, tensor._current()), layout)
    if layout.mesh.ranks == tensor._layout.mesh.ranks:
        result._label = label_of(tensor)
    else:  # A sub-mesh's tensor counts as replicated along the other dimensions.
        result._is_doubted = True
    if tensor._data_mesh is not None:
        result._data_mesh = tensor._data_mesh
    return result


@cached
def _copying(source: Layout, target: Layout, rank: int) -> tuple[Move, Layout]:
    return mover(source, target, rank, True), target.dense()


def _placed_as(home: Layout, tensor: Tensor) -> Layout:
    layout: Layout = layout_of(tensor)
    return layout.placed(home.placements, home.order, home.mesh)


def _part_under(tensor: Tensor, target: Layout, grad_placements: _Placements, copy: bool) -> Any:
    if not copy and target is layout_of(tensor):
        return to_local(tensor, grad_placements)
    return copy_to_local(tensor, target, grad_placements)


def _shifted(placements: _Placements) -> Any:
    """`placements`, for a tensor that has one more dimension in front."""
    return placements and [p.along(p.dim + 1) if isinstance(p, Shard) else p for p in placements]


def _stacked(layout: Layout, count: int) -> Layout:
    placements, shape = _shifted(layout.placements), (count, *layout.shape)
    return Layout.of(layout.mesh, placements, shape, layout.dtype, order=layout.order)


def _as_sums(placements: Sequence[Placement]) -> list[Placement]:
    return [Partial() if p.is_partial() else p for p in placements]


def _averaged_over(layout: Layout) -> int:
    pairs = zip(layout.mesh.shape, layout.placements, strict=True)
    return math.prod(ways for ways, placement in pairs if placement.is_partial("avg"))


class _Redistribute(LinearMap):
    @staticmethod
    def compute(tensor: Any, target: Layout, backward_dtype: torch.dtype | None) -> Any:
        return _moved(tensor if tensor.dtype == target.dtype else tensor.to(target.dtype), target)

    @staticmethod
    def of_tangent(tangent: Tensor, target: Layout, backward_dtype: torch.dtype | None) -> Any:
        sharded = as_sharded(tangent, target)
        target = _placed_as(target.reduced(), sharded).dense(target.dtype)
        return redistribute(sharded, target, backward_dtype or target.dtype)

    @staticmethod
    def of_batch(batch: Tensor, target: Layout, backward_dtype: torch.dtype | None) -> Any:
        target = _placed_as(_stacked(target, len(batch)), batch).dense(target.dtype)
        return redistribute(batch, target, backward_dtype or target.dtype)

    @staticmethod
    @skip_dynamo
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        target, dtype = ctx.options
        sharded = as_sharded(grad, target)
        return like_gradient_of(ctx.source, sharded.to(dtype) if dtype else sharded), None, None


class _FromLocal(LinearMap):
    note = attrgetter("shape")

    @staticmethod
    def compute(local: Tensor, layout: Layout, grad_placements: _Placements) -> Any:
        return sharing(local, layout)

    @staticmethod
    def of_tangent(tangent: Tensor, layout: Layout, grad_placements: _Placements) -> Any:
        return from_local(as_plain(tangent).resolve_conj().resolve_neg(), layout, grad_placements)

    @staticmethod
    def of_batch(batch: Tensor, layout: Layout, grad_placements: _Placements) -> Any:
        stacked = _stacked(layout, len(batch))
        if layout.mesh.get_coordinate() is None:
            batch = batch.flatten()
        elif not layout.is_replicated:
            _check_batch_sizes(batch, layout)
        return from_local(batch, stacked, _shifted(grad_placements))

    @staticmethod
    @skip_dynamo
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        layout, grad_placements = ctx.options
        sharded = as_sharded(grad, layout)
        # Each term's own second derivative is a term of the whole one.
        terms = _as_sums(layout.placements)
        target, scale = _placed_as(layout.reduced(), sharded), 1
        if grad_placements is not None:
            # Whereas the terms of a sum of gradients all get the whole second derivative.
            pairs = zip(terms, grad_placements, strict=True)
            terms = [REPLICATE if wanted.is_partial() else p for p, wanted in pairs]
            scale = _averaged_over(target.placed(grad_placements))
            target = target.placed(_as_sums(grad_placements), layout.order)
        local = _part_under(sharded, target, terms, False)
        if layout.mesh.get_coordinate() is None:
            return local.new_zeros(ctx.source), None, None
        ways = _averaged_over(layout)
        return local if ways == scale else local / (ways / scale), None, None


def _check_batch_sizes(batch: Tensor, layout: Layout) -> None:
    """`jacrev` makes a sample for each element of a result, which may be an uneven part."""
    mesh, run = layout.mesh, run_of(batch)
    if not run.may_branch:
        return
    rows = Control("comparing batch sizes", mesh.ranks, run).rows(len(batch))
    sizes = [size for (size,) in rows]
    if len(set(sizes)) > 1:
        raise ShardingError(
            f"The ranks map over {sizes} samples of their parts of {layout}, as vmap, jacrev and "
            "jacfwd do over uneven parts. Let the transformed function take and return whole "
            "tensors or DTensors, and leave use_local_output off at its ends."
        )


class _ToLocal(LinearMap):
    @staticmethod
    def note(tensor: Tensor) -> Any:
        if isinstance(tensor, Sharded):
            return tensor._layout, tensor._data_mesh, label_of(tensor)
        return layout_of(tensor), None, ANONYMOUS

    @staticmethod
    def compute(tensor: Sharded, target: Layout, grad_placements: _Placements, copy: bool) -> Any:
        local = tensor._current()
        if copy:
            return sending(tensor, mover(tensor._layout, target, get_rank(), True), local).detach()
        # As a view, autograd refuses to write to it, which would bypass the DTensor's history.
        tensor._expose(view := local.view_as(local))
        return view

    @staticmethod
    def of_tangent(tangent: Tensor, target: Layout, *options: Any) -> Any:
        sharded = as_sharded(tangent, target)
        return _part_under(sharded, _placed_as(target, sharded), *options)

    @staticmethod
    def of_batch(batch: Tensor, target: Layout, grad_placements: _Placements, copy: bool) -> Any:
        stacked = _placed_as(_stacked(target, len(batch)), batch)
        local = _part_under(batch, stacked, _shifted(grad_placements), copy)
        return local.view(len(batch), 0) if target.mesh.get_coordinate() is None else local

    @staticmethod
    @skip_dynamo
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        (target, grad_placements, copy), (source, data_mesh, label) = ctx.options, ctx.source
        grad = as_plain(grad)  # The local tensor may have gone on to meet a DTensor.
        if grad_placements is None and (ways := _averaged_over(target)) > 1:
            grad = grad * ways
        placements = list(grad_placements or target.reduced().placements)
        if grad_placements is None and data_mesh is not None:
            # Each rank's copy of a fully sharded parameter may have met a batch of its own.
            for m in dims_within(target.mesh, data_mesh, get_rank()):
                if target.placements[m].is_replicate():
                    placements[m], grad = Partial(), grad / target.mesh.shape[m]
        layout = Layout.of(target.mesh, placements, target.shape, grad.dtype, order=target.order)
        terms = _second_derivative_of_terms(target, layout) if is_differentiated(grad) else None
        sharded = from_local(grad.resolve_conj().resolve_neg(), layout, terms)
        if isinstance(sharded, Sharded):
            relabel(sharded, derive(1, label))
            claim_replicas(sharded, GRADIENT)
        if copy:
            sharded = like_gradient_of(source, sharded)
        if data_mesh is not None:
            sharded._data_mesh = data_mesh
        return sharded, None, None, None


def _second_derivative_of_terms(tensor: Layout, grad: Layout) -> list[Placement] | None:
    """Terms of a sum share one gradient, and each gets only a term of that one's gradient."""
    pairs = zip(tensor.placements, grad.placements, strict=True)
    shared = [(p.is_partial("sum") or p.is_partial("avg")) and g.is_replicate() for p, g in pairs]
    if not any(shared):
        return None
    others = grad.reduced().placements
    return [Partial() if term else other for term, other in zip(shared, others, strict=True)]


def _from_nonlinear_terms(local: Tensor, layout: Layout, reduction: str) -> Any:
    """The terms of a product, minimum or maximum. Their gradients depend on one another."""
    pairs = zip(layout.mesh.shape, layout.placements, strict=True)
    stacked = _stacked(layout, math.prod(ways for ways, p in pairs if p.is_partial()))
    placements = [Shard(0) if p.is_partial() else p for p in stacked.placements]
    terms = from_local(local.unsqueeze(0), stacked.placed(placements, layout.order))
    total = _NONLINEAR[reduction](terms, 0)
    return total if is_transformed() else with_history_of(total, sharing(local, layout))


def with_history_of(tensor: Tensor, value: Tensor) -> Any:
    """`value`, another representation of `tensor`, whose gradient goes to `tensor`."""
    # In a list, so that autograd does not take the result for an input's view.
    return bare_apply(_WithHistory)(tensor, [value]) if is_differentiated(tensor) else value


class _WithHistory(LinearMap):
    @staticmethod
    def compute(tensor: Tensor, value: list[Tensor]) -> Tensor:
        return value.pop()  # The node keeps its options.
