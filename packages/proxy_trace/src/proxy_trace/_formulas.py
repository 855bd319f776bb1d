"""Symbolic sizes as plain data, which can be pickled and evaluated without SymPy."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from proxy_trace._checks import same_value
from proxy_trace._errors import refusal
from subclass_core._internals import expression_of

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class Apply:
    """A function of other formulas."""

    function: Callable[..., Any]
    operands: tuple["Formula", ...]

    def __eq__(self, other: object) -> bool:
        # `n * 2` and `n * 2.0` are different formulas.
        return (
            isinstance(other, Apply)
            and self.function is other.function
            and same_value(self.operands, other.operands)
        )


Formula: TypeAlias = bool | int | float | str | Apply
"""A string is the name of a symbol."""

# Both are keyed by the name of the SymPy class, so that SymPy need not be imported.
_FOLDS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    "And": operator.and_,
    "Or": operator.or_,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["FloorDiv", "CleanDiv"], operator.floordiv),
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], operator.truediv),
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], operator.pow),
    **dict.fromkeys(["floor", "FloorToInt"], math.floor),
    **dict.fromkeys(["ceiling", "CeilToInt"], math.ceil),
    **dict.fromkeys(["RoundToInt", "RoundDecimal"], round),
    "TruncToInt": math.trunc,
    "ToFloat": torch.sym_float,
    "Abs": operator.abs,
    "Identity": operator.pos,
    "Not": torch.sym_not,
    "Where": torch.sym_ite,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "OpaqueUnaryFn_sqrt": torch.sym_sqrt,
    "BitwiseFn_bitwise_and": operator.and_,
    "BitwiseFn_bitwise_or": operator.or_,
    "BitwiseFn_bitwise_xor": operator.xor,
}


def formula_of(number: Any) -> Formula:
    """The formula of a number as it was made, before any guard simplified it."""
    if isinstance(number, SYMBOLIC):
        return translate(expression_of(number, simplified=False))
    plain: Formula = number
    return plain


def translate(expression: Any) -> Formula:
    """The formula of a SymPy expression."""
    kind = type(expression).__name__
    if expression.is_Symbol:
        return str(expression.name)
    if kind in ("BooleanTrue", "BooleanFalse"):
        return bool(expression)
    if expression.is_Integer:
        return int(expression)
    if expression.is_Number:
        return float(expression)
    if kind == "Piecewise":
        *cases, (last, _) = (tuple(map(translate, case.args)) for case in expression.args)
        for value, condition in reversed(cases):
            last = Apply(torch.sym_ite, (condition, value, last))
        return last
    if kind == "Add" and (scale := math.lcm(*map(_denominator, expression.args))) > 1:
        return _divide(expression, scale)
    if kind == "Mul" and (scale := _denominator(expression)) > 1:
        return _divide(expression, scale)
    operands = tuple(map(translate, expression.args))
    if kind in _FOLDS:
        return functools.reduce(lambda left, right: Apply(_FOLDS[kind], (left, right)), operands)
    if kind in _FUNCTIONS:
        return Apply(_FUNCTIONS[kind], operands)
    if kind == "TruncToFloat":
        return Apply(torch.sym_float, (Apply(math.trunc, operands),))
    if kind == "IsNonOverlappingAndDenseIndicator":
        return Apply(dense_indicator, operands)
    raise refusal(
        f"The graph cannot compute the symbolic number {expression}.",
        "Compute it with tensor operators, or fix the sizes in it with int().",
    )


def evaluate(formula: Formula, symbols: Mapping[str, Any]) -> Any:
    if isinstance(formula, Apply):
        return formula.function(*[evaluate(operand, symbols) for operand in formula.operands])
    return symbols[formula] if isinstance(formula, str) else formula


def symbols_in(formula: Formula) -> set[str]:
    if isinstance(formula, Apply):
        return set().union(*map(symbols_in, formula.operands))
    return {formula} if isinstance(formula, str) else set()


def dense_indicator(*geometry: int) -> int:
    """1 if these sizes, followed by their strides, cover a block of memory exactly once."""
    rank, expected = len(geometry) // 2, 1
    for stride, size in sorted(zip(geometry[rank:], geometry[:rank], strict=True)):
        if size != 1 and stride != expected:
            return 0
        expected *= size
    return 1


def _denominator(term: Any) -> int:
    return int(getattr(term.as_coeff_Mul()[0], "q", 1))


def _divide(expression: Any, scale: int) -> Formula:
    """SymPy writes an exact `n // 2` as `n * (1/2)`, which would turn a size into a float."""
    whole = all(symbol.is_integer for symbol in expression.free_symbols)
    numerator = translate((expression * scale).expand())
    return Apply(exact_quotient if whole else operator.truediv, (numerator, scale))


def exact_quotient(numerator: Any, denominator: int) -> Any:
    """A quotient that stays an integer where it can."""
    return numerator / denominator if numerator % denominator else numerator // denominator
