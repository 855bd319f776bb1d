"""`Call`: all that a transport needs to know about a collective, worked out once and cached."""

import enum
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, final

import torch

from funcol._arguments import (
    checked_reduction,
    checked_source,
    exchange_layout,
    gather_layout,
    scatter_layout,
    with_length,
)

WORD = 2**64


class Kind(enum.Enum):
    ALL_REDUCE = "all_reduce"
    ALL_GATHER = "all_gather_tensor"
    REDUCE_SCATTER = "reduce_scatter_tensor"
    ALL_TO_ALL = "all_to_all_single"
    BROADCAST = "broadcast"


class Operand(NamedTuple):
    """One rank's input, and that rank's place in its group."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    rank: int
    group_size: int


@final
@dataclass(slots=True, eq=False)
class Call:
    """One rank's part in a collective.

    The calls of a group fit together when their digests are equal and their balances add up to
    zero modulo 2**64. A balance credits each block that an all-to-all sends and debits each that
    it expects, so two words let every rank see a disagreement between any two.
    """

    kind: Kind
    operand: Operand
    result_shape: tuple[int, ...]
    reduction: str = ""
    dim: int = 0
    source: int = 0
    # Lengths along `dim` by rank: of the input's pieces, and of the result's.
    sent: tuple[int, ...] = ()
    received: tuple[int, ...] = ()
    # What is wrong on this rank alone. It spoils the digest, so that the others hear of it.
    fault: str = ""
    # The tensors that a coalesced call has packed into its one.
    packed: str = ""
    digest: int = field(init=False)
    balance: int = field(init=False)
    result_bytes: int = field(init=False)
    # The call in the engine's terms, filled in at its first use there.
    plan: bytes = b""
    # Makes its result. Filled in after the plan, at its first use in shared memory.
    allocate: Callable[[], torch.Tensor] | None = None
    # Its description, filled in at its first use on a GPU, which hands that back with a fault.
    text: str = ""
    # Set for one run at a time, by `_agreement/audit.py`.
    stamp: int = 0
    _hollow: "Call | None" = None

    def __post_init__(self) -> None:
        dtype, shape, rank, _ = self.operand
        self.result_bytes = math.prod(self.result_shape) * dtype.itemsize
        self.balance = 0
        shared: tuple[object, ...] = (shape, self.sent)
        if self.kind is Kind.ALL_GATHER:
            shared = (self.result_shape, self.received)
        elif self.kind is Kind.ALL_TO_ALL:
            shared = (shape[1:],)
            credit = sum(_digest(rank, peer, rows) for peer, rows in enumerate(self.sent))
            debit = sum(_digest(peer, rank, rows) for peer, rows in enumerate(self.received))
            self.balance = (credit - debit) % WORD
        spoiler = rank if self.fault else None
        facts = self.reduction, dtype, self.dim, self.source, self.packed
        self.digest = _digest(self.kind.value, *facts, shared, spoiler)

    def signed_words(self) -> list[int]:
        """Return the digest, the balance and the stamp as an int64 tensor can hold them."""
        words = self.digest, self.balance, self.stamp
        return [word - WORD * (word >= WORD // 2) for word in words]

    def without_data(self) -> "Call":
        """Return a call of no bytes that is compared, and named in errors, as this one is."""
        if (hollow := self._hollow) is None:
            nothing = self.operand._replace(dtype=torch.uint8, shape=(0,))
            self._hollow = hollow = all_reduce(nothing, "sum")
            hollow.digest, hollow.balance, hollow.text = self.digest, self.balance, str(self)
        hollow.stamp = self.stamp
        return hollow

    def __str__(self) -> str:
        if self.text:
            return self.text
        arguments = {
            Kind.ALL_REDUCE: self.reduction,
            Kind.ALL_GATHER: f"dim={self.dim}, sizes={list(self.received)}",
            Kind.REDUCE_SCATTER: f"{self.reduction}, dim={self.dim}, sizes={list(self.sent)}",
            Kind.ALL_TO_ALL: f"receives={list(self.received)}, sends={list(self.sent)}",
            Kind.BROADCAST: f"src={self.source}",
        }[self.kind]
        dtype = str(self.operand.dtype).removeprefix("torch.")
        text = f"{self.kind.value}({arguments}) {dtype}{list(self.operand.shape)}{self.packed}"
        return f"{text}, {self.fault}" if self.fault else text


def all_reduce(operand: Operand, reduction: str) -> Call:
    reduction = checked_reduction(reduction, operand.dtype)
    return Call(Kind.ALL_REDUCE, operand, operand.shape, reduction=reduction)


def all_gather(operand: Operand, dim: int, sizes: Sequence[int] | None) -> Call:
    dim, sizes = gather_layout(operand.shape, dim, sizes, operand.group_size)
    length, promised = operand.shape[dim], sizes[operand.rank]
    fault = "" if length == promised else f"whose length is {length} where sizes says {promised}"
    shape = with_length(operand.shape, dim, sum(sizes))
    return Call(Kind.ALL_GATHER, operand, shape, dim=dim, received=sizes, fault=fault)


def reduce_scatter(operand: Operand, reduction: str, dim: int, sizes: Sequence[int] | None) -> Call:
    reduction = checked_reduction(reduction, operand.dtype)
    dim, sizes = scatter_layout(operand.shape, dim, sizes, operand.group_size)
    shape = with_length(operand.shape, dim, sizes[operand.rank])
    return Call(Kind.REDUCE_SCATTER, operand, shape, reduction=reduction, dim=dim, sent=sizes)


def all_to_all(
    operand: Operand, received: Sequence[int] | None, sent: Sequence[int] | None
) -> Call:
    received, sent = exchange_layout(operand.shape, received, sent, operand.group_size)
    kept = sent[operand.rank] == received[operand.rank]
    fault = "" if kept else "which sends itself another number of rows than it expects"
    shape = with_length(operand.shape, 0, sum(received))
    return Call(Kind.ALL_TO_ALL, operand, shape, sent=sent, received=received, fault=fault)


def broadcast(operand: Operand, src: int) -> Call:
    source = checked_source(src, operand.group_size)
    return Call(Kind.BROADCAST, operand, operand.shape, source=source)


def coalesced(operand: Operand, request: tuple[Any, ...], shapes: Sequence[int]) -> Call:
    """`shapes` has, for each packed tensor, the dimension to split, its rank and its lengths."""
    numbers, texts = iter(shapes), []
    for dim in numbers:
        shape = [next(numbers) for _ in range(next(numbers))]
        texts.append(f"{shape} along {dim}" if dim else str(shape))
    call: Call = request[0](operand, *request[1:])
    return replace(call, packed=f", packed from {', '.join(texts)}")


def _digest(*facts: object) -> int:
    # Python's own hash of a string differs between processes.
    return int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=8).digest())
