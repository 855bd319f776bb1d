"""Making autograd run the same collectives on every rank.

Ranks trace different operators for one call: one with an empty shard runs no kernel, only the first
adds a bias, and the first ignores the others' running totals. Autograd would skip, on those ranks
alone, each collective that no input leads to or that leads to no result. So such a value gets a
sum of no elements added to it, which is zero whatever they hold and still counts as a use.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from dtensor._planning.record import record_of
from dtensor._torch import Operator
from dtensor.export._fragments import add_call

aten = torch.ops.aten

_BLANKS = (aten.new_empty.default, aten.new_empty_strided.default)


def is_inexact(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def passes_gradient(target: Any) -> bool:
    """False for an operator that detaches its operand, or reads only its metadata."""
    if not isinstance(target, Operator):
        return True
    return not (record_of(target).is_blank or str(target).startswith("aten.detach"))


def connect(graph: Graph) -> None:
    """Let gradients pass from the results of `graph`, through each collective, to each input."""
    inputs = [node for node in graph.find_nodes(op="placeholder") if _is_inexact(node)]
    collectives = [node for node in graph.nodes if _is_collective(node) and _is_inexact(node)]
    output = graph.output_node()
    if not inputs or not any(map(_is_inexact, output.all_input_nodes)):
        return
    # A term of zeros stands in for a bias, and is far smaller than the result.
    for blank in [node for node in graph.nodes if node.target in _BLANKS and _is_inexact(node)]:
        if (like := blank.args[0]) in inputs and len(like.users) == 1:
            _depend(list(blank.users), blank, [like])
    for reader in [*collectives, output]:
        for value in filter(_is_inexact, reader.all_input_nodes):
            if _sources([value]).isdisjoint(inputs):
                _depend([reader], value, inputs)
    for node in [*reversed(collectives), *inputs]:
        results = list(filter(_is_inexact, output.all_input_nodes))
        if node not in _sources(results):
            _depend([output], results[0], [_waited(node)])


def _is_inexact(node: Node) -> bool:
    return is_inexact(node.meta.get("val"))


def _is_collective(node: Node) -> bool:
    name = str(node.target)
    return node.op == "call_function" and name.startswith("funcol_") and "wait_tensor" not in name


def _waited(node: Node) -> Node:
    return next(iter(node.users)) if _is_collective(node) else node


def _sources(results: list[Node]) -> set[Node]:
    """The nodes that the gradients of `results` reach."""
    found, pending = set(), list(results)
    while pending:
        node = pending.pop()
        if node not in found and (_is_inexact(node) or isinstance(node.meta["val"], list | tuple)):
            found.add(node)
            if node.op == "call_function" and passes_gradient(node.target):
                pending += node.all_input_nodes
    return found


def _depend(readers: list[Node], value: Node, sources: list[Node]) -> None:
    """Give `readers` a tensor that equals `value`, and depends on `sources` too."""
    if not readers:
        return
    graph, total, dtype = value.graph, value, value.meta["val"].dtype
    with graph.inserting_before(min(readers)):
        for source in sources:
            row = add_call(aten.unsqueeze.default, source, 0)
            zero = add_call(aten.sum.dim_IntList, add_call(aten.slice.Tensor, row, 0, 0, 0), [])
            if zero.meta["val"].dtype != dtype:
                size = add_call(aten.abs.default, zero)
                zero = add_call(aten._to_copy.default, size, dtype=dtype)
            total = add_call(aten.add.Tensor, total, zero)
    for reader in readers:
        reader.replace_input_with(value, total)
