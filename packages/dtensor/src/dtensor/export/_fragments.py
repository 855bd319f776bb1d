"""The local operators for one call on DTensors, as a small graph that is ready to be exported."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from dtensor.export._torch import is_mutating
from proxy_trace import make_fx

aten = torch.ops.aten

_BLANKS = (aten.new_empty.default, aten.new_empty_strided.default)


def trace_fragment(fn: Callable[..., list[Any]], inputs: Sequence[Any]) -> GraphModule:
    """The graph of `fn(*inputs)` on fake inputs, with no write in it."""
    module = make_fx(fn, tracing_mode="fake")(*inputs)
    if any(is_mutating(node.target) for node in module.graph.nodes):
        functional = torch.func.functionalize(module.forward)
        trace = make_fx(lambda *args: functional(*args), {aten.copy.default: _copy}, "fake")
        module = trace(*inputs)
    return module


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """`aten.copy` has no derivative."""
    values = source.to(target.dtype).expand(target.shape)
    return aten.slice_scatter.default(target, values) if target.ndim else values.clone()  # type: ignore[no-any-return]


def is_inexact(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def connect_blanks(graph: Graph) -> None:
    """Make each new, blank tensor depend on the operands that this rank would otherwise not read.

    A rank with an empty shard runs no kernel, and only the first rank adds a bias. Autograd would
    then skip, on some ranks only, the collectives that lead to those operands.
    """
    blanks = [n for n in graph.nodes if n.target in _BLANKS and is_inexact(n.meta["val"])]
    if not blanks:
        return
    for node in list(graph.nodes):
        if is_inexact(node.meta.get("val")) and all(user in blanks for user in node.users):
            readers = [blank for blank in blanks if blank > node]
            own = [blank for blank in readers if blank in node.users]
            for blank in own or readers:
                _depend(blank, node)


def _depend(blank: Node, source: Node) -> None:
    """Add a sum of no elements of `source`, which is zero whatever that holds."""
    graph, users = blank.graph, list(blank.users)

    def call(op: Any, *args: Any, **kwargs: Any) -> Node:
        node = graph.call_function(op, args, kwargs)
        node.meta["val"] = op(*map_arg(args, lambda arg: arg.meta["val"]), **kwargs)
        return node

    with graph.inserting_before(blank.next):
        nothing = call(aten.slice.Tensor, call(aten.unsqueeze.default, source, 0), 0, 0, 0)
        zero = call(aten.sum.dim_IntList, nothing, [])
        if zero.meta["val"].dtype != (dtype := blank.meta["val"].dtype):
            zero = call(aten._to_copy.default, call(aten.abs.default, zero), dtype=dtype)
        total = call(aten.add.Tensor, blank, zero)
    for user in users:
        user.replace_input_with(blank, total)
