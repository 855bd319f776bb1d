"""The local operators for one call on DTensors, as a small graph that is ready to be exported."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from dtensor.export._torch import is_mutating
from proxy_trace import make_fx

aten = torch.ops.aten

_ATTENTION = (
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
)
_COMPUTE_LOG_SUMEXP = 4


def add_call(target: Any, node: Node, *args: Any, **kwargs: Any) -> Node:
    """Add `target(node, *args, **kwargs)` to the graph of `node`."""
    return _evaluated(node.graph.call_function(target, (node, *args), kwargs))


def _evaluated(node: Any) -> Node:
    args, kwargs = map_arg((node.args, node.kwargs), lambda arg: arg.meta["val"])
    node.meta["val"] = node.target(*args, **kwargs)
    return node  # type: ignore[no-any-return]


def trace_fragment(fn: Callable[..., list[Any]], inputs: Sequence[Any]) -> GraphModule:
    """The graph of `fn(*inputs)` on fake inputs, with no write in it."""
    module = make_fx(fn, tracing_mode="fake")(*inputs)
    if any(is_mutating(node.target) for node in module.graph.nodes):
        functional = torch.func.functionalize(module.forward)
        trace = make_fx(lambda *args: functional(*args), {aten.copy.default: _copy}, "fake")
        module = trace(*inputs)
    _prepare_attention_for_gradients(module)
    return module


def _prepare_attention_for_gradients(module: GraphModule) -> None:
    """CUDA's kernels leave out what their backward needs, since no fake input requires grad."""
    for node in module.graph.nodes:
        if node.target in _ATTENTION and not node.args[_COMPUTE_LOG_SUMEXP]:
            node.update_arg(_COMPUTE_LOG_SUMEXP, True)
            for user in _evaluated(node).users:
                if user.target is operator.getitem:
                    _evaluated(user)


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """`aten.copy` has no derivative."""
    values = source.to(target.dtype).expand(target.shape)
    return aten.slice_scatter.default(target, values) if target.ndim else values.clone()
