"""Translates between a call of the traced function and the flat values of its graph."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from proxy_trace._conditions import Conditions
from proxy_trace._errors import TraceError
from proxy_trace._grad_fields import GradFields
from proxy_trace._signature import CallForm
from proxy_trace._sizes import Guard
from proxy_trace._specs import Check, Spec
from proxy_trace._state.assignments import Assignment
from proxy_trace._torch import redispatches
from subclass_core._internals import pytree, version_of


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
    grads: GradFields
    tracked: tuple[bool, ...]
    """For each leaf, whether autograd followed it through the trace."""
    outputs: tuple[Output, ...]
    structure: pytree.TreeSpec
    grad_enabled: bool
    """Whether gradients were on when the trace began."""
    lost_gradient: str | None
    """Why the operators alone could give another gradient than the function, if they could."""
    pin_offset: bool
    """Whether a call must have the examples' storage offsets."""
    guards: tuple[Guard, ...]
    conditions: Conditions | None = None
    """A graph that version 0.1.0 stored has none."""
    assignments: tuple[Assignment, ...] = ()
    """Their values are the `outputs` after those of `structure`."""

    def for_copy(self, memo: dict[int, Any]) -> "Convention":
        """A deep copy or a pickle has tensors of its own, and keeps no object of the function's."""
        conditions = self.conditions and self.conditions.for_copy(memo)
        return replace(self, conditions=conditions, assignments=())

    def call(
        self,
        module: torch.nn.Module,
        run: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        check: bool,
    ) -> Any:
        leaves = self.form.leaves(args, kwargs, check)
        flat: list[Any] = []
        comparison = Check(self.pin_offset) if check else None
        for path, spec, leaf in zip(self.form.paths, self.inputs, leaves, strict=True):
            spec.flatten(path, leaf, flat, comparison)
        self.grads.flatten(self.form.paths, leaves, flat, comparison)
        if comparison:
            comparison.finish(self.guards)
            self.grads.check_constants(module)
            for assignment in self.assignments:
                assignment.check()
        if self.conditions is not None:
            if check:
                self.conditions.check(module, self.form.paths, leaves)
            run = self.conditions.without_recasting(run)

        lost = self.lost_gradient if torch.is_grad_enabled() else None
        result = run(*flat) if lost is None else _run_untracked(run, flat, lost)
        values = iter(result if isinstance(result, list | tuple) else (result,))
        outputs = [output.build(values, leaves) for output in self.outputs]
        self.grads.assign(module, leaves, values)
        if lost is not None:
            self._refuse_backward(outputs, leaves, [*module.parameters(), *module.buffers()], lost)
        count = self.structure.num_leaves
        assigned = iter(outputs[count:])
        for assignment in self.assignments:
            assignment.repeat(assigned)
        return pytree.tree_unflatten(outputs[:count], self.structure)

    def _refuse_backward(
        self, outputs: list[Any], leaves: list[Any], constants: Sequence[torch.Tensor], lost: str
    ) -> None:
        # Any output may depend on a tensor that autograd did not follow through the trace.
        wanted = zip(requires_grad_of(leaves), self.tracked, strict=True)
        unknown = any(now and not then for now, then in wanted)
        unknown |= not self.grad_enabled and any(requires_grad_of(constants))
        chosen = [
            index
            for index, output in enumerate(self.outputs)
            if isinstance(outputs[index], torch.Tensor)
            and output.argument is None
            and (output.requires_grad or unknown)
        ]
        if chosen:
            sources = [t for t in (*leaves, *constants) if getattr(t, "requires_grad", False)]
            guarded = _with_refusing_backward([outputs[index] for index in chosen], sources, lost)
            for index, tensor in zip(chosen, guarded, strict=True):
                outputs[index] = tensor


def _run_untracked(run: Callable[..., Any], flat: list[Any], lost: str) -> Any:
    interior = [value for value in flat if isinstance(value, torch.Tensor) and not value.is_leaf]
    versions = list(map(version_of, interior))
    with torch.no_grad():
        result = run(*flat)
    if versions != list(map(version_of, interior)):
        raise TraceError(
            "The graph wrote to an argument that has an autograd history, and cannot extend that "
            f"history: it holds only the operators of {lost}.\nPass a detached tensor."
        )
    return result


def _with_refusing_backward(
    outputs: list[Any], sources: Sequence[torch.Tensor], lost: str
) -> list[Any]:
    """`outputs`, with a backward pass that raises on its way to `sources` or to any leaf."""
    # A plain output may be a constant of the graph, whose history must stay as it is.
    fresh = [out if redispatches(type(out)) else out.detach() for out in outputs]
    anchor = torch.empty(0, requires_grad=True)
    return list(_RefuseBackward.apply(fresh, lost, anchor, *sources))  # type: ignore[no-untyped-call]


class _RefuseBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outputs: list[Any], lost: str, *sources: torch.Tensor) -> tuple[Any, ...]:
        ctx.lost = lost
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        raise TraceError(
            f"This graph cannot be differentiated: it holds only the operators of {ctx.lost}.\n"
            "Call torch.autograd.grad inside the traced function, so that its backward pass is "
            "recorded too."
        )


def requires_grad_of(leaves: Sequence[Any]) -> tuple[bool, ...]:
    return tuple(isinstance(leaf, torch.Tensor) and leaf.requires_grad for leaf in leaves)
