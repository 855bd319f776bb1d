"""What the operators of `_conversion.recorded` do. Autograd sees their parts, as in eager code."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dtensor._conversion import boundary, recorded
from dtensor._errors import ShardingError
from dtensor._layout.layout import Layout
from dtensor._layout.strides import may_overlap
from dtensor._tensor import DTensor
from dtensor._torch import FunctionalTensor

_read_where = functools.lru_cache(recorded.read_where)


def _kernel(fn: Callable[..., Any]) -> Callable[..., Any]:
    recorded.LIBRARY.impl(fn.__name__, recorded.in_kernel()(fn), "CompositeImplicitAutograd")
    return fn


@_kernel
def from_local(
    local: Tensor, where: str, shape: Sequence[int], stride: Sequence[int], grad: str | None = None
) -> Any:
    mesh, placements, order = _read_where(where)
    layout = Layout.of(mesh, placements, shape, local.dtype, stride=stride, order=order)
    return boundary.from_local(local, layout, recorded.read_placements(grad))


@_kernel
def to_local(tensor: Tensor, where: str, grad: str | None, copy: bool) -> Any:
    sharded, placements = _checked(tensor), recorded.read_placements(grad)
    target = _placed(sharded._layout, where)
    if copy:
        return recorded.forward_only(boundary.copy_to_local(sharded, target, placements))
    # With other sizes than the example's, the planner may have placed the tensor differently.
    sharded = boundary.redistribute(sharded, target)
    if type(sharded._local_tensor) is FunctionalTensor and torch.compiler.is_exporting():
        local = sharded._current()
        if placements is not None or may_overlap(local.shape, local.stride()):
            return recorded.forward_only(boundary.to_local(sharded, placements))
        # An input's own part has the right gradient. For the rest, a copy would miss writes.
        if sharded._mirror is not None or not sharded._shared_memory().is_exposed:
            refusing = recorded.forward_only(local)
            if refusing is not local:
                local.fill_(1).mul_(refusing)  # The functional `copy` has no derivative to refuse.
    return boundary.to_local(sharded, placements)


@_kernel
def redistribute(
    tensor: Tensor, where: str, dtype: torch.dtype, backward_dtype: torch.dtype | None
) -> Any:
    sharded = _checked(tensor)
    like = sharded._layout if backward_dtype is None else sharded._layout.dense(dtype)
    result = boundary.redistribute(sharded, _placed(like, where), backward_dtype)
    if not result._layout.same_as(sharded._layout):  # It is new, and so has no alias yet.
        result._local_tensor = recorded.forward_only(result._local_tensor)
    return result


def _placed(layout: Layout, where: str) -> Layout:
    mesh, placements, order = _read_where(where)
    return layout.placed(placements, order, mesh)


def _checked(tensor: Tensor) -> DTensor:
    if not isinstance(tensor, DTensor):
        raise ShardingError(
            "This program was exported with a DTensor where it now has a plain tensor. Pass inputs "
            "that lie as the examples did."
        )
    return tensor
