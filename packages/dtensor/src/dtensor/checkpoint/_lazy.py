"""Tensors of which a region can be read without the rest: in a file, or rearranged from others."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import accumulate
from typing import final

import torch
from torch import Tensor

from dtensor._conversion.boxes import Region, cut, whole
from dtensor._layout.strides import contiguous_strides

_SMALL = 1 << 12  # Elements that are read faster than they are avoided.


class Lazy(ABC):
    """The methods take only regions that have elements."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    piece_bytes: float = 8 << 20
    """How much to ask for at once. Across a transpose, less would mean very short reads."""

    @abstractmethod
    def read(self, region: Region) -> Tensor:
        """The values, as a plain tensor."""

    def operands(self, region: Region) -> Sequence[tuple["Lazy", Region]]:
        """What `read` asks of other lazy tensors."""
        return ()


def volume(region: Region) -> int:
    return math.prod(map(len, region))


def halves(region: Region, dim: int) -> tuple[Region, Region]:
    middle = len(region[dim]) // 2
    return _with(region, dim, region[dim][:middle]), _with(region, dim, region[dim][middle:])


def leaves(lazy: Lazy, region: Region | None = None) -> Iterator[tuple[Lazy, Region]]:
    """The reads that reading `region`, by default everything, comes down to."""
    region = whole(lazy.shape) if region is None else region
    operands = lazy.operands(region) if volume(region) else ()
    if not operands:
        yield lazy, region
    for operand in operands:
        yield from leaves(*operand)


def values_of(lazy: Lazy) -> Tensor:
    if 0 in lazy.shape:
        return torch.empty(lazy.shape, dtype=lazy.dtype, device="cpu")
    return lazy.read(whole(lazy.shape))


@final
class Held(Lazy):
    """A tensor in memory. `values` is a plain one, and may be there only while it is read."""

    def __init__(self, like: Tensor, values: Tensor | None = None) -> None:
        self.shape, self.dtype, self.values = tuple(like.shape), like.dtype, values

    def read(self, region: Region) -> Tensor:
        assert self.values is not None, "it is given values before it is read"
        return cut(self.values, region)


@final
class Joined(Lazy):
    """`torch.cat`."""

    def __init__(self, parts: Sequence[Lazy], dim: int) -> None:
        first = parts[0].shape
        if any(p.shape[:dim] + p.shape[dim + 1 :] != first[:dim] + first[dim + 1 :] for p in parts):
            shapes = sorted({part.shape for part in parts})
            raise ValueError(f"tensors of the shapes {shapes} cannot be joined")
        self._parts, self._dim = parts, dim
        self._starts = list(accumulate((part.shape[dim] for part in parts), initial=0))
        self.shape = (*first[:dim], self._starts[-1], *first[dim + 1 :])
        self.dtype = reduce(torch.promote_types, {part.dtype for part in parts})
        self.piece_bytes = max(part.piece_bytes for part in parts)

    def read(self, region: Region) -> Tensor:
        values = [part.read(inner) for part, inner in self.operands(region)]
        return torch.cat(values, self._dim) if len(values) > 1 else values[0]

    def operands(self, region: Region) -> list[tuple[Lazy, Region]]:
        wanted, found = region[self._dim], []
        first, last = (bisect_right(self._starts, index) - 1 for index in (wanted[0], wanted[-1]))
        for number in range(first, last + 1):
            start, stop = self._starts[number : number + 2]
            if inner := range(max(wanted.start, start) - start, min(wanted.stop, stop) - start):
                found.append((self._parts[number], _with(region, self._dim, inner)))
        return found


@final
class Strided(Lazy):
    """`as_strided` of the elements of `base` in row-major order, which any view or reshape is."""

    def __init__(
        self, base: Lazy, shape: Sequence[int], strides: Sequence[int], offset: int = 0
    ) -> None:
        self._base, self._strides, self._offset = base, strides, offset
        self.shape, self.dtype = tuple(shape), base.dtype
        self.piece_bytes = max(base.piece_bytes, Lazy.piece_bytes)

    def read(self, region: Region) -> Tensor:
        cover, start = self._cover(region)
        if (dim := self._dim_to_split(region, cover)) is not None:
            return torch.cat([self.read(half) for half in halves(region, dim)], dim)
        values = self._base.read(cover).contiguous()
        steps = contiguous_strides(tuple(values.shape))
        strides = [_dot(self._index(stride), steps) for stride in self._strides]
        offset = _dot([at - side.start for at, side in zip(start, cover, strict=True)], steps)
        return values.view(-1)[offset:].as_strided([len(side) for side in region], strides)

    def operands(self, region: Region) -> list[tuple[Lazy, Region]]:
        cover, _ = self._cover(region)
        if (dim := self._dim_to_split(region, cover)) is None:
            return [(self._base, cover)]
        return [operand for half in halves(region, dim) for operand in self.operands(half)]

    def _cover(self, region: Region) -> tuple[Region, list[int]]:
        """A region of the base that contains `region`, and the index of its first element there."""
        start = self._index(self._offset + _dot([side.start for side in region], self._strides))
        low, high, sizes = list(start), list(start), self._base.shape
        for side, stride in zip(region, self._strides, strict=True):
            for dim, step in enumerate(self._index(stride)):
                high[dim] += (len(side) - 1) * step
        for dim in range(len(sizes) - 1, 0, -1):
            if high[dim] >= sizes[dim]:  # The elements run on into later rows.
                high[dim - 1] += high[dim] // sizes[dim]
                low[dim], high[dim] = 0, sizes[dim] - 1
        return tuple(range(a, b + 1) for a, b in zip(low, high, strict=True)), start

    def _dim_to_split(self, region: Region, cover: Region) -> int | None:
        """Where a few rows lie across a seam of the base, their cover is far larger than they."""
        if volume(cover) <= max(4 * volume(region), _SMALL):
            return None
        long = [dim for dim, side in enumerate(region) if len(side) > 1]
        return max(long, key=lambda dim: self._strides[dim])

    def _index(self, position: int) -> list[int]:
        index = []
        for step in contiguous_strides(self._base.shape):
            index.append(position // step)
            position %= step
        return index


def _dot(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(a * b for a, b in zip(first, second, strict=True))


def _with(region: Region, dim: int, side: range) -> Region:
    return (*region[:dim], side, *region[dim + 1 :])
