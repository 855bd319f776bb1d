"""The checks of `from_local` and `redistribute`. Metadata that has passed them is remembered."""

from typing import Any

import torch
from torch import Tensor

import funcol
from dtensor._caches import new_table, recall, remember
from dtensor._errors import ShardingError
from dtensor._layout.checks import checked_layout, layout_from_local
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._runtime import replay
from dtensor._runtime.sharded import Sharded

_fitting: dict[Any, Layout] = new_table()
_targets: dict[Any, Layout] = new_table()


def checked_local(local: Any) -> Tensor:
    if not isinstance(local, Tensor) or isinstance(local, Sharded):
        fix = "Use redistribute()" if isinstance(local, Sharded) else "Wrap it in torch.tensor()"
        raise ShardingError(f"Expected a plain tensor, but got a {type(local).__name__}. {fix}.")
    if local.layout != torch.strided or local.is_nested or local.is_quantized:
        raise ShardingError(
            "A DTensor cannot hold a sparse, nested or quantized tensor. Make it dense first, "
            "for example with to_dense()."
        )
    if isinstance(local, funcol.AsyncCollectiveTensor):
        local = local.wait()
    lazy = local.is_conj() or local.is_neg()
    resolved: Tensor = local.resolve_conj().resolve_neg() if lazy else local
    return resolved


def fitted(
    local: Tensor, mesh: DeviceMesh, placements: Any, shape: Any, stride: Any, order: Any
) -> tuple[Tensor, Layout]:
    """The layout of which `local` is the caller's part, and that part on the mesh's device."""
    rank, key = replay.check_rank(), None
    if type(local) is Tensor and _are_plain(placements, order, shape, stride):
        asked = (mesh, tuple(placements), shape, stride)
        key = (rank, local.shape, local.stride(), local.dtype, local.device, asked)
        if (layout := recall(_fitting, key)) is not None:
            return local, layout
    given, layout = local, layout_from_local(local, mesh, placements, shape, stride, order)
    if mesh.get_coordinate() is None:
        local = local.reshape(-1)[:0]
    if local.device.type not in (mesh.device_type, "meta"):
        local = local.to(mesh.device_type)
    if key is not None and local is given:
        remember(_fitting, key, layout)
    return local, layout


def target_of(like: Layout, mesh: DeviceMesh, placements: Any, order: Any) -> Layout:
    """`checked_layout`, which is found once."""
    if not _are_plain(placements, order):
        return checked_layout(like, mesh, placements, order)
    key = (like, mesh, *placements)
    return recall(_targets, key) or remember(_targets, key, checked_layout(like, mesh, placements))


def _are_plain(placements: Any, order: Any, *sizes: Any) -> bool:
    """Whether arguments that compare equal to these are as valid. 2.0 equals 2, but is no size."""
    for given in sizes:
        if given is not None and not (isinstance(given, tuple) and {*map(type, given)} <= {int}):
            return False
    return order is None and type(placements) in (list, tuple)
