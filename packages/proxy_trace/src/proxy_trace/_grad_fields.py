"""The `.grad` of arguments and constants, which a function reads and sets without an operator.

A gradient that the function uses is one more input of the graph, and one that it sets is one
more output.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from proxy_trace._errors import TraceError
from proxy_trace._specs import Check, Spec, mismatch

Owner = int | str
"""The position of a leaf among the arguments, or the name of a constant in the module."""


@dataclass(frozen=True)
class GradFields:
    """What a call must find in each `.grad`, and what it leaves there. None stands for none."""

    of_arguments: dict[int, Spec | None]
    of_constants: dict[str, str | None]
    """The constant that must be the gradient of another."""
    assigned: dict[Owner, Spec | None]

    def flatten(
        self, paths: tuple[str, ...], leaves: list[Any], flat: list[Any], check: Check | None
    ) -> None:
        for index, spec in self.of_arguments.items():
            path, grad = f"{paths[index]}.grad", grad_of(leaves[index])
            if spec is not None:
                spec.flatten(path, grad, flat, check)
            elif check and grad is not None:
                raise mismatch(path, "type", "None", type(grad).__name__)

    def check_constants(self, module: torch.nn.Module) -> None:
        for name, expected in self.of_constants.items():
            tensor = getattr(module, name)
            if tensor.grad is not (None if expected is None else getattr(module, expected)):
                raise TraceError(
                    f"The function closes over a {list(tensor.shape)} tensor whose `.grad` "
                    f"was {'another tensor' if expected else 'None'} when the trace began. Restore "
                    "that before each call, or pass the tensor as an argument. If the function "
                    "calls zero_grad() itself, run it once before tracing."
                )

    def assign(self, module: torch.nn.Module, leaves: list[Any], values: Iterator[Any]) -> None:
        for owner, spec in self.assigned.items():
            tensor = leaves[owner] if isinstance(owner, int) else getattr(module, owner)
            tensor.grad = None if spec is None else _without_history(spec.build(values))


def grad_of(leaf: Any) -> torch.Tensor | None:
    return leaf.grad if isinstance(leaf, torch.Tensor) and leaf.is_leaf else None


def _without_history(grad: torch.Tensor) -> torch.Tensor:
    return grad.detach() if grad.requires_grad else grad
