"""Element-wise operators as formulas, which the kernel in kernels/maps.h evaluates in float32."""

import enum
import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from proxy_trace._internals import View

Code = enum.IntEnum(
    "Code", "LOAD NUMBER ADD SUB MUL DIV LARGER WHERE NEG SQRT EXP TANH ERF ROUND", start=0
)


@dataclass(frozen=True, slots=True)
class Term:
    code: Code
    parts: tuple["Term", ...] = ()
    leaf: Any = None
    """The view that it loads, or the bits of its number."""

    def __add__(self, other: Any) -> "Term":
        return applied(Code.ADD, self, other)

    def __sub__(self, other: Any) -> "Term":
        return applied(Code.SUB, self, other)

    def __mul__(self, other: Any) -> "Term":
        return applied(Code.MUL, self, other)

    def __truediv__(self, other: Any) -> "Term":
        return applied(Code.DIV, self, other)

    def in_order(self, found: dict["Term", None] | None = None) -> dict["Term", None]:
        """Its distinct terms, each after its parts."""
        found = {} if found is None else found
        if self not in found:
            for part in self.parts:
                part.in_order(found)
            found[self] = None
        return found

    def views(self) -> Iterator[View]:
        return (each.leaf for each in self.in_order() if each.code is Code.LOAD)

    def reading(self, others: dict[View, View]) -> "Term":
        if self.code is Code.LOAD:
            return load(others[self.leaf])
        return Term(self.code, tuple([part.reading(others) for part in self.parts]), self.leaf)


def bits_of(number: float) -> int:
    (bits,) = struct.unpack("q", struct.pack("d", number))
    return int(bits)


def load(view: View) -> Term:
    return Term(Code.LOAD, (), view)


def term(value: Term | float) -> Term:
    return value if isinstance(value, Term) else Term(Code.NUMBER, (), bits_of(value))


def applied(code: Code, *parts: Term | float) -> Term:
    return Term(code, tuple(map(term, parts)))


def exp(x: Term) -> Term:
    return applied(Code.EXP, x)


def rsqrt(x: Term) -> Term:
    return term(1) / applied(Code.SQRT, x)


def _scaled(x: Term | float, alpha: float) -> Term | float:
    return x if alpha == 1 else term(x) * alpha


def _power(x: Term, exponent: Any) -> Term | None:
    powers = {2: x * x, 3: x * x * x, 0.5: applied(Code.SQRT, x), -0.5: rsqrt(x), -1: term(1) / x}
    return powers.get(exponent)


def _gelu(x: Term, approximate: str = "none") -> Term:
    if approximate == "tanh":
        inner = (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)
        return x * 0.5 * (applied(Code.TANH, inner) + 1)
    return x * 0.5 * (applied(Code.ERF, x * math.sqrt(0.5)) + 1)


_FORMULAS: dict[str, Callable[..., Term | None]] = {
    "add.Tensor add.Scalar": lambda x, y, alpha=1: term(x) + _scaled(y, alpha),
    "sub.Tensor sub.Scalar": lambda x, y, alpha=1: term(x) - _scaled(y, alpha),
    "rsub.Scalar": lambda x, y, alpha=1: term(y) - _scaled(x, alpha),
    "mul.Tensor mul.Scalar": lambda x, y: term(x) * y,
    "div.Tensor div.Scalar": lambda x, y: term(x) / y,
    "pow.Tensor_Scalar": _power,
    "neg.default": lambda x: applied(Code.NEG, x),
    "sqrt.default": lambda x: applied(Code.SQRT, x),
    "rsqrt.default": rsqrt,
    "reciprocal.default": lambda x: term(1) / x,
    "exp.default": exp,
    "tanh.default": lambda x: applied(Code.TANH, x),
    "sigmoid.default": lambda x: term(1) / (exp(applied(Code.NEG, x)) + 1),
    "silu.default": lambda x: x / (exp(applied(Code.NEG, x)) + 1),
    "gelu.default": _gelu,
    "relu.default": lambda x: applied(Code.LARGER, x, 0),
    "where.self": lambda mask, x, y: applied(Code.WHERE, mask, x, y),
    "masked_fill.Scalar": lambda x, mask, value: applied(Code.WHERE, mask, value, x),
    "clone.default _to_copy.default lift_fresh_copy.default": lambda x, **_: x,
    "copy.default": lambda _, x, non_blocking=False: term(x),
}
FORMULAS = {name: formula for names, formula in _FORMULAS.items() for name in names.split()}
"""By the name of an operator, which also stands for the one that works in place."""
