"""A trace that the modes around it, another trace among them, do not see."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from proxy_trace._make_fx import make_fx
from proxy_trace._module import TracedModule
from proxy_trace._recording.inputs import as_interior
from proxy_trace._recording.recorder import Decompositions
from proxy_trace._torch import redispatches, without_any_mode
from proxy_trace._wrappers import take_apart
from subclass_core._internals import FakeTensor, pytree


def get_isolated_graphmodule(
    func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    tracing_mode: str = "real",
    decomposition_table: Decompositions | None = None,
) -> TracedModule:
    """Trace `func(*args, **kwargs)` with every active mode set aside.

    It works inside another trace or a `__torch_dispatch__`, and adds nothing to that trace.

    Args:
        func: A function or a module. It runs once.
        args: Its example arguments. Writes to them go to copies.
        kwargs: Its example keyword arguments.
        tracing_mode: As for `make_fx`. Where an example is a fake tensor, "real" means "fake".
        decomposition_table: As for `make_fx`.

    Returns:
        A `torch.fx.GraphModule` that is called like `func`. An outer trace records such a call.

    Raises:
        TraceError: An option is not supported, or the graph would not be faithful.

    Example:
        >>> import torch
        >>> from proxy_trace import get_isolated_graphmodule, make_fx
        >>> def outer(x):
        ...     inner = get_isolated_graphmodule(lambda y: y.cos(), (x,))
        ...     print([node.name for node in inner.graph.nodes])
        ...     return x.sin()
        >>> module = make_fx(outer)(torch.ones(2))
        ['y_1', 'cos', 'output']
        >>> [node.name for node in module.graph.nodes]
        ['x_1', 'sin', 'output']
    """
    examples = (tuple(args), dict(kwargs or {}))
    with without_any_mode():
        if any(isinstance(leaf, FakeTensor) for leaf in pytree.tree_leaves(examples)):
            # An outer trace without data has none to lend.
            tracing_mode = "fake" if tracing_mode == "real" else tracing_mode
        elif tracing_mode == "real":
            examples = pytree.tree_map_only(torch.Tensor, _copy_argument, examples)
        return make_fx(func, decomposition_table, tracing_mode)(*examples[0], **examples[1])


def _copy_argument(tensor: torch.Tensor) -> torch.Tensor:
    copy = _copy(tensor)
    if not tensor.requires_grad:
        return copy
    if not tensor.is_leaf:
        return as_interior(copy)
    copy.requires_grad_()
    copy.grad = None if tensor.grad is None else _copy(tensor.grad)
    return copy


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike `clone`, it keeps any strides and offset, which the graph will ask of its calls."""
    if redispatches(type(tensor)):
        shell, inner = take_apart(tensor)
        return shell.fill(list(map(_copy, inner)))
    tensor = tensor.detach()
    if tensor.layout != torch.strided or tensor.is_quantized or isinstance(tensor, FakeTensor):
        return tensor.clone()
    geometry = (tensor.storage_offset(), tensor.size(), tensor.stride())
    with torch.inference_mode(tensor.is_inference()):
        return tensor.set_(tensor.untyped_storage().clone(), *geometry)
