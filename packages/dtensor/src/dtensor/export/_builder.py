"""A rank's graph under construction.

A value in it is a node where all ranks hold the whole tensor, and a `Part` where they do not. A
call on parts runs on DTensors, as in eager code, and what that does locally joins the graph.
"""

from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, final

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.sizes import SYMBOLS, known
from dtensor._planning.call import flattened, map_nested
from dtensor._tensor import DTensor
from dtensor.export._dependence import connect, is_inexact
from dtensor.export._fragments import add_call, trace_fragment
from dtensor.export._sizes import Sizes

aten = torch.ops.aten

_PROVENANCE = ("nn_module_stack", "stack_trace", "torch_fn", "source_fn_stack", "custom")


@final
@dataclass(frozen=True, eq=False)
class Part:
    """This rank's part of a tensor."""

    node: Node
    layout: Layout


@final
class Builder:
    """Adds calls to `graph`.

    Attributes:
        constants: The placeholders that local operators need, such as indices, and their values.
        origin: The node of the source graph that new nodes stand for.
    """

    def __init__(self, source: Graph, mesh: DeviceMesh) -> None:
        self.graph, self.mesh, self.sizes = Graph(), mesh, Sizes(source)
        self.constants: dict[Node, Tensor] = {}
        self.origin: Node | None = None
        self._entered: dict[Node, Node] = {}

    def call(self, target: Any, node: Node, *args: Any) -> Node:
        return self._attributed(add_call(target, node, *args))

    def run(self, fn: Callable[..., Any], *args: Any, differentiable: bool = True) -> Any:
        """Add `fn(*args)`, which gets DTensors for parts and plain tensors for nodes.

        If it is `differentiable`, whole tensors pass `enter_ranks` and `leave_ranks`, so that
        their gradients are those of one device.
        """
        args = map_nested(self._enter if differentiable else lambda arg: arg, args)
        operands = [_node_of(arg) for arg in flattened(args) if isinstance(arg, Node | Part)]
        # The tracer takes its fake mode from a tensor, which a call on sizes alone would lack.
        operands = operands or self.graph.find_nodes(op="placeholder")
        nodes = list(dict.fromkeys([*self.sizes.nodes.values(), *operands]))
        # A fake trace takes its tensors back out of a list.
        results: SimpleQueue[Any] = SimpleQueue()

        def local(*values: Any) -> list[Any]:
            given = dict(zip(nodes, values, strict=True))

            def revived(arg: Any) -> Any:
                if isinstance(arg, Part):
                    return DTensor._wrap(given[arg.node], arg.layout)
                return given[arg] if isinstance(arg, Node) else arg

            results.put(result := fn(*map_nested(revived, args)))
            return [_local(item) for item in flattened(result) if _is_computed(item)]

        fragment = trace_fragment(local, [node.meta["val"] for node in nodes])
        if differentiable:
            connect(fragment.graph)
        outputs = iter(self._spliced(fragment, nodes))

        def stored(item: Any) -> Any:
            if not _is_computed(item):
                return item
            node = next(outputs)
            if isinstance(item, DTensor) and not _is_as_plain(item):
                return Part(node, item._layout)
            return self._leave(node) if differentiable and isinstance(item, Tensor) else node

        return map_nested(stored, results.get_nowait())

    def layout_after(self, fn: Callable[[Tensor], Any], part: Part) -> Layout:
        """The layout of the DTensor that `fn` makes of `part`. Nothing is added to the graph."""
        with self.sizes.mode:
            layout: Layout = fn(DTensor._wrap(part.node.meta["val"], part.layout))._layout
        return layout

    def _leave(self, node: Node) -> Node:
        """`node`, which the ranks have computed together, as a value that each holds alone."""
        return self._crossing(torch.ops.shardwise.leave_ranks.default, node, self.mesh.size())

    def _enter(self, arg: Any) -> Any:
        if not isinstance(arg, Node):
            return arg
        if arg not in self._entered:  # One all-reduce of the gradient, for all uses.
            group = self.mesh.get_group().group_name
            self._entered[arg] = self._crossing(torch.ops.shardwise.enter_ranks.default, arg, group)
        return self._entered[arg]

    def _crossing(self, op: Any, node: Node, argument: Any) -> Node:
        if self.mesh.size() == 1 or not is_inexact(node.meta.get("val")):
            return node
        return self.call(op, node, argument)

    def _spliced(self, fragment: GraphModule, inputs: list[Node]) -> list[Any]:
        copies = dict(zip(fragment.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in fragment.graph.nodes:
            if node.op == "get_attr":
                copies[node] = self._constant(getattr(fragment, node.target), node.meta["val"])
            elif node.op == "call_function":
                copies[node] = self._attributed(self.graph.node_copy(node, copies.__getitem__))
        (outputs,) = fragment.graph.output_node().args
        return [copies[out] if isinstance(out, Node) else out for out in flattened([outputs])]

    def _constant(self, tensor: Tensor, value: Tensor) -> Node:
        for node, other in self.constants.items():
            if (other.dtype, other.device) == (tensor.dtype, tensor.device) and other.equal(tensor):
                return node
        with self.graph.inserting_before(next(iter(self.graph.nodes))):
            node = self.graph.placeholder(f"c_sharding_constant_{len(self.constants)}")
        node.meta["val"], self.constants[node] = value, tensor
        return node

    def _attributed(self, node: Node) -> Node:
        if self.origin is not None:
            node.meta |= {
                key: value for key, value in self.origin.meta.items() if key in _PROVENANCE
            }
        return node


def _node_of(value: Node | Part) -> Node:
    return value.node if isinstance(value, Part) else value


def _is_computed(item: Any) -> bool:
    return isinstance(item, (Tensor, *SYMBOLS))


def _local(item: Any) -> Any:
    return item._current() if isinstance(item, DTensor) else item


def _is_as_plain(tensor: DTensor) -> bool:
    """Whether the local tensor is the global one, with the strides that later views count on."""
    layout, local = tensor._layout, tensor._local_tensor
    return layout.is_replicated and all(
        known(size == 1) or known(own == wanted)
        for size, own, wanted in zip(layout.shape, local.stride(), layout.stride, strict=True)
    )
