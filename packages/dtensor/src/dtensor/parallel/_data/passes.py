"""One use of a unit's parameters: a forward pass, and the backward pass that belongs to it."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, final

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

import funcol
from dtensor._tensor import DTensor
from dtensor._torch import backward_pass_id, when_backward_ends
from dtensor.parallel._data.gathering import Gathered
from dtensor.parallel._data.placing import in_use
from subclass_core import skip_dynamo

if TYPE_CHECKING:
    from dtensor.parallel._data.unit import Unit

Slot = tuple[nn.Module, str]
"""Where a parameter is registered."""


@final
class Pass:
    """The graph keeps this object, so it holds no tensor with a history between its passes."""

    def __init__(
        self, unit: "Unit", slots: dict[Slot, int], gathered: Gathered, is_global: bool
    ) -> None:
        self.unit, self.slots, self.gathered, self.is_global = unit, slots, gathered, is_global
        self._begun = self._ended = -1

    def tensors(self, *, ends_backward: bool) -> list[Tensor]:
        """The gathered parameters, whose gradients are reduced together."""
        parameters = self.gathered.parameters
        self.unit.fetch(self.gathered)
        if not (torch.is_grad_enabled() and any(p.requires_grad for p in parameters)):
            return self.aliases()
        return list(_Gather.apply(self, ends_backward, *parameters))

    def aliases(self) -> list[Tensor]:
        found = []
        for parameter, value in zip(self.gathered.parameters, self.gathered.fetch(), strict=True):
            layout = in_use(parameter._layout, self.unit.data, self.is_global, funcol.get_rank())
            alias = value.detach()
            if layout is not None:
                with torch.inference_mode(False):
                    alias = DTensor._wrap(alias, layout.dense(value.dtype))
            found.append(alias)
        return found

    def follow(self, inputs: Iterable[Tensor], outputs: Iterable[Tensor]) -> None:
        """Gather when the outputs get gradients, and free when the inputs do."""
        for node in {tensor.grad_fn for tensor in outputs}:
            if node is not None:
                node.register_prehook(self._begin_backward)
        for tensor in inputs:
            if tensor.grad_fn is not None:
                tensor.register_hook(self._after_inputs)

    @skip_dynamo
    def _begin_backward(self, grads: object) -> None:
        if backward_pass_id() in (self._begun, self._ended):
            return
        self._begun = backward_pass_id()
        when_backward_ends(self._finish)
        # Activation checkpointing runs parts of the module again.
        with torch.enable_grad():
            self.unit.show(self, self.tensors(ends_backward=False))

    @torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
    @skip_dynamo
    def _after_inputs(self, grad: object) -> None:
        self.end_backward()

    def end_backward(self) -> None:
        self._ended = backward_pass_id()
        self.unit.after_backward(self)

    @skip_dynamo
    def _finish(self) -> None:
        self.end_backward()
        self.unit.flush()


class _Gather(torch.autograd.Function):
    apply: ClassVar[Callable[..., Any]]

    @staticmethod
    @skip_dynamo
    def forward(ctx: Any, use: Pass, ends_backward: bool, *parameters: Tensor) -> Any:
        ctx.use, ctx.ends_backward = use, ends_backward
        ctx.set_materialize_grads(False)
        tensors = use.aliases()
        pairs = zip(tensors, parameters, strict=True)
        ctx.mark_non_differentiable(*(t for t, parameter in pairs if not parameter.requires_grad))
        return tuple(tensors)

    @staticmethod
    @once_differentiable
    @skip_dynamo
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        use: Pass = ctx.use
        if ctx.ends_backward:
            use.end_backward()
        wanted = [index for index, needed in enumerate(ctx.needs_input_grad[2:]) if needed]
        parameters = [use.gathered.parameters[index] for index in wanted]
        reduced = use.unit.reducer.reduce(parameters, [grads[index] for index in wanted])
        results = dict(zip(wanted, reduced, strict=True))
        return None, None, *map(results.get, range(len(grads)))
