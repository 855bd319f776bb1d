"""Computes symbolic numbers in the graph, and collects what the trace assumed about them."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from proxy_trace._checks import check_condition
from proxy_trace._errors import refusal, user_line
from proxy_trace._formulas import (
    SYMBOLIC,
    Apply,
    Formula,
    exact_quotient,
    symbols_in,
    translate,
)
from proxy_trace._sizes import Guard
from proxy_trace._torch import has_symbolic_sizes
from subclass_core._internals import expression_of

aten = torch.ops.aten


class Sizes:
    """The node for each symbolic number.

    A number is rebuilt from its expression when an operator takes it, so the arithmetic that
    PyTorch does on sizes for its own purposes costs no nodes.
    """

    def __init__(self, graph: Graph, call: Callable[..., Node]) -> None:
        self._graph, self._call = graph, call
        self._env: Any = None
        self._nodes: dict[Formula, Node] = {}
        self._added: list[Node] = []
        self._asserted: set[Any] = set()
        self.follows_data = False
        """Whether some symbol stands for a value or a length that depends on data."""

    def define(self, value: Any, node: Node) -> None:
        """Take the new symbols of `value` from `node` now, before a write can reshape it."""
        if isinstance(value, SYMBOLIC):
            self._env = value.node.shape_env
            formula = translate(expression_of(value, simplified=False))
            self._nodes.setdefault(formula, node)
            if isinstance(value, torch.SymBool):  # It has the form `symbol == 1`.
                for name in symbols_in(formula) - self._nodes.keys():
                    self._read(name, torch.sym_ite, (node, 1, 0), torch.sym_ite(value, 1, 0))
        elif isinstance(value, torch.Tensor) and has_symbolic_sizes(value):
            reads = [(aten.sym_size.int, value.shape)]
            if value.layout == torch.strided:
                reads.append((aten.sym_stride.int, value.stride()))  # type: ignore[arg-type]
            for op, numbers in reads:
                for dim, number in enumerate(numbers):
                    self._define_symbol(number, op, (node, dim))
            if value.layout == torch.strided:
                offset = value.storage_offset()
                self._define_symbol(offset, aten.sym_storage_offset.default, (node,))

    def node_of(self, number: Any) -> Any:
        """The node that computes `number`, or the constant that guards have made of it."""
        formula = translate(expression_of(number, simplified=True))
        if not symbols_in(formula) <= self._nodes.keys():
            formula = translate(expression_of(number, simplified=False))
        result = self._emit(formula)
        if isinstance(number, torch.SymFloat) and isinstance(result, int):
            return float(result)
        return result

    def assert_assumptions(self) -> None:
        """Add a check for each new assumption about a symbol that depends on data."""
        if self._env is None:
            return
        for assertions in list(self._env.deferred_runtime_asserts.values()):
            for assertion in assertions:
                if assertion.expr in self._asserted:
                    continue
                formula = translate(assertion.expr)
                if symbols_in(formula) <= self._nodes.keys():
                    self._asserted.add(assertion.expr)
                    arguments = (self._emit(formula), str(assertion.expr), user_line())
                    self._call(check_condition, arguments)

    def guards(self, known: set[str]) -> tuple[Guard, ...]:
        """Every condition on the `known` symbols. A borrowed environment also has others."""
        if self._env is None:
            return ()
        found = [Guard(translate(guard.expr), str(guard.expr)) for guard in self._env.guards]
        for symbol, value in self._env.replacements.items():
            equal = Apply(operator.eq, (symbol.name, translate(value)))
            found.append(Guard(equal, f"{symbol} == {value}"))
        bounds = []
        for symbol, limits in self._env.var_to_range.items():
            ends = (operator.ge, ">=", limits.lower), (operator.le, "<=", limits.upper)
            bounds += [
                Guard(Apply(compare, (symbol.name, int(limit))), f"{symbol} {sign} {limit}")
                for compare, sign, limit in ends
                if limit.is_Integer
            ]
        # Bounds go first: other guards may divide by a size.
        return tuple(guard for guard in bounds + found if symbols_in(guard.formula) <= known)

    def erase_unused(self) -> None:
        for node in reversed(self._added):
            if not node.users:
                self._graph.erase_node(node)

    def _define_symbol(self, number: Any, op: Any, args: tuple[Any, ...]) -> None:
        if isinstance(number, torch.SymInt):
            self._env = number.node.shape_env
            expression = expression_of(number, simplified=False)
            if expression.is_Symbol and expression.name not in self._nodes:
                self._read(expression.name, op, args, number)

    def _read(self, name: str, target: Any, args: tuple[Any, ...], value: Any) -> None:
        node = self._nodes[name] = self._call(target, args)
        node.meta["val"] = value
        self._added.append(node)

    def _emit(self, formula: Formula) -> Any:
        if not isinstance(formula, Apply | str):
            return formula
        if (node := self._nodes.get(formula)) is not None:
            return node
        if isinstance(formula, str):
            raise refusal(
                f"The symbolic number {formula} does not come from the function's arguments.",
                "Pass the tensor whose size it is as an argument.",
            )
        operands = tuple(map(self._emit, formula.operands))
        values = [item.meta["val"] if isinstance(item, Node) else item for item in operands]
        # Outside guards, a fraction only comes from a division that is known to be exact.
        function = operator.floordiv if formula.function is exact_quotient else formula.function
        node = self._call(function, operands)
        self._added.append(node)
        with self._env.suppress_guards():
            node.meta["val"] = function(*values)
        self._nodes[formula] = node
        return node
