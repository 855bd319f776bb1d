"""The operators of `torch.ops.funcol_native` and `torch.ops.funcol_legacy`.

A result's shape follows from the arguments alone, so a fake kernel needs no process group. Every
operator returns a complete result, so no compiler pass can free or reuse a buffer in flight. Traced
graphs still hold a `wait_tensor` after each collective, the form that PyTorch's passes know.

Each collective has one more argument than is listed here, `after`, which only `ordering` gives.
"""

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcol import _calls, _in_flight
from funcol._arguments import with_length
from funcol._backend import Backend
from funcol._errors import CollectiveMismatchError
from funcol._operators import gradients
from funcol._operators.observers import is_observed
from funcol._operators.ordering import AFTER, TAGS, keep_in_order
from funcol._world.context import find_group
from funcol._world.groups import Group, Request
from subclass_core import add_to_cache_key, release_of


class _Operator(NamedTuple):
    arguments: str
    # From the group and the arguments between the tensor and the group's name, to a request.
    request: Callable[..., Request] | None
    # From the input's shape and those same arguments, to the result's shape.
    shape: Callable[..., Any]
    gradient: Callable[..., Tensor]
    save: Callable[..., None] = gradients.save_arguments


def _scatter_request(
    group: Group, reduction: str, dim: int, sizes: list[int], length: int
) -> Request:
    if len(sizes) == group.size and sizes[group.rank] != length:
        raise CollectiveMismatchError(
            f"reduce_scatter_tensor expects {length} of sizes={sizes}, but this rank's share is "
            f"{sizes[group.rank]}. If this graph was made on another rank, make one for each."
        )
    return _calls.reduce_scatter, reduction, dim, tuple(sizes)


_OPERATORS = {
    "all_reduce": _Operator(
        "Tensor input, str reduce_op, str group_name",
        lambda group, reduction: (_calls.all_reduce, reduction),
        lambda shape, reduction: shape,
        gradients.all_reduce,
        gradients.save_reduction,
    ),
    "all_gather_into_tensor": _Operator(
        "Tensor input, int dim, SymInt[] sizes, str group_name",
        lambda group, dim, sizes: (_calls.all_gather, dim, tuple(sizes)),
        lambda shape, dim, sizes: with_length(shape, dim % len(shape), sum(sizes)),
        gradients.all_gather_into_tensor,
    ),
    "reduce_scatter_tensor": _Operator(
        "Tensor input, str reduce_op, int dim, SymInt[] sizes, SymInt length, str group_name",
        _scatter_request,
        lambda shape, reduction, dim, sizes, length: with_length(shape, dim % len(shape), length),
        gradients.reduce_scatter_tensor,
        gradients.save_reduction,
    ),
    "all_to_all_single": _Operator(
        "Tensor input, SymInt[] output_split_sizes, SymInt[] input_split_sizes, str group_name",
        lambda group, received, sent: (_calls.all_to_all, tuple(received), tuple(sent)),
        lambda shape, received, sent: with_length(shape, 0, sum(received)),
        gradients.all_to_all_single,
    ),
    "broadcast": _Operator(
        "Tensor input, int src, str group_name",
        lambda group, src: (_calls.broadcast, src),
        lambda shape, src: shape,
        gradients.broadcast,
    ),
    "wait_tensor": _Operator("Tensor input", None, lambda shape: shape, gradients.wait_tensor),
}


def _coalesced(plain: _Operator) -> _Operator:
    """The overload for a list that is packed into one vector. The ranks compare its `shapes`."""

    def request(group: Group, *arguments: Any) -> Request:
        assert plain.request is not None, "only a collective is coalesced"
        return _calls.coalesced, plain.request(group, *arguments[:-1]), tuple(arguments[-1])

    return _Operator(
        plain.arguments.replace("str group_name", "SymInt[] shapes, str group_name"),
        request,
        lambda *arguments: plain.shape(*arguments[:-1]),
        lambda *arguments: plain.gradient(*arguments[:-2], arguments[-1]),
        plain.save,
    )


_OPERATORS |= {
    f"{name}.coalesced": _coalesced(_OPERATORS[name])
    for name in ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor")
}


def run_and_wait(backend: Backend, name: str, *arguments: Any) -> Tensor:
    """Call an operator and its wait, as a graph should hold them."""
    return operators[backend]["wait_tensor"](operators[backend][name](*arguments))


def run_directly(name: str, tensor: Tensor, *arguments: Any) -> Tensor:
    """Do a native operator's work, for a call that can skip the dispatcher."""
    return _kernel("native", _OPERATORS[name], tensor, *arguments)


def _kernel(backend: Backend, operator: _Operator, tensor: Tensor, *arguments: Any) -> Tensor:
    tensor = _in_flight.complete(tensor)
    if operator.request is None:
        # An operator may not return its input: compilers reuse buffers on the schema's word.
        return tensor.clone(memory_format=torch.contiguous_format)
    if type(arguments[-1]) is not str:  # `after` follows the group's name.
        arguments = arguments[:-1]
    group = find_group(arguments[-1])
    request = operator.request(group, *arguments[:-1])
    if backend == "native":
        return group.run(request, tensor)
    return _in_flight.run(group, request, tensor)


def _fake_kernel(operator: _Operator, tensor: Tensor, *arguments: Any) -> Tensor:
    add_to_cache_key(release_of("funcol"))
    if arguments and type(arguments[-1]) is not str:
        arguments = arguments[:-1]
    return tensor.new_empty(operator.shape(tensor.shape, *arguments[:-1]))


def _backward(backend: Backend, operator: _Operator, ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    def run(name: str, tensor: Tensor, *arguments: Any) -> Tensor:
        if is_observed(tensor):
            return run_and_wait(backend, name, tensor, *arguments)
        return operators[backend][name](tensor, *arguments)

    gradient = operator.gradient(run, ctx, grad, *ctx.arguments)
    return gradient, *(None for _ in ctx.needs_input_grad[1:])


def _register(backend: Backend, library: torch.library.Library) -> dict[str, Callable[..., Tensor]]:
    # `torch.library.custom_op` would import Dynamo at the first call.
    for name, operator in _OPERATORS.items():
        qualified = f"{library.ns}::{name}"
        if operator.request is None:
            library.define(f"{name}({operator.arguments}) -> Tensor", tags=TAGS[:1])
        else:
            library.define(f"{name}({operator.arguments}, {AFTER}) -> Tensor", tags=TAGS)
        library.impl(
            name, functools.partial(_kernel, backend, operator), "CompositeExplicitAutograd"
        )
        torch.library.register_fake(
            qualified, functools.partial(_fake_kernel, operator), lib=library
        )
        torch.library.register_autograd(
            qualified,
            functools.partial(_backward, backend, operator),
            setup_context=operator.save,
            lib=library,
        )
    namespace = getattr(torch.ops, library.ns)
    paths = {name: name if "." in name else f"{name}.default" for name in _OPERATORS}
    overloads = {name: attrgetter(path)(namespace) for name, path in paths.items()}
    for name, operator in _OPERATORS.items():
        if operator.request is not None:
            keep_in_order(overloads[name], lib=library)
    return overloads


# Operators last as long as their library does.
_LIBRARIES: dict[Backend, torch.library.Library] = {
    "native": torch.library.Library("funcol_native", "DEF"),
    "legacy": torch.library.Library("funcol_legacy", "DEF"),
}
operators = {backend: _register(backend, library) for backend, library in _LIBRARIES.items()}
