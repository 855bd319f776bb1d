"""Turning what a user passed into a layout, or into an error that says what to change."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from dtensor._errors import ShardingError
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import Coordinate, DeviceMesh
from dtensor._layout.placement import REPLICATE, Partial, Placement, Shard, reductions_commute
from dtensor._layout.strides import dense_strides


def checked_layout(like: Layout, mesh: DeviceMesh, placements: Any, order: Any = None) -> Layout:
    """The global tensor of `like`, placed as a user has asked."""
    placements, order = checked_placements(placements, mesh, like.ndim), checked_order(order, mesh)
    if placements == like.placements and mesh == like.mesh and order is None:
        return like
    check_fit(placements, order, like.shape, like.dtype)
    return like.placed(placements, order, mesh)


def layout_from_local(
    part: tuple[Sequence[int], Sequence[int] | None, torch.dtype],
    coordinate: Coordinate | None,
    mesh: DeviceMesh,
    placements: Any,
    shape: Any,
    stride: Any,
    order: Any,
) -> Layout:
    """The layout in which a rank has `part`: a shape, strides unless contiguous, and a dtype.

    With no `shape`, all parts are equal.
    """
    own_shape, own_stride, dtype = part
    check_shape(shape)
    ndim = len(own_shape) if shape is None else len(shape)
    placements, order = checked_placements(placements, mesh, ndim), checked_order(order, mesh)
    if shape is None:
        shape = list(own_shape)
        for ways, placement in zip(mesh.shape, placements, strict=True):
            if isinstance(placement, Shard):
                shape[placement.dim] *= ways
        if stride is None and own_stride is not None:
            stride = dense_strides(shape, own_stride)
    if stride is not None and len(stride) != ndim:
        raise ShardingError(f"stride={stride} does not fit the shape {list(shape)}. Leave it out.")
    check_fit(placements, order, shape, dtype)
    layout = Layout.of(mesh, placements, shape, dtype, stride=stride, order=order)
    if coordinate is not None and layout.local_shape(coordinate) != own_shape:
        raise ShardingError(
            f"The local tensor has shape {list(own_shape)}, but this rank's part of {layout} has "
            f"shape {list(layout.local_shape(coordinate))}. Pass the global shape as shape=, and "
            "cut the parts as torch.chunk does."
        )
    return layout


def check_shape(shape: Any) -> None:
    if shape is not None and not (
        isinstance(shape, Sequence)
        and all(isinstance(n, torch.SymInt) or (isinstance(n, int) and n >= 0) for n in shape)
    ):
        raise ShardingError(f"shape is {shape!r}. Give a tuple of the global sizes, with no -1.")


def checked_placements(placements: Any, mesh: DeviceMesh, ndim: int) -> tuple[Placement, ...]:
    """One placement for each mesh dimension, with no negative dimension. None is replicated."""
    if placements is None:
        return (REPLICATE,) * mesh.ndim
    if not isinstance(placements, tuple | list) or len(placements) != mesh.ndim:
        example = [Shard(0)] + [REPLICATE] * (mesh.ndim - 1)
        raise ShardingError(
            f"The placements {placements!r} do not fit {mesh}. Give a list with one placement for "
            f"each of its {mesh.ndim} dimension(s), such as {example}."
        )
    result = tuple(_checked(placement, ndim) for placement in placements)
    if not reductions_commute(result):
        raise ShardingError(
            f"The placements {list(result)} hold different pending reductions, whose result would "
            "depend on their order. Use one kind of Partial in a tensor."
        )
    return result


def checked_local_gradient(placements: Any, layout: Layout) -> tuple[Placement, ...] | None:
    """The `grad_placements` of `from_local`, or None if they are its default."""
    if placements is None:
        return None
    placements = checked_placements(placements, layout.mesh, layout.ndim)
    check_fit(placements, layout.order, layout.shape, layout.dtype)
    if layout.placed(placements, layout.order).reduced().placements != layout.reduced().placements:
        raise ShardingError(
            f"grad_placements={list(placements)} would not give each rank the gradient of its own "
            f"part of {layout}. Keep the Shards of its placements, and add none."
        )
    if not any(placement.is_partial() for placement in placements):
        return None
    kinds = {p.reduce_op for p in (*placements, *layout.placements) if isinstance(p, Partial)}
    if others := kinds - {"sum", "avg"}:
        raise ShardingError(
            f"A gradient cannot stay Partial beside a pending {min(others)!r}. Use only 'sum' and "
            "'avg' in placements and grad_placements, or leave grad_placements out."
        )
    return tuple(placements)


def _checked(placement: Any, ndim: int) -> Placement:
    if not isinstance(placement, Placement):
        kind = type(placement)
        if kind.__name__ == "Replicate" and kind.__module__.startswith("torch."):
            return REPLICATE  # PyTorch's `full_state_dict=True` gathers with its own.
        raise ShardingError(
            f"{placement!r} (from {type(placement).__module__}) is not a placement. Import Shard, "
            "Replicate and Partial from dtensor, and pass instances of them."
        )
    if not isinstance(placement, Shard):
        return placement
    if not -ndim <= placement.dim < ndim:
        fix = f"Use a dimension from {-ndim} to {ndim - 1}" if ndim else "Use Replicate()"
        raise ShardingError(
            f"{placement!r} is out of range for a tensor of {ndim} dimension(s). {fix}."
        )
    return placement.along(placement.dim % ndim)


def checked_order(order: Any, mesh: DeviceMesh) -> tuple[int, ...] | None:
    """`order` as mesh dimension indices; it may also name them."""
    if order is None:
        return None
    names = mesh.mesh_dim_names or ()
    listed = itertools.islice(order, mesh.ndim + 1) if isinstance(order, Iterable) else ()
    indices = tuple(names.index(dim) if dim in names else dim for dim in listed)
    if len(indices) != mesh.ndim or set(indices) != set(range(mesh.ndim)):
        raise ShardingError(
            f"order={order!r} does not fit {mesh}. List each of its dimensions once, the one that "
            "splits first at the front."
        )
    return indices


def check_fit(
    placements: Sequence[Placement],
    order: Sequence[int] | None,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> None:
    """Check that units and periods divide `shape`, and that reductions suit `dtype`."""
    seen = set()
    for mesh_dim in order or range(len(placements)):
        placement = placements[mesh_dim]
        if isinstance(placement, Partial):
            _check_reduction(placement, dtype)
        elif isinstance(placement, Shard) and placement.dim not in seen:
            seen.add(placement.dim)  # Inner splits see a different length on each rank.
            if not placement.is_plain:
                _check_divides(placement, shape)


def _check_divides(shard: Shard, shape: Sequence[int]) -> None:
    length = shape[shard.dim]
    sections = shard.sections(length)
    if length != 0 and (
        length % sum(period for period, _ in sections) != 0
        or any(period % unit != 0 for period, unit in sections)
    ):
        raise ShardingError(
            f"{shard!r} does not fit a tensor of shape {list(shape)}. The period must divide the "
            f"dimension's {length} elements, and the unit must divide the period."
        )


def _check_reduction(partial: Partial, dtype: torch.dtype) -> None:
    inexact = dtype.is_floating_point or dtype.is_complex
    allowed = {
        "avg": inexact,
        "min": not dtype.is_complex,
        "max": not dtype.is_complex,
        **dict.fromkeys(("band", "bor", "bxor"), not inexact),
    }
    if not allowed.get(partial.reduce_op, True):
        raise ShardingError(
            f"{partial!r} is not defined for {dtype}. Use Partial('sum'), or convert the tensor."
        )
