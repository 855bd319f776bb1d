"""What one run of a model did: its operators, their tensors, and the calls of its modules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar, final

import torch
from torch import Tensor, nn

from dtensor._torch import Operator

_Item = TypeVar("_Item")


@final
@dataclass(eq=False, slots=True)
class Value:
    """A tensor between two writes."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    source: Node | None = None
    parameter: Tensor | None = None
    """The one that it is, or that it is made from alone, as a transposed or cast weight is."""
    users: list[Node] = field(default_factory=list)
    writes: list[Node] = field(default_factory=list)
    """Those to its memory. All its aliases share the list."""


@final
@dataclass(eq=False, slots=True)
class ModuleCall:
    name: str
    module: nn.Module
    parent: ModuleCall | None
    input: Value | None = None
    """Its first argument, if that is a tensor."""
    result: Any = None
    """All that it returned, with a `Value` for each tensor."""
    end: int = 0
    """The number of the first node after it."""
    experts: ModuleCall | None = None
    """This call or one around it, if that takes tokens and their routing."""
    doubt: str | None = None
    """Why the trace cannot tell what its own layers do, from some point on."""

    @property
    def output(self) -> Value | None:
        return self.result if isinstance(self.result, Value) else None

    def outwards(self) -> Iterator[ModuleCall]:
        call: ModuleCall | None = self
        while call is not None:
            yield call
            call = call.parent


@final
@dataclass(eq=False, slots=True)
class Node:
    """A call of an operator, with a `Value` for each tensor."""

    number: int
    op: Operator
    args: Any
    kwargs: dict[str, Any]
    operands: list[Value]
    call: ModuleCall
    doubt: str | None
    results: Any = None
    """As the operator nests them."""
    outputs: list[Value] = field(default_factory=list)

    def __lt__(self, other: Node) -> bool:
        return self.number < other.number

    def __str__(self) -> str:
        return f"{self.op.overloadpacket} in {self.call.name or 'the model'}"


@final
@dataclass(eq=False)
class Trace:
    nodes: list[Node] = field(default_factory=list)
    calls: list[ModuleCall] = field(default_factory=list)
    arguments: list[Value] = field(default_factory=list)
    uses: dict[int, list[Node]] = field(default_factory=dict)
    """By the `id` of a parameter: where what is made from it alone meets other tensors."""
    failure: Exception | None = None
    """The first that a part of the model raised."""


def reached(starts: Iterable[_Item], step: Callable[[_Item], Iterable[_Item]]) -> set[_Item]:
    """`starts`, and all that any number of steps lead to."""
    found = latest = set(starts)
    while latest := {after for item in latest for after in step(item)} - found:
        found |= latest
    return found


def after(value: Value) -> Iterator[Value]:
    return (output for node in value.users for output in node.outputs)


def before(value: Value) -> Iterator[Value]:
    yield from value.source.operands if value.source else ()
    # One step to the root of its aliases is enough to come by each write once.
    if value.source is None or not any(x.writes is value.writes for x in value.source.operands):
        yield from (node.outputs[0] for node in value.writes if node.outputs)
