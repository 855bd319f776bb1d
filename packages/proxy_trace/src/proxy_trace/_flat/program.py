"""A flat program: steps that read and write views of buffers. No step only makes a view."""

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

Sizes = tuple[int, ...]


@dataclass(eq=False, slots=True)
class Buffer:
    """A tensor that the program is given, holds or makes."""

    size: Sizes
    stride: Sizes
    dtype: torch.dtype
    device: torch.device
    argument: int | None = None
    """Its position among the tensors that a call passes."""
    value: Tensor | None = None
    """The tensor itself, if it is the same one in every run."""
    original: Tensor | None = None
    """The tensor around the function, of which that one is an alias."""
    is_shared: bool = False
    """Whether other code can get at its memory, so that it may overlap any other such buffer."""

    @property
    def memory(self) -> "Buffer | None":
        """Equal for buffers that may overlap."""
        return None if self.is_shared else self

    @property
    def whole(self) -> "View":
        return View(self, 0, self.size, self.stride)

    @property
    def extent(self) -> int:
        return self.whole.end


@dataclass(slots=True, unsafe_hash=True)
class View:
    """Its offset counts from the first element of its buffer."""

    buffer: Buffer
    offset: int
    size: Sizes
    stride: Sizes

    @property
    def end(self) -> int:
        """The offset after its last element."""
        if 0 in self.size:
            return 0
        return (
            self.offset + 1 + sum((n - 1) * s for n, s in zip(self.size, self.stride, strict=True))
        )


class Effect(enum.Enum):
    """What a step does beside giving its results and making its writes."""

    NONE = enum.auto()
    ONCE = enum.auto()
    """Something that need not be done again for the same operands."""
    ANY = enum.auto()


class Check(NamedTuple):
    """The Python value that a step gave when it was recorded, and the line that read it."""

    expected: Any
    where: str


@dataclass(eq=False, slots=True)
class Step:
    """A call, with views in the place of tensors."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    results: Buffer | list[Buffer | None] | None = None
    """The new tensors that it returns."""
    writes: list[View] = field(default_factory=list)
    effect: Effect = Effect.NONE
    check: Check | None = None
    may_raise: bool = False
    """Whether it raises for some values, so that it runs even if nothing reads its results."""
    is_opaque: bool = False
    """Whether it may keep its operands, and write to those of its earlier calls."""
    reads: list[View] = field(init=False)
    """All of its operands."""

    def __post_init__(self) -> None:
        self.reads = list(views_in((self.args, list(self.kwargs.values()))))

    @property
    def made(self) -> list[Buffer]:
        results = self.results
        return list(filter(None, results if isinstance(results, list) else [results]))

    @property
    def is_seen(self) -> bool:
        """Whether anything outside the program could tell that it has run."""
        return self.effect is Effect.ANY or any(view.buffer.is_shared for view in self.writes)

    @property
    def written_memories(self) -> list[Buffer | None]:
        return [view.buffer.memory for view in self.writes] + [None] * self.is_opaque

    def redirect(self, others: dict[Buffer, Buffer]) -> None:
        """Use other buffers, which lie as these do."""
        for view in self.reads:
            view.buffer = others.get(view.buffer, view.buffer)


@dataclass
class Flat:
    steps: list[Step]
    outputs: list[View]

    def changing(self) -> set[Buffer]:
        """The buffers that do not keep the values that they were made with, for all we know."""
        written = (view for step in self.steps for view in step.writes)
        return {view.buffer for view in (*written, *self.outputs)}


def views_in(value: Any) -> Iterator[View]:
    for item in value:
        if type(item) is View:
            yield item
        elif isinstance(item, list | tuple):
            yield from views_in(item)


def with_views(value: Any, change: Callable[[View], Any]) -> Any:
    """`value`, with tuples for its lists, and each view replaced."""
    if isinstance(value, list | tuple):
        return tuple([with_views(item, change) for item in value])
    return change(value) if type(value) is View else value


def tensor_of(view: View) -> Tensor:
    """For a view of a buffer that has its value."""
    value = view.buffer.value
    assert value is not None
    return value.as_strided(view.size, view.stride, value.storage_offset() + view.offset)
