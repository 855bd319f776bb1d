"""The checks of `from_local` and `redistribute`. Metadata that has passed them is remembered."""

from typing import Any

import torch
from torch import Tensor

import funcol
from dtensor._caches import cached
from dtensor._conversion.transforms import layout_of
from dtensor._errors import ShardingError
from dtensor._layout.checks import checked_layout, layout_from_local
from dtensor._layout.launch import get_rank
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh

_fitting, _target = cached(layout_from_local), cached(checked_layout)


def checked_local(local: Any) -> Tensor:
    if not isinstance(local, Tensor):
        kind = type(local).__name__
        raise ShardingError(
            f"Expected a plain tensor, but got a {kind}. Wrap it in torch.tensor()."
        )
    if layout_of(local) is not None:
        raise ShardingError("Expected a plain tensor, but got a DTensor. Use redistribute().")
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
    part = (local.shape, None if local.is_contiguous() else local.stride(), local.dtype)
    if type(local) is Tensor and _are_plain(placements, order, shape, stride):
        coordinate = mesh.coordinate_of(get_rank())
        layout = _fitting(part, coordinate, mesh, tuple(placements), shape, stride, None)
    else:
        coordinate = mesh.get_coordinate()  # This also ties a graph to the rank.
        layout = layout_from_local(part, coordinate, mesh, placements, shape, stride, order)
    if coordinate is None:
        local = local.reshape(-1)[:0]
    if not (local.is_cpu and mesh.device_type == "cpu") and not local.is_meta:
        local = local if local.device.type == mesh.device_type else local.to(mesh.device_type)
    return local, layout


def target_of(like: Layout, mesh: DeviceMesh, placements: Any, order: Any) -> Layout:
    """`checked_layout`, which is found once."""
    if not _are_plain(placements, order):
        return checked_layout(like, mesh, placements, order)
    return _target(like, mesh, tuple(placements))


def _are_plain(placements: Any, order: Any, *sizes: Any) -> bool:
    """Whether arguments that compare equal to these are as valid. 2.0 equals 2, but is no size."""
    for given in sizes:
        if given is not None and not (isinstance(given, tuple) and {*map(type, given)} <= {int}):
            return False
    return order is None and type(placements) in (list, tuple)
