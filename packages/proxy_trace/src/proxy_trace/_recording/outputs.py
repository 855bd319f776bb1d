"""What the function leaves behind: its results, and the containers that it was given."""

import operator
from typing import Any

import torch

from proxy_trace._convention import Output
from proxy_trace._errors import TraceError
from proxy_trace._formulas import SYMBOLIC
from proxy_trace._objects import instances_within, tensors_within
from proxy_trace._signature import CallForm
from proxy_trace._specs import Spec


def is_size(value: Any) -> bool:
    """As a container, a `torch.Size` would come back as a tuple."""
    return isinstance(value, torch.Size)


def is_computed(leaf: Any) -> bool:
    if isinstance(leaf, torch.Size):
        return any(isinstance(size, SYMBOLIC) for size in leaf)
    return isinstance(leaf, (torch.Tensor, *SYMBOLIC))


def check_containers(
    form: CallForm, args: tuple[Any, ...], kwargs: dict[str, Any], stand_ins: list[Any]
) -> None:
    try:
        unchanged = all(map(operator.is_, form.leaves(args, kwargs, check=False), stand_ins))
    except TraceError:
        unchanged = False
    if not unchanged:
        raise TraceError(
            "The function changed a list or dict among its arguments, which a replay would not "
            "do. Write to the tensors in place, or return the new container."
        )


def output_of(leaf: Any, spec: Spec | None, stand_ins: list[Any]) -> Output:
    argument = next((index for index, given in enumerate(stand_ins) if given is leaf), None)
    if spec is not None:
        return Output(spec, argument, requires_grad=getattr(leaf, "requires_grad", False))
    if argument is None and tensors_within(leaf):
        raise TraceError(
            f"The function returns a {type(leaf).__name__} that holds tensors, so a replay would "
            "return the example's. Return the tensors, or register the type as a pytree node."
        )
    if argument is None and instances_within(leaf, SYMBOLIC):
        raise TraceError(
            f"The function returns a {type(leaf).__name__} that holds symbolic numbers, which a "
            "replay cannot fill in. Return the numbers, or register the type as a pytree node."
        )
    return Output(constant=leaf)
