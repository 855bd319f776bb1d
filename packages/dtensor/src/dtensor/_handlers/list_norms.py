"""The norms of a list of tensors, as gradient clipping takes them.

One norm of a sharded tensor costs an all-reduce of one number. Here all tensors whose meshes are
cut from the same ranks share one. A tensor that is split over fewer ranks than take part in it has
a slot for each set of those, so that no set's total meets another's. So do tensors on meshes
of different ranks, such as a pipeline's stages, whose norms all those ranks then have.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import funcol
from dtensor._caches import cached
from dtensor._layout.launch import get_rank
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.meshes import common_mesh, root_dims, root_of
from dtensor._layout.placement import REPLICATE
from dtensor._moves.events import CommEvent, announce
from dtensor._runtime.labels import carrying, label_of
from dtensor._runtime.sharded import Sharded
from funcol._internals import derive

_EXTREMES = {math.inf: "max", -math.inf: "min"}


class _Split(NamedTuple):
    """Along which dimensions of a root mesh a tensor's parts lie."""

    root: DeviceMesh
    dims: tuple[int, ...]

    def beside(self, rank: int) -> tuple[int, ...]:
        return self.root.ranks_along(self.root.coordinate_of(rank) or (), self.dims)


def list_norms(
    tensors: list[Tensor], ord: float = 2, dtype: torch.dtype | None = None
) -> list[Tensor]:
    """What `torch._foreach_norm` gives."""
    norms = _across_meshes(tensors, ord, dtype)
    batches: dict[object, dict[int, Sharded]] = defaultdict(dict)
    for index, tensor in enumerate(tensors):
        if index in norms:
            continue
        if isinstance(tensor, Sharded) and _joins(tensor._layout, dtype):
            batches[_pool_of(tensor._layout.mesh)][index] = tensor
        else:
            norms[index] = torch.linalg.vector_norm(tensor, ord, dtype=dtype)
    for batch in batches.values():
        norms |= _norms(batch, ord, dtype)
    return [norms[index] for index in range(len(tensors))]


def _across_meshes(
    tensors: list[Tensor], ord: float, dtype: torch.dtype | None
) -> dict[int, Tensor]:
    """By index, the norms of those on whole meshes, if these have different ranks."""
    found = {
        index: tensor
        for index, tensor in enumerate(tensors)
        if isinstance(tensor, Sharded) and tensor._layout.mesh.origin is None
    }
    meshes = list(dict.fromkeys(tensor._layout.mesh for tensor in found.values()))
    if len(set(map(_pool_of, meshes))) < 2 or len({mesh.device_type for mesh in meshes}) > 1:
        return {}
    common, members = common_mesh(meshes), list(found.values())
    if common.get_coordinate() is None or not all(_is_usual(x._layout, dtype) for x in members):
        return {}
    return _norms(found, ord, dtype, _Split(common, tuple(range(common.ndim))))


def _counted_part(tensor: Sharded) -> Tensor:
    """This rank's part, or nothing unless it is the first of the ranks that have that part."""
    local, layout = tensor._current(), tensor._layout
    pairs = zip(layout.mesh.get_coordinate() or (), layout.placements, strict=False)
    return local.new_empty(0) if any(at for at, p in pairs if p.is_replicate()) else local


def _joins(layout: Layout, dtype: torch.dtype | None) -> bool:
    is_held = bool(layout.splits) and layout.mesh.get_coordinate() is not None
    return is_held and _is_usual(layout, dtype)


def _is_usual(layout: Layout, dtype: torch.dtype | None) -> bool:
    """Other dtypes, and no elements, go the ordinary way, which has PyTorch's errors for them."""
    own, asked = layout.dtype, dtype or layout.dtype
    return (
        all(t.is_complex or (t.is_floating_point and t.itemsize > 1) for t in (own, asked))
        and (own.is_complex, torch.promote_types(own, asked)) == (asked.is_complex, asked)
        and 0 not in layout.shape
        and not any(placement.is_partial() for placement in layout.placements)
    )


@cached
def _pool_of(mesh: DeviceMesh) -> object:
    return mesh.device_type, frozenset(root_of(mesh).ranks)


@cached
def _scalar_on(mesh: DeviceMesh, dtype: torch.dtype) -> Layout:
    return Layout.of(mesh, (REPLICATE,) * mesh.ndim, (), dtype.to_real())


@cached
def _split_of(layout: Layout) -> _Split:
    dims = root_dims(layout.mesh)
    return _Split(root_of(layout.mesh), tuple(sorted(dims[m] for m, _ in layout.splits)))


@cached
def _group(splits: tuple[_Split, ...], rank: int) -> tuple[tuple[int, ...], list[tuple[int, int]]]:
    """The ranks that these splits link to `rank`; and for each split, its slot and how many."""
    linked, firsts = [rank], [dict[int, int]() for _ in splits]
    members = {rank}
    for member in linked:
        for split, first in zip(splits, firsts, strict=True):
            if member not in first:
                peers = split.beside(member)
                first |= dict.fromkeys(peers, peers[0])
                linked += set(peers) - members
                members.update(peers)
    sets = [sorted(set(first.values())) for first in firsts]
    slots = [(each.index(first[rank]), len(each)) for each, first in zip(sets, firsts, strict=True)]
    return tuple(member for member in splits[0].root.ranks if member in members), slots


def _norms(
    tensors: dict[int, Sharded], ord: float, dtype: torch.dtype | None, across: _Split | None = None
) -> dict[int, Tensor]:
    """By index. With `across`, each counts as split over that whole mesh, where its norm lies."""
    kinds: dict[tuple[_Split, torch.dtype], list[int]] = defaultdict(list)
    for index, tensor in tensors.items():
        wide = torch.promote_types(dtype or tensor._layout.dtype, torch.float32)
        kinds[across or _split_of(tensor._layout), wide].append(index)
    ranks, slots = _group(tuple(split for split, _ in kinds), get_rank())
    neutral, is_power = math.inf if ord == -math.inf else 0.0, ord not in (0, 1, *_EXTREMES)
    part_of, rows = _counted_part if across else Sharded._current, []
    for ((_, wide), indices), (slot, count) in zip(kinds.items(), slots, strict=True):
        terms = _terms([part_of(tensors[index]) for index in indices], ord, wide)
        terms = terms.pow(ord) if is_power else terms
        margins = slot * len(indices), (count - 1 - slot) * len(indices)
        rows.append(torch.nn.functional.pad(terms, margins, value=neutral))
    totals = _all_reduce(torch.cat(rows), _EXTREMES.get(ord, "sum"), ranks, [*tensors.values()])
    blocks = (totals.pow(1 / ord) if is_power else totals).split([len(row) for row in rows])
    norms: dict[int, Tensor] = {}
    for indices, (slot, count), block in zip(kinds.values(), slots, blocks, strict=True):
        for index, total in zip(indices, block.view(count, -1)[slot].unbind(), strict=True):
            own = tensors[index]._layout
            layout = _scalar_on(across.root if across else own.mesh, dtype or own.dtype)
            norms[index] = norm = Sharded._wrap(total.to(layout.dtype, copy=True), layout)
            norm._label = derive(1, label_of(tensors[index]))
    return norms


def _terms(parts: Sequence[Tensor], ord: float, wide: torch.dtype) -> Tensor:
    """The norms of the parts. An empty one stands for elements that change no norm."""
    blank = math.inf if ord < 0 else 0
    filled = [part if part.numel() else part.new_full((2,), blank) for part in parts]
    cast = wide if any(part.dtype != wide for part in parts) else None
    return torch.stack(torch._foreach_norm(filled, ord, dtype=cast))


def _all_reduce(terms: Tensor, by: str, ranks: tuple[int, ...], tensors: list[Sharded]) -> Tensor:
    if len(ranks) == 1:
        return terms
    announce(CommEvent("aten._foreach_norm", []))
    if terms.is_meta:
        return terms
    # A tensor on fewer ranks may be another on the rest.
    shared = {m for m in {t._layout.mesh for t in tensors} if set(ranks) <= set(m.ranks)}
    label = derive(0, *(label_of(tensor) for tensor in tensors if tensor._layout.mesh in shared))
    return funcol.wait_tensor(carrying(label, ranks, funcol.all_reduce, terms, by, ranks))
