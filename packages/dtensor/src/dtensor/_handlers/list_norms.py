"""The norms of a list of tensors, as gradient clipping takes them.

One norm of a sharded tensor costs an all-reduce of one number. Here the tensors that are split
along the same mesh dimensions share one.
"""

import math
from collections import defaultdict

import torch
from torch import Tensor

from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import REPLICATE, Partial
from dtensor._moves.batch import Batch, dealt
from dtensor._moves.events import CommEvent, announce
from dtensor._planning.route import communicates
from dtensor._runtime.labels import label_of, sending_all
from dtensor._runtime.sharded import Sharded
from funcol._internals import derive


def list_norms(
    tensors: list[Tensor], ord: float = 2, dtype: torch.dtype | None = None
) -> list[Tensor]:
    """What `torch._foreach_norm` gives."""
    norms: dict[int, Tensor] = {}
    batches: dict[tuple[DeviceMesh, frozenset[int]], dict[int, Sharded]] = defaultdict(dict)
    for index, tensor in enumerate(tensors):
        # A norm of order 1 can stay pending, and those below have no neutral term.
        if isinstance(tensor, Sharded) and 1 < ord < math.inf and _joins(tensor._layout, dtype):
            layout = tensor._layout
            batches[layout.mesh, frozenset(m for m, _ in layout.splits)][index] = tensor
        else:
            norms[index] = torch.linalg.vector_norm(tensor, ord, dtype=dtype)
    for (mesh, mesh_dims), batch in batches.items():
        members = list(batch.values())
        roots = sending_all(members, mesh, _norms, members, ord, dtype, mesh, mesh_dims)
        for (index, tensor), root in zip(batch.items(), roots, strict=True):
            layout = Layout.of(mesh, (REPLICATE,) * mesh.ndim, (), dtype or tensor.dtype)
            norms[index] = norm = tensor._wrap(root.to(layout.dtype, copy=True), layout)
            norm._label = derive(1, label_of(tensor))
    return [norms[index] for index in range(len(tensors))]


def _joins(layout: Layout, dtype: torch.dtype | None) -> bool:
    """Other dtypes go the ordinary way, which has PyTorch's errors for them."""
    return (
        bool(layout.splits)
        and layout.dtype.is_floating_point
        and dtype in (None, layout.dtype, torch.float64)
        and not any(placement.is_partial() for placement in layout.placements)
        and layout.mesh.get_coordinate() is not None
    )


def _norms(
    tensors: list[Sharded],
    ord: float,
    dtype: torch.dtype | None,
    mesh: DeviceMesh,
    mesh_dims: frozenset[int],
) -> list[Tensor]:
    terms = [
        torch.linalg.vector_norm(
            tensor._current(), ord, dtype=torch.promote_types(dtype or tensor.dtype, torch.float32)
        )
        for tensor in tensors
    ]
    batch = Batch([dealt(())] * len(terms), mesh)
    powers = batch.pack(terms).pow(ord)
    pending = [Partial() if m in mesh_dims else REPLICATE for m in range(mesh.ndim)]
    source = Layout.like(powers, mesh).placed(pending)
    if communicates(source, target := source.replicated()):
        announce(CommEvent("aten._foreach_norm", [(source, target)]))
    return batch.unpack(batch.all_reduce(powers, mesh_dims).pow(1 / ord))
