"""How a tensor lies along one mesh dimension: split, copied, or awaiting a reduction."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import final

import torch

from dtensor._errors import ShardingError
from dtensor._torch.dynamo import ConstantBase, register_constant

REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor")

Sections = tuple[tuple[int, int], ...]
"""The (period, unit) of each section of a pattern that repeats along a dimension."""


class Placement(ConstantBase):
    """How a tensor lies along one mesh dimension: a `Shard`, `Replicate` or `Partial`.

    Placements are values, which can be compared and hashed. There are no other kinds.
    """

    __slots__ = ()

    def is_shard(self, dim: int | None = None) -> bool:
        """Whether this is a `Shard`.

        Args:
            dim: If given, the tensor dimension that it must split.
        """
        return isinstance(self, Shard) and dim in (None, self.dim)

    def is_replicate(self) -> bool:
        """Whether this is `Replicate`."""
        return isinstance(self, Replicate)

    def is_partial(self, reduce_op: str | None = None) -> bool:
        """Whether this is a `Partial`.

        Args:
            reduce_op: If given, the reduction that must be pending.
        """
        return isinstance(self, Partial) and reduce_op in (None, self.reduce_op)

    def __fx_repr__(self) -> tuple[str, dict[str, type]]:
        """How a graph's code spells this placement, and the names that it needs."""
        return repr(self), {type(self).__name__: type(self)}


@final
@dataclass(frozen=True, repr=False)
class Shard(Placement):
    """Each rank holds a part of tensor dimension `dim`.

    Each run of `period` elements is dealt out in whole units, with the sizes of `torch.chunk`.
    Shards may be uneven or empty. A tensor reports its split in the simplest spelling that deals
    alike, which need not be the one that it was given.

    Args:
        dim: The tensor dimension. A negative one counts from the end.
        unit: How many elements stay together, as the 64 of an attention head. It must divide
            the period.
        period: The length after which dealing starts again, as for each third of a fused
            query-key-value weight; by default the whole dimension, which it must divide. A tuple
            describes a run made of sections, and `unit` may then have an entry for each, as in
            `Shard(0, unit=(192, 64, 64), period=(576, 192, 192))`.

    Raises:
        ShardingError: `dim` is not an integer, a size is not a positive one, or the tuples differ
            in length.

    Example:
        >>> import torch, funcol
        >>> from dtensor import Shard, distribute_tensor, init_device_mesh
        >>> def part(shard):
        ...     mesh = init_device_mesh("cpu", (2,))
        ...     return distribute_tensor(torch.arange(6), mesh, [shard]).to_local().tolist()
        >>> funcol.simulate(part, 2, args=[Shard(0)])
        [[0, 1, 2], [3, 4, 5]]
        >>> funcol.simulate(part, 2, args=[Shard(0, unit=2)])
        [[0, 1, 2, 3], [4, 5]]
        >>> funcol.simulate(part, 2, args=[Shard(0, period=2)])
        [[0, 2, 4], [1, 3, 5]]
    """

    dim: int
    _: KW_ONLY
    unit: int | tuple[int, ...] = 1
    period: int | tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if type(self.dim) is not int:
            raise ShardingError(f"Shard takes a tensor dimension, an integer; got {self.dim!r}.")
        if self.period is None and type(self.unit) is int and self.unit > 0:
            return
        units = _positive_sizes("unit", self.unit)
        periods = () if self.period is None else _positive_sizes("period", self.period)
        if len(units) == 1:
            units *= max(len(periods), 1)
        elif len(units) != len(periods):
            raise ShardingError(
                f"Shard got unit={self.unit} and period={self.period}. A tuple of units needs a "
                "tuple of as many periods: one entry for each section."
            )
        if periods:
            periods, units = zip(*shortest_pattern(tuple(zip(periods, units, strict=True))))  # noqa: B905
        single = len(units) == 1
        object.__setattr__(self, "unit", units[0] if single else units)
        if periods:
            object.__setattr__(self, "period", periods[0] if single else periods)

    @classmethod
    def of_sections(cls, dim: int, sections: Sections) -> Shard:
        """The split that repeats `sections`.

        Args:
            dim: The tensor dimension.
            sections: The (period, unit) of each section.
        """
        periods, units = zip(*sections, strict=True)
        return cls(dim, unit=units, period=periods)

    @staticmethod
    def local_shard_size_and_offset(
        curr_local_size: int, num_chunks: int, rank: int
    ) -> tuple[int, int]:
        """The length and the start of one part under a `Shard` with no unit or period.

        Args:
            curr_local_size: The length of the dimension.
            num_chunks: The number of parts.
            rank: Which part.
        """
        most = (curr_local_size + num_chunks - 1) // num_chunks
        start = torch.sym_min(most * rank, curr_local_size)
        return torch.sym_min(most, curr_local_size - start), start

    @property
    def is_plain(self) -> bool:
        """Whether this is `Shard(dim)`, with the default unit and period."""
        return self.period is None and type(self.unit) is int and self.unit == 1

    def sections(self, length: int) -> Sections:
        """The (period, unit) of each section of the pattern that this split repeats.

        Args:
            length: The size of the dimension, which is the period of a split that has none.
        """
        if isinstance(self.unit, tuple):
            assert isinstance(self.period, tuple), "several units have a period each"
            return tuple(zip(self.period, self.unit, strict=True))
        assert not isinstance(self.period, tuple), "several periods have a unit each"
        return ((length if self.period is None else self.period, self.unit),)

    def along(self, dim: int) -> Shard:
        """The same split of another dimension.

        Args:
            dim: That tensor dimension.
        """
        return self if dim == self.dim else Shard(dim, unit=self.unit, period=self.period)

    def _options(self) -> str:
        unit = "" if self.unit == 1 else f", unit={self.unit}"
        return unit if self.period is None else f"{unit}, period={self.period}"

    def __repr__(self) -> str:
        return f"Shard(dim={self.dim}{self._options()})"

    def __str__(self) -> str:
        return f"S({self.dim}{self._options()})"


@final
@dataclass(frozen=True)
class Replicate(Placement):
    """Every rank holds the same values.

    Example:
        >>> import torch, funcol
        >>> from dtensor import Replicate, distribute_tensor, init_device_mesh
        >>> def main():
        ...     mesh = init_device_mesh("cpu", (2,))
        ...     return distribute_tensor(torch.arange(3), mesh, [Replicate()]).to_local()
        >>> funcol.simulate(main, 2)
        [tensor([0, 1, 2]), tensor([0, 1, 2])]
    """

    def __str__(self) -> str:
        return "R"


@final
@dataclass(frozen=True)
class Partial(Placement):
    """Every rank holds a term of the whole shape, and the tensor is the reduction of the terms.

    The reduction stays pending through operators that are linear in it. Any other carries it out
    first.

    Args:
        reduce_op: "sum", "avg", "product", "min", "max", "band", "bor" or "bxor".

    Raises:
        ShardingError: `reduce_op` is none of these.

    Example:
        >>> import torch, funcol
        >>> from dtensor import DTensor, Partial, init_device_mesh
        >>> def main():
        ...     mesh = init_device_mesh("cpu", (2,))
        ...     term = torch.tensor([1, 10]) * (mesh.get_rank() + 1)
        ...     x = DTensor.from_local(term, mesh, [Partial()])
        ...     return x.to_local().tolist(), x.tolist()
        >>> funcol.simulate(main, 2)
        [([1, 10], [3, 30]), ([2, 20], [3, 30])]
    """

    reduce_op: str = "sum"

    def __post_init__(self) -> None:
        if self.reduce_op not in REDUCTIONS:
            raise ShardingError(
                f"Partial got the reduction {self.reduce_op!r}. Use one of {', '.join(REDUCTIONS)}."
            )

    def __str__(self) -> str:
        return f"P({self.reduce_op})"


REPLICATE = Replicate()

_QUERIES = ("is_shard", "is_replicate", "is_partial", "__eq__", "__ne__", "__repr__", "__str__")
register_constant(Shard, (*_QUERIES, "dim", "unit", "period", "is_plain", "along", "sections"))
register_constant(Replicate, _QUERIES)
register_constant(Partial, (*_QUERIES, "reduce_op"))


def reductions_commute(placements: tuple[Placement, ...] | list[Placement]) -> bool:
    """Whether the pending reductions among `placements` give one value in any order."""
    kinds = {p.reduce_op for p in placements if isinstance(p, Partial)}
    return len(kinds) < 2 or kinds == {"sum", "avg"}


def shortest_pattern(sections: Sections) -> Sections:
    """The shortest prefix of `sections` whose repetition gives them all."""
    count = len(sections)
    for size in range(1, count):
        if count % size == 0 and sections[:size] * (count // size) == sections:
            return sections[:size]
    return sections


def _positive_sizes(name: str, value: object) -> tuple[int, ...]:
    sizes = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not sizes or not all(
        isinstance(size, torch.SymInt) or (type(size) is int and size > 0) for size in sizes
    ):
        raise ShardingError(
            f"Shard got {name}={value!r}. Give a positive integer, or a tuple of them."
        )
    return sizes
