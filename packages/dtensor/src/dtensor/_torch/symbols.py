"""Reading symbolic sizes, and computing with them out of a tracer's sight."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from dtensor._torch import without_modes
from subclass_core._internals import FakeTensorMode, active_proxy_mode, enable_python_dispatcher


def size_hint(size: Any) -> int:
    """The example value of a size that may be symbolic, with no guard on it (2.0+)."""
    if type(size) is int:
        return size
    hint = size.node.hint
    return 2 if hint is None else int(hint)


def constant_of(size: Any) -> int | None:
    """The value of a symbolic size that guards have left only one (2.2+)."""
    expression = size.node.expr
    return int(expression) if expression.is_number else None


def follows_from_guards(condition: Any) -> bool:
    """Whether a symbolic condition is certain. Whoever made its symbols loaded this module."""
    return torch.fx.experimental.symbolic_shapes.statically_known_true(condition)


def with_symbols_at(size: Any, value: int) -> int:
    """What a symbolic size comes to if each symbol is `value`, with no guard (2.0+)."""
    expression = size.node.expr
    try:
        return int(expression.subs(dict.fromkeys(expression.free_symbols, value)))
    except ZeroDivisionError:
        return value


@contextlib.contextmanager
def symbolic_tensors(symbol: Any) -> Iterator[None]:
    """`fake_tensors`, whose sizes may be symbols of the trace that `symbol` belongs to (2.4+).

    Only Python's meta kernels leave sizes symbolic. What depends on values raises, since a symbol
    for it would belong to no operator of the graph.
    """
    shape_env = symbol.node.shape_env
    before = len(shape_env.pending_fresh_unbacked_symbols)
    with (
        without_modes(),
        enable_python_dispatcher(),
        FakeTensorMode(shape_env=shape_env),
    ):
        try:
            yield
        finally:
            made = shape_env.pending_fresh_unbacked_symbols[before:]
            del shape_env.pending_fresh_unbacked_symbols[before:]
    if made:
        raise NotImplementedError("The size of a result depends on values.")


def size_tracker(given: Sequence[Any]) -> Callable[[Any], Any]:
    """A function from a size that was computed out of a tracer's sight to one that it has seen.

    PyTorch's tracer looks an unseen size up by its symbols. Arithmetic on it can then replace a
    symbol's entry by one that depends on itself, which ends in a `RecursionError` (2.10+).
    """
    mode = active_proxy_mode()
    if mode is None or not given:
        return lambda size: size
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    class Arithmetic(PythonReferenceAnalysis):
        # PyTorch's would answer with a SymPy expression. CUDA's attention pads by such a quotient.
        int_truediv = staticmethod(PythonReferenceAnalysis.truediv)

    seen = {size.node.expr: size for size in given if isinstance(size, torch.SymInt)}

    def tracked(size: Any) -> Any:
        if type(size) is int:
            return size
        expression, entries = size.node.expr, mode.tracer.sympy_expr_tracker
        if expression not in seen and expression.free_symbols <= entries.keys():
            symbols = {s: seen.get(s, entries[s].value) for s in expression.free_symbols}
            seen[expression] = sympy_interp(Arithmetic, symbols, expression)
        return seen.get(expression, size)

    return tracked
