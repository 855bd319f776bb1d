"""Rewrites an existing graph through a decomposition table."""

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node

from proxy_trace._errors import TraceError
from proxy_trace._formulas import SYMBOLIC
from proxy_trace._make_fx import make_fx
from proxy_trace._recording.recorder import Decompositions
from proxy_trace._torch import redispatches
from subclass_core._internals import pytree


class DecompositionInterpreter(Interpreter):
    """Runs `module`, and writes the ATen operators that it ran, decomposed, into `new_graph`.

    The new graph refers to the attributes of `module`, which gains any constant that a
    decomposition makes. It is a bare graph, so it does not check its arguments.

    Args:
        module: The graph module to run.
        new_graph: An empty graph. After `run`, `torch.fx.GraphModule(module, new_graph)` is the
            decomposed module.
        decomposition_table: Maps an operator to a function that is traced in its place.
        **kwargs: Passed on to `torch.fx.Interpreter`.

    Example:
        >>> import torch
        >>> from proxy_trace import DecompositionInterpreter
        >>> module, graph = torch.fx.symbolic_trace(lambda x: x.neg()), torch.fx.Graph()
        >>> table = {torch.ops.aten.neg.default: lambda x: x * -1}
        >>> DecompositionInterpreter(module, graph, table).run(torch.ones(1))
        tensor([-1.])
        >>> [node.name for node in graph.nodes]
        ['x', 'mul', 'output']
    """

    def __init__(
        self,
        module: GraphModule,
        new_graph: Graph,
        decomposition_table: Decompositions | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(module, **kwargs)
        self.new_graph = new_graph
        self.decomposition_table = decomposition_table or {}

    def run(
        self,
        *args: Any,
        initial_env: dict[Node, Any] | None = None,
        enable_io_processing: bool = True,
    ) -> Any:
        """Interpret the module on `args`, fill `new_graph`, and return the module's result.

        Args:
            *args: The module's arguments. The new graph holds for their sizes.
            initial_env: Values for some of the module's nodes, which are then not run.
            enable_io_processing: Whether the arguments and the result pass through the graph's
                `process_inputs` and `process_outputs`.

        Raises:
            TraceError: `new_graph` is not empty, a placeholder would get a container or a wrapper
                subclass, a result is such a subclass, or the module cannot be traced.
        """
        if len(self.new_graph.nodes):
            raise TraceError("`new_graph` already has nodes. Pass an empty torch.fx.Graph().")
        if enable_io_processing:
            args = tuple(self.graph.process_inputs(*args))
        interpret, results = super().run, []

        def function(*values: Any) -> Any:
            results.append(interpret(*values, initial_env=initial_env, enable_io_processing=False))
            return results[0]

        for value in args:
            if redispatches(type(value)) or not pytree.tree_is_leaf(value):
                raise _not_flat(value)
        trace = make_fx(function, self.decomposition_table, _error_on_data_dependent_ops=False)
        self._copy(trace(*args), results[0])
        return self.graph.process_outputs(results[0]) if enable_io_processing else results[0]

    def _copy(self, traced: GraphModule, result: Any) -> None:
        for leaf in pytree.tree_leaves(result):
            if redispatches(type(leaf)):
                raise _not_flat(leaf)
        names = (node.name for node in self.graph.find_nodes(op="placeholder"))
        known = {
            id(self.fetch_attr(n.target)): n.target for n in self.graph.find_nodes(op="get_attr")
        }
        for name, tensor in (*self.module.named_parameters(), *self.module.named_buffers()):
            known.setdefault(id(tensor), name)
        copies: dict[Node, Node] = {}
        for node in traced.graph.nodes:
            if node.op == "placeholder":
                copies[node] = self.new_graph.placeholder(next(names, node.name))
            elif node.op == "get_attr":
                value = getattr(traced, node.target)
                copies[node] = self.new_graph.get_attr(known.get(id(value)) or self._adopt(value))
            elif node.op == "output":
                self._add_output(result, [copies[n] for n in pytree.tree_leaves(node.args)])
                continue
            else:
                copies[node] = self.new_graph.node_copy(node, copies.__getitem__)
            copies[node].meta = dict(node.meta)

    def _add_output(self, result: Any, nodes: list[Node]) -> None:
        remaining = iter(nodes)
        computed = (torch.Tensor, *SYMBOLIC)
        self.new_graph.output(pytree.tree_map_only(computed, lambda _: next(remaining), result))

    def _adopt(self, constant: Any) -> str:
        index = 0
        while hasattr(self.module, name := f"_decomposition_constant{index}"):
            index += 1
        setattr(self.module, name, constant)
        return name


def _not_flat(value: Any) -> TraceError:
    return TraceError(
        f"A bare graph of operators cannot take or return a {type(value).__name__}. "
        "Use make_fx(module, decomposition_table), whose result does."
    )
