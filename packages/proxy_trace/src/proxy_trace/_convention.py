"""Translates between a call of the traced function and the flat values of its graph."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from proxy_trace._gradients import refuse_backward
from proxy_trace._signature import CallForm
from proxy_trace._specs import Spec, mismatch
from proxy_trace._torch import pytree


@dataclass(frozen=True)
class Output:
    """One leaf of the function's result: graph values, an argument itself, or a constant."""

    spec: Spec | None = None
    argument: int | None = None
    constant: Any = None
    requires_grad: bool = False

    def build(self, flat: Iterator[Any], arguments: list[Any]) -> Any:
        value = self.constant if self.spec is None else self.spec.build(flat)
        return value if self.argument is None else arguments[self.argument]


@dataclass(frozen=True)
class Convention:
    """How to call one graph, and what its trace assumed."""

    form: CallForm
    inputs: tuple[Spec, ...]
    grads: dict[int, Spec | None]
    """For each leaf whose `.grad` the function used: its spec, or None if there was none."""
    requires_grad: tuple[bool, ...]
    outputs: tuple[Output, ...]
    structure: pytree.TreeSpec
    grad_enabled: bool
    """Whether gradients were on when the trace began."""
    lost_gradient: str | None

    def call(
        self,
        run: Callable[..., Any],
        constants: Callable[[], Iterator[torch.Tensor]],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        check: bool,
    ) -> Any:
        leaves = self.form.leaves(args, kwargs, check)
        flat = self._flatten(leaves, check)
        differentiable = self.grad_enabled and torch.is_grad_enabled()
        with torch.set_grad_enabled(differentiable and self.lost_gradient is None):
            result = run(*flat)
        values = iter(result if isinstance(result, list | tuple) else (result,))
        outputs = [output.build(values, leaves) for output in self.outputs]
        if differentiable and self.lost_gradient is not None:
            self._refuse_backward(outputs, leaves, list(constants()), self.lost_gradient)
        return pytree.tree_unflatten(outputs, self.structure)

    def _flatten(self, leaves: list[Any], check: bool) -> list[Any]:
        flat: list[Any] = []
        paths = self.form.paths
        for path, spec, leaf in zip(paths, self.inputs, leaves, strict=True):
            spec.flatten(path, leaf, flat, check)
        for index, grad_spec in self.grads.items():
            path, grad = f"{paths[index]}.grad", grad_of(leaves[index])
            if grad_spec is not None:
                grad_spec.flatten(path, grad, flat, check)
            elif check and grad is not None:
                raise mismatch(path, "type", "None", type(grad).__name__)
        return flat

    def _refuse_backward(
        self, outputs: list[Any], leaves: list[Any], constants: Sequence[torch.Tensor], lost: str
    ) -> None:
        # Where an input needs a gradient that its example did not, any output may depend on it.
        wanted = zip(requires_grad_of(leaves), self.requires_grad, strict=True)
        unknown = any(now and not then for now, then in wanted)
        chosen = [
            index
            for index, output in enumerate(self.outputs)
            if output.spec is not None
            and output.argument is None
            and (output.requires_grad or unknown)
        ]
        if chosen:
            sources = [t for t in (*leaves, *constants) if getattr(t, "requires_grad", False)]
            guarded = refuse_backward([outputs[index] for index in chosen], sources, lost)
            for index, tensor in zip(chosen, guarded, strict=True):
                outputs[index] = tensor


def requires_grad_of(leaves: Sequence[Any]) -> tuple[bool, ...]:
    return tuple(isinstance(leaf, torch.Tensor) and leaf.requires_grad for leaf in leaves)


def grad_of(leaf: Any) -> torch.Tensor | None:
    return leaf.grad if isinstance(leaf, torch.Tensor) and leaf.is_leaf else None
