"""From a global tensor to each rank's own copy, and from ranks' own gradients to their mean."""

import functools
import math
from typing import Any

from torch import Tensor

from dtensor._conversion import boundary
from dtensor._conversion.data_mesh import along_data, data_dims, dims_within, in_use, lies_across
from dtensor._layout.launch import get_rank
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import REPLICATE, Partial
from dtensor._moves.moves import move
from dtensor._runtime.claims import sending
from dtensor._runtime.sharded import Sharded
from subclass_core import skip_dynamo


def is_own(tensor: Tensor, data: DeviceMesh) -> bool:
    return not (isinstance(tensor, Sharded) and lies_across(tensor._layout.mesh, data, get_rank()))


def own_copy(tensor: Any, data: DeviceMesh, cause: str) -> Any:
    """An argument, gathered along `data`. It stays a DTensor along the other mesh dimensions."""
    if not (isinstance(tensor, Sharded) and dims_within(tensor._layout.mesh, data, get_rank())):
        return tensor
    layout = tensor._layout
    target, own = _gathered(layout, data)
    local = sending(tensor, functools.partial(move, cause=cause), tensor._current(), layout, target)
    return local if own is None else tensor._wrap(local, own)


@skip_dynamo
def averaged(layout: Layout, data: DeviceMesh, grad: Any) -> Any:
    """The gradient of a global tensor that lies as `layout`: the mean of the ranks' own."""
    if grad is None:
        return None
    if is_own(grad, data):
        target, own = _gathered(layout.reduced().dense(grad.dtype), data)
        term = grad.to_dense() if grad.is_sparse else grad
        if own is not None:
            term = boundary.copy_to_local(boundary.as_sharded(term, own), own)
        else:
            term = boundary.as_plain(term)
        dims = dims_within(layout.mesh, data, get_rank())
        placements = [Partial() if m in dims else p for m, p in enumerate(target.placements)]
        term = (term / math.prod(layout.mesh.shape[m] for m in dims)).contiguous()
        total = boundary.from_local(term, target.placed(placements, target.order))
        grad = boundary.like_gradient_of(layout, total)
    grad._data_mesh = data  # Autograd may yet add it to a gradient that is a rank's own.
    return grad


def _gathered(layout: Layout, data: DeviceMesh) -> tuple[Layout, Layout | None]:
    """`layout` made whole along `data`; and that part as a rank's own, or None for a plain one."""
    if not data_dims(layout, data):
        return layout.replicated().dense(), None
    whole = along_data(layout, data, (REPLICATE,) * data.ndim)
    return whole, in_use(layout, data, False, get_rank())
