"""Experts that are split along their hidden features. Their forward runs on DTensors."""

from collections.abc import Callable
from typing import Any, final

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dtensor._conversion import boundary
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import REPLICATE, Partial
from dtensor._runtime.sharded import Sharded
from dtensor.parallel._experts.calls import Compute

_BLANKS = (torch.empty_like, torch.zeros_like, Tensor.new_zeros, Tensor.new_empty)


def on_mesh(compute: Compute, mesh: DeviceMesh) -> Compute:
    """`compute` for local tensors. Its result and their gradients are terms of sums over `mesh`."""

    def whole(tensor: Tensor) -> Any:
        layout = Layout.of(mesh, [REPLICATE], tensor.shape, tensor.dtype)
        return boundary.trusted(boundary.from_local(tensor.contiguous(), layout, [Partial()]))

    def run(tokens: Tensor, ids: Tensor, weights: Tensor | None) -> Any:
        given = whole(tokens), ids, None if weights is None else whole(weights)
        with _PendingBlanks():
            result = compute(*given)
        terms = Layout.of(mesh, [Partial()], result.shape, result.dtype)
        return boundary.copy_to_local(boundary.as_sharded(result, terms), terms)

    return run


@final
class _PendingBlanks(TorchFunctionMode):
    """Makes the tensors in which a forward collects its results `Partial`.

    A write never changes a placement, so each one to a replicated tensor would take an all-reduce.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        is_blank = func in _BLANKS and isinstance(result, Sharded) and not result.requires_grad
        if is_blank and result.is_floating_point() and result._layout.is_replicated:
            pending = result._layout.placed([Partial()] * result._layout.mesh.ndim)
            return boundary.from_local(torch.zeros_like(result._local_tensor), pending)
        return result
