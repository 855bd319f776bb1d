"""The local operators for one call on DTensors, as a small graph that is ready to be exported."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from dtensor.export._torch import is_mutating
from proxy_trace import make_fx

aten = torch.ops.aten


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
    return aten.slice_scatter.default(target, values) if target.ndim else values.clone()
