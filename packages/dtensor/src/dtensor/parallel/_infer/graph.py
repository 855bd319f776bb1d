"""A traced model's nodes, and the calls of the layers that a style can shard."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, final

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from dtensor._conversion.recorded import LIBRARY

LIBRARY.define("mark(Tensor tensor, int layer, bool is_output) -> ()")
LIBRARY.impl("mark", lambda *_: None, "Meta")
MARK = torch.ops.dtensor.mark.default
"""Stands in the graph before and after each call of a layer."""


class LayerCall(NamedTuple):
    name: str
    layer: nn.Module
    input: Node
    output: Node


def reached(starts: Iterable[Node], step: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """`starts`, and all nodes that any number of steps lead to."""
    found = latest = set(starts)
    while latest := {after for node in latest for after in step(node)} - found:
        found |= latest
    return found


@final
class Trace:
    """The nodes of a graph, and which of them are inside a layer.

    Attributes:
        nodes: In the order of running, which is also how they compare.
        calls: The layers' calls in that order, if they took one tensor and returned one.
        inside: For each node that a layer ran, that layer's call.
        arguments: The nodes of the example's tensors.
        read_elsewhere: The `id` of each parameter that is read outside such a call.
    """

    def __init__(
        self, graph: Graph, layers: Sequence[tuple[str, nn.Module]], weights: Sequence[Tensor]
    ) -> None:
        self.nodes: list[Node] = list(graph.nodes)
        self.calls: list[LayerCall] = []
        self.inside: dict[Node, LayerCall] = {}
        entered: dict[int, Node] = {}
        for mark in graph.find_nodes(op="call_function", target=MARK):
            tensor, number, is_output = mark.args
            if not is_output:
                entered[number] = mark
            elif (start := entered.pop(number, None)) is not None:
                name, layer = layers[number]
                self.calls.append(call := LayerCall(name, layer, start.all_input_nodes[0], tensor))
                run = self.nodes[bisect_left(self.nodes, start) : bisect_right(self.nodes, mark)]
                self.inside |= dict.fromkeys(run, call)
        inputs = graph.find_nodes(op="placeholder")
        self.arguments: list[Node] = inputs[len(weights) :]
        self.read_elsewhere = {
            id(weight)
            for weight, node in zip(weights, inputs, strict=False)
            if any(user not in self.inside for user in node.users)
        }

    def describe(self, node: Node) -> str:
        """An operator, and the module that ran it."""
        name = getattr(node.target, "overloadpacket", node.target)
        path, _ = list(node.meta["nn_module_stack"].values())[-1]
        return f"{name} in {path.removeprefix('model').removeprefix('.') or 'the model'}"
