"""Going through a single-device graph, and adding each node to a rank's graph."""

import functools
import operator
from typing import Any, final

import torch
from torch import nn
from torch.fx import GraphModule, Node, map_arg

from dtensor._errors import ShardingError
from dtensor._layout.layout import Layout
from dtensor._moves.events import CommEvent, announce
from dtensor._moves.moves import move
from dtensor._planning.call import flattened, map_nested
from dtensor._tensor import DTensor
from dtensor._torch import Operator
from dtensor.export._builder import Builder, Part
from dtensor.export._dependence import passes_gradient
from dtensor.export._layers import calls_of
from dtensor.export._torch import TreeSpec, depends_on_data
from dtensor.parallel._tensor.forward import LayerForward
from dtensor.parallel._tensor.inputs import placed_along

aten = torch.ops.aten


@final
class Walk:
    """Adds nodes to a builder's graph, and applies the styles of `outline` at its layers' edges.

    Attributes:
        attributes: The subgraphs, such as those of `torch.cond`, that the new graph refers to.
    """

    def __init__(self, builder: Builder, outline: nn.Module) -> None:
        self.builder = builder
        self.attributes: dict[str, Any] = {}
        forwards = {path: LayerForward.of(module) for path, module in outline.named_modules()}
        self._layers = {path: found for path, found in forwards.items() if found is not None}
        self._moved: dict[tuple[Part, Any], Any] = {}

    def run(self, module: GraphModule, inputs: list[Any]) -> Any:
        """Add the calls of `module`, and return the values of its outputs."""
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function":
                self.builder.origin = node
                read = functools.partial(self._operand, values, node)
                args, kwargs = map_arg(node.args, read), map_arg(node.kwargs, read)
                values[node] = self._placed(node, self._call(node, tuple(args), dict(kwargs)))
        return map_arg(module.graph.output_node().args[0], values.__getitem__)

    def local(self, value: Any, like: Layout | None = None) -> Any:
        """The node of this rank's part of `value` if it lay as `like`; by default of all of it."""
        if like is not None:
            placed = self.builder.run(lambda x: _as_layout(x, like), value)
            return placed.node if isinstance(placed, Part) else placed
        if not isinstance(value, Part):
            return value
        if (value, None) not in self._moved:
            self._moved[value, None] = self.builder.run(_whole, value)
        return self._moved[value, None]

    def _call(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        target: Any = node.target
        if target is operator.getitem and isinstance(args[0], list | tuple):
            return args[0][args[1]]
        if not any(isinstance(item, Part) for item in flattened((args, kwargs))):
            return self._copy(node, args, kwargs)
        if target is aten._assert_tensor_metadata.default:
            return None
        if target is torch.ops.higher_order.wrap_with_set_grad_enabled:
            enabled, body, *operands = args
            results = self.run(body, operands)
            return results if enabled else map_nested(self._detached, results)
        if _must_run_whole(node):
            self._announce(node, flattened((args, kwargs)))
            return self._copy(node, *map_nested(self.local, (args, kwargs)))
        try:
            return self.builder.run(
                lambda args, kwargs: target(*args, **kwargs),
                args,
                kwargs,
                differentiable=passes_gradient(target),
            )
        except Exception as error:
            where = node.meta.get("stack_trace") or ""
            error.add_note(f"While sharding the node {node.name} ({target}).\n{where}".strip())
            raise

    def _announce(self, node: Node, operands: list[Any]) -> None:
        layouts = [operand.layout for operand in operands if isinstance(operand, Part)]
        moves = [(layout, layout.replicated()) for layout in layouts]
        announce(CommEvent(f"{node.target} in an exported program", moves, is_last_resort=True))

    def _copy(self, node: Node, args: Any, kwargs: Any) -> Node:
        graph, sizes = self.builder.graph, self.builder.sizes
        args, kwargs = map_nested(self._attribute, (args, kwargs))
        copy = graph.create_node("call_function", node.target, args, kwargs, node.name)
        copy.meta = {key: value for key, value in node.meta.items() if key != "tensor_meta"}
        if "val" in node.meta:
            copy.meta["val"] = sizes.copied(node.meta["val"])
            sizes.define(copy)
        return copy

    def _attribute(self, item: Any) -> Any:
        if not isinstance(item, GraphModule | TreeSpec):
            return item
        self.attributes[name := f"subgraph_{len(self.attributes)}"] = item
        return self.builder.graph.get_attr(name)

    def _detached(self, value: Any) -> Any:
        node = value.node if isinstance(value, Part) else value
        if not (isinstance(node, Node) and isinstance(node.meta.get("val"), torch.Tensor)):
            return value
        node = self.builder.call(aten.detach.default, node)
        return Part(node, value.layout) if isinstance(value, Part) else node

    def _operand(self, values: dict[Node, Any], reader: Node, node: Node) -> Any:
        """The value of `node`, placed as a style wants it if `reader` is in that style's layer."""
        value = values[node]
        if not isinstance(value, Part) or node.op == "placeholder":
            return value
        for key, path in calls_of(reader).items():
            is_input = key not in calls_of(node) and reader.target is not aten.sym_size.int
            if is_input and (layer := self._layers.get(path)) is not None:
                return self._prepared(value, layer)
        return value

    def _prepared(self, value: Part, layer: LayerForward) -> Any:
        """Layers that want an input placed alike, as for queries, keys and values, share a move."""
        target = self.builder.layout_after(layer.prepare, value)
        if target.is_replicated:
            return self.local(value)
        if (key := (value, repr(target))) not in self._moved:
            self._moved[key] = self.builder.run(layer.prepare, value)
        return self._moved[key]

    def _placed(self, node: Node, value: Any) -> Any:
        """`value`, placed as a style wants it if it is what that style's layer returns."""
        if not isinstance(value, Part):
            return value
        for key, path in calls_of(node).items():
            layer = self._layers.get(path)
            if layer is not None and any(key not in calls_of(user) for user in node.users):
                try:
                    where = (layer.mesh, layer.output, False, *layer.group)
                    return self.builder.run(placed_along, value, *where)
                except ShardingError as error:
                    raise ShardingError(f"Cannot place the output of {path!r}. {error}") from None
        return value


def _must_run_whole(node: Node) -> bool:
    """The planner takes only operators, and needs an example value for each size."""
    if not isinstance(node.target, Operator):
        return True
    if node.target is aten.embedding.default and any(node.args[3:]):
        return True  # A sparse gradient, or one scaled by counts, is not that of the local lookup.
    values = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
    return any(map(depends_on_data, flattened(values)))


def _whole(tensor: DTensor) -> torch.Tensor:
    return move(tensor._current(), tensor._layout, tensor._layout.replicated())


def _as_layout(tensor: torch.Tensor, like: Layout) -> DTensor:
    source = tensor._layout if isinstance(tensor, DTensor) else Layout.like(tensor, like.mesh)
    local = tensor._current() if isinstance(tensor, DTensor) else tensor
    target = source.placed(like.placements, like.order)
    return DTensor._wrap(move(local, source, target), target)
