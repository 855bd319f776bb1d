"""The three kernels in packages/dtensor/kernels, whose headers give the order of their words."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

import torch

from dtensor._capture.formulas import Code, Term, bits_of
from dtensor._capture.strides import coalesced
from dtensor._layout.strides import contiguous_strides
from dtensor._rules.products import KINDS
from proxy_trace._internals import Buffer, Sizes, Step, View

MOST_DIMS, MOST_OPERANDS, MOST_REGISTERS, MOST_ROWS = 12, 16, 48, 32
TYPES = KINDS | {torch.bool: 2, torch.int64: 3}


class Words(NamedTuple):
    kind: int
    operands: list[View]
    """The first has the kernel's sizes."""
    options: list[int]


class Ending(enum.IntEnum):
    STORED = 0
    INDEXED = 1
    SUMMED = 2
    LARGEST = 3


class Index(NamedTuple):
    """Where along one dimension of a result each row goes."""

    positions: View
    limit: int
    stride: int


@dataclass
class Map:
    """All its views have one size."""

    target: View
    formula: Term
    ending: Ending = Ending.STORED
    index: Index | None = None

    def __post_init__(self) -> None:
        given = [*self.formula.views(), *(self.index[:1] if self.index else ())]
        self.target, *views = coalesced([self.target, *given], self.ending is not Ending.STORED)
        self.formula = self.formula.reading(dict(zip(given, views, strict=True)))
        self.index = self.index and self.index._replace(positions=views[-1])

    def step(self) -> Step:
        reads = (self.target, *self.formula.views(), *(self.index[:1] if self.index else ()))
        return Step(self, reads, writes=[self.target])

    def words(self) -> Words:
        operands, registers = [self.target], dict[Term, int]()
        options = [int(self.ending), *(self.index[1:] if self.index else (0, 0))]
        for each in self.formula.in_order():
            if each.code is Code.LOAD:
                fields = [len(operands)]
                operands.append(each.leaf)
            else:
                fields = [registers[part] for part in each.parts] or [each.leaf]
            options += [each.code, *(fields * 3)[:3]]
            registers[each] = len(registers)
        return Words(0, [*operands, *(self.index[:1] if self.index else ())], options)


@dataclass
class Product:
    """Its last dimensions are the rows, the columns and the depth."""

    rows: View
    parts: list[list[View]]
    """For each product of those rows: its result, its matrix and perhaps a bias."""
    threads: int = 1

    def step(self) -> Step:
        return Step(self, tuple(self.words().operands), writes=[part[0] for part in self.parts])

    def words(self) -> Words:
        options = [word for part in self.parts for word in (part[0].size[-2], len(part) - 2)]
        return Words(
            1,
            [self.rows, *(view for part in self.parts for view in part)],
            [self.threads, *options],
        )


@dataclass
class Attention:
    operands: list[View]
    """The result, the queries, keys and values, room for the scores, and perhaps a mask."""
    scale: float

    def step(self) -> Step:
        return Step(self, tuple(self.operands), writes=[self.operands[0], self.operands[4]])

    def words(self) -> Words:
        return Words(2, self.operands, [bits_of(self.scale)])


Kernel = Map | Product | Attention


def temporary(size: Sizes) -> View:
    """New memory, in float32."""
    stride = tuple(contiguous_strides(size))
    return Buffer(size, stride, torch.float32, torch.device("cpu")).whole
