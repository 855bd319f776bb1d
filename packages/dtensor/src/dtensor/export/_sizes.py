"""The fake values and the symbolic sizes of a rank's graph."""

import operator
from typing import Any, final

import torch
from torch import Tensor
from torch.fx import Graph, Node

from dtensor._layout.sizes import SYMBOLS
from dtensor._planning.call import flattened, map_nested
from dtensor.export._fragments import add_call
from dtensor.export._torch import expression_of, forked_fake_mode, number_for


@final
class Sizes:
    """Copies the values of `source` into a fake mode of its own, and finds a node for each symbol.

    Attributes:
        nodes: The node that computes each symbol, by its expression.
    """

    def __init__(self, source: Graph) -> None:
        values = list(flattened([node.meta.get("val") for node in source.nodes]))
        self.mode = forked_fake_mode([value for value in values if isinstance(value, Tensor)])
        self.nodes: dict[Any, Node] = {}

    def copied(self, value: Any) -> Any:
        """`value`, from a node of the source graph, in this mode."""
        return map_nested(self._copied, value)

    def _copied(self, value: Any) -> Any:
        if isinstance(value, SYMBOLS):
            return number_for(self.mode, expression_of(value), value)
        if not isinstance(value, Tensor):
            return value
        if value.layout != torch.strided:
            return self.mode.from_tensor(value, static_shapes=True)
        shape, stride = (list(map(self._copied, sizes)) for sizes in (value.shape, value.stride()))
        with self.mode:
            return torch.empty_strided(shape, stride, dtype=value.dtype, device=value.device)

    def define(self, node: Node) -> None:
        """Read the symbols that first appear in the value of `node`."""
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt | torch.SymFloat) and self._is_new(value):
            self._solve(node)
        elif isinstance(value, Tensor):
            for dim, size in enumerate(value.shape):
                if isinstance(size, torch.SymInt) and self._is_new(size):
                    self._solve(add_call(torch.ops.aten.sym_size.int, node, dim))

    def _is_new(self, number: Any) -> bool:
        symbols = expression_of(number).free_symbols
        return len(symbols) == 1 and not symbols <= self.nodes.keys()

    def _solve(self, node: Node) -> None:
        """A dynamic dimension is a symbol, or `scale * symbol + shift`."""
        shift, term = expression_of(node.meta["val"]).as_coeff_Add()
        scale, symbol = term.as_coeff_Mul()
        if not (symbol.is_Symbol and scale.is_Integer and shift.is_Integer):
            return
        if shift != 0:
            node = add_call(operator.sub, node, int(shift))
        if scale != 1:
            node = add_call(operator.floordiv, node, int(scale))
        self.nodes[symbol] = node
