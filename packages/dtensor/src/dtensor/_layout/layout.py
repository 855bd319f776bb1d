"""Everything that all ranks know about a DTensor."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, final
from weakref import WeakValueDictionary

import torch

from dtensor._caches import cached
from dtensor._layout import split
from dtensor._layout.mesh import Coordinate, DeviceMesh
from dtensor._layout.placement import REPLICATE, Partial, Placement, Shard
from dtensor._layout.positions import Positions, total
from dtensor._layout.sizes import is_static, known, simplest
from dtensor._layout.strides import contiguous_strides, dense_strides

Splits = tuple[tuple[int, Shard], ...]
"""(mesh dimension, split) pairs, outermost first."""

_interned: WeakValueDictionary[tuple[Any, ...], Layout] = WeakValueDictionary()
_arrangements: WeakValueDictionary[tuple[Any, ...], Arrangement] = WeakValueDictionary()


@final
class Arrangement:
    """The fields of a layout that are no geometry. Interned, so that a new shape is cheap."""

    __slots__ = ("__weakref__", "fields", "is_static")

    def __init__(self, *fields: Any, is_static: bool) -> None:
        self.fields: Any = (*fields, all(placement.is_replicate() for placement in fields[1]))
        self.is_static = is_static


class Layout:
    """A global tensor's metadata, and where its elements lie on a mesh.

    Layouts are canonical and interned, so `is` compares them and a cache key costs no hashing.
    `order` lists the mesh dimensions so that an outer split comes before the inner splits of the
    same tensor dimension. An inner split counts the elements that the outer one left.
    """

    __slots__ = (
        "__weakref__",
        "arrangement",
        "dtype",
        "form",
        "is_replicated",
        "mesh",
        "offset",
        "order",
        "placements",
        "shape",
        "splits",
        "stride",
    )

    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    order: tuple[int, ...]
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    splits: Splits
    is_replicated: bool
    arrangement: Arrangement
    form: tuple[Any, ...] | None
    """Where `forms.form_of` keeps its answer."""

    @staticmethod
    def of(
        mesh: DeviceMesh,
        placements: Sequence[Placement],
        shape: Sequence[int],
        dtype: torch.dtype,
        *,
        stride: Sequence[int] | None = None,
        offset: int = 0,
        order: Sequence[int] | None = None,
    ) -> Layout:
        """The layout with these fields, which must fit each other (see `checks`)."""
        shape = tuple(shape)
        stride = contiguous_strides(shape) if stride is None else tuple(stride)
        telling: tuple[int, ...] = ()  # A plain split has one spelling, whatever the shape.
        for placement in placements:
            if type(placement) is Shard and not placement.is_plain:
                telling = shape
        arrangement = _arranged(mesh, tuple(placements), order and tuple(order), dtype, telling)
        return _intern(arrangement, shape, stride, offset)

    @staticmethod
    def like(tensor: torch.Tensor, mesh: DeviceMesh) -> Layout:
        """The layout of a replicated tensor with the metadata of `tensor`."""
        return Layout.of(
            mesh,
            (REPLICATE,) * mesh.ndim,
            tensor.shape,
            tensor.dtype,
            stride=tensor.stride(),
            offset=tensor.storage_offset(),  # type: ignore[arg-type]
        )

    def placed(
        self,
        placements: Sequence[Placement],
        order: Sequence[int] | None = None,
        mesh: DeviceMesh | None = None,
    ) -> Layout:
        """The same global tensor, lying differently."""
        return Layout.of(
            mesh or self.mesh,
            placements,
            self.shape,
            self.dtype,
            stride=self.stride,
            offset=self.offset,
            order=order,
        )

    def resized(self, shape: tuple[int, ...], stride: tuple[int, ...], offset: int = 0) -> Layout:
        """A tensor that lies in the same way. The splits must be canonical for `shape` too."""
        return _intern(self.arrangement, shape, stride, offset)

    def replicated(self, mesh: DeviceMesh | None = None) -> Layout:
        """The same global tensor, whole on every rank."""
        return self.placed((REPLICATE,) * (mesh or self.mesh).ndim, mesh=mesh)

    def reduced(self) -> Layout:
        """The same global tensor, with no reduction pending."""
        placements = [REPLICATE if isinstance(p, Partial) else p for p in self.placements]
        return self.placed(placements, self.order)

    def dense(self, dtype: torch.dtype | None = None) -> Layout:
        """The layout of a copy: the same order in memory, with no gap or overlap."""
        if dtype is None and type(self) is Layout:
            return self.resized(self.shape, dense_strides(self.shape, self.stride))
        return Layout.of(
            self.mesh,
            self.placements,
            self.shape,
            dtype or self.dtype,
            stride=dense_strides(self.shape, self.stride),
            order=self.order,
        )

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def splits_of(self, dim: int) -> Splits:
        """The splits of tensor dimension `dim`, outermost first."""
        return tuple(pair for pair in self.splits if pair[1].dim == dim)

    def local_shape(self, coordinate: Coordinate) -> tuple[int, ...]:
        """The shape of what the rank at `coordinate` holds."""
        shape = list(self.shape)
        for mesh_dim, shard in self.splits:
            ways, index = self.mesh.shape[mesh_dim], coordinate[mesh_dim]
            shape[shard.dim] = split.local_length(shard, shape[shard.dim], ways, index)
        return tuple(shape)

    def positions(self, dim: int, coordinate: Coordinate) -> Positions:
        """The global positions along `dim` that the rank at `coordinate` holds, in local order."""
        held: Positions = ((0, simplest(self.shape[dim])),)
        for mesh_dim, shard in self.splits_of(dim):
            ways, index = self.mesh.shape[mesh_dim], coordinate[mesh_dim]
            held = split.compose(held, split.runs(shard, total(held), ways, index))
        return held

    def part(self, coordinate: Coordinate) -> dict[int, Positions]:
        """The `positions` along each dimension that is split, as `take` and `put` want them."""
        return {shard.dim: self.positions(shard.dim, coordinate) for _, shard in self.splits}

    def common(self, dim: int, here: Coordinate, other: Layout, there: Coordinate) -> Positions:
        """The local positions along `dim` of what the rank at `there` also holds under `other`."""
        held, wanted = self.positions(dim, here), other.positions(dim, there)
        if not is_static(simplest(self.shape[dim])):
            mine, theirs = self.splits_of(dim), other.splits_of(dim)
            if not mine:
                return wanted
            if not theirs or (self.mesh == other.mesh and mine == theirs):
                return ((0, total(held)),) if all(here[m] == there[m] for m, _ in theirs) else ()
        return split.locate(held, wanted)

    def same_as(self, other: Layout) -> bool:
        """`is`, also for symbolic layouts, which are not interned."""
        if type(self) is Layout and type(other) is Layout:
            return self is other
        fields = ("mesh", "dtype", "order", "placements", "shape", "stride", "offset")
        return all(getattr(self, name) == getattr(other, name) for name in fields)

    def __reduce__(self) -> tuple[Any, ...]:
        fields = (self.shape, self.dtype, self.stride, self.offset, self.order)
        return rebuild_layout, (self.mesh, list(map(spell, self.placements)), *fields)

    def __repr__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        order = "" if self.order == tuple(range(self.mesh.ndim)) else f" in order {self.order}"
        return f"{dtype}{list(self.shape)} as {', '.join(map(str, self.placements))}{order}"


class SymbolicLayout(Layout):
    """A layout with a symbolic size. It cannot be hashed, which keeps it out of every cache."""

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]


def _intern(
    arrangement: Arrangement, shape: tuple[int, ...], stride: tuple[int, ...], offset: int
) -> Layout:
    key = (arrangement, shape, stride, offset)
    try:
        if (new := _interned.get(key)) is not None:
            return new
        new = Layout() if arrangement.is_static else SymbolicLayout()
    except TypeError:
        new = SymbolicLayout()
    new.mesh, new.placements, new.order, new.splits, new.dtype, new.is_replicated = (
        arrangement.fields
    )
    new.arrangement, new.shape, new.stride, new.offset = key
    new.form = None
    return _interned.setdefault(key, new) if type(new) is Layout else new


@cached
def _arranged(
    mesh: DeviceMesh,
    placements: Sequence[Placement],
    order: Sequence[int] | None,
    dtype: torch.dtype,
    shape: tuple[int, ...],
) -> Arrangement:
    fields = (mesh, *_canonical(mesh, placements, shape, order), dtype)
    try:
        return _arrangements.setdefault(fields, Arrangement(*fields, is_static=True))
    except TypeError:
        return Arrangement(*fields, is_static=False)


def canonical_splits(
    splits: Iterable[tuple[int, Shard]], shape: Sequence[int], mesh_shape: Sequence[int]
) -> Splits:
    """`splits`, each in its one spelling for the lengths that the outer splits leave it."""
    done: list[tuple[int, Shard]] = []
    for mesh_dim, shard in splits:
        if not shard.is_plain:
            lengths = lengths_left(done, shard.dim, shape[shard.dim], mesh_shape)
            first, *others = [split.canonical(shard, n, mesh_shape[mesh_dim]) for n in lengths]
            if all(other == first for other in others):
                shard = first
        done.append((mesh_dim, shard))
    return tuple(done)


def lengths_left(
    splits: Iterable[tuple[int, Shard]], dim: int, length: int, mesh_shape: Sequence[int]
) -> list[int]:
    """The local lengths that `splits` leave of `dim`, the longest first, with no known repeat."""
    lengths = [length]
    for mesh_dim, shard in splits:
        if shard.dim == dim:
            ways = mesh_shape[mesh_dim]
            found = [each for n in lengths for each in split.local_lengths(shard, n, ways)]
            lengths = [n for i, n in enumerate(found) if not any(known(n == m) for m in found[:i])]
    return lengths


def _canonical(
    mesh: DeviceMesh,
    placements: Sequence[Placement],
    shape: tuple[int, ...],
    order: Sequence[int] | None,
) -> tuple[tuple[Placement, ...], tuple[int, ...], Splits]:
    natural = range(mesh.ndim)
    given = [(m, p) for m in order or natural if isinstance(p := placements[m], Shard)]
    splits = canonical_splits(given, shape, mesh.shape)
    result, ordered = list(placements), list(natural)
    for mesh_dim, shard in splits:
        result[mesh_dim] = shard
    if order is not None and len(splits) > 1:
        # Only the order among the splits of one tensor dimension means anything.
        for dim in {shard.dim for _, shard in splits}:
            nested = [m for m, shard in splits if shard.dim == dim]
            for slot, mesh_dim in zip(sorted(nested), nested, strict=True):
                ordered[slot] = mesh_dim
        splits = tuple((m, p) for m in ordered if isinstance(p := result[m], Shard))
    return tuple(result), tuple(ordered), splits


def spell(placement: Placement) -> Any:
    """`placement` as the plain data that saved tensors and graphs hold."""
    if isinstance(placement, Shard):
        return placement.dim, placement.unit, placement.period
    return placement.reduce_op if isinstance(placement, Partial) else None


def read_placement(spelled: Any) -> Placement:
    if spelled is None or isinstance(spelled, str):
        return REPLICATE if spelled is None else Partial(spelled)
    return Shard(spelled[0], unit=spelled[1], period=spelled[2])


def rebuild_layout(
    mesh: DeviceMesh,
    spelled: list[Any],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    stride: tuple[int, ...],
    offset: int,
    order: tuple[int, ...],
) -> Layout:
    """A layout from plain data. Saved tensors name this function, so its arguments are fixed."""
    placements = [read_placement(entry) for entry in spelled]
    return Layout.of(mesh, placements, shape, dtype, stride=stride, offset=offset, order=order)
