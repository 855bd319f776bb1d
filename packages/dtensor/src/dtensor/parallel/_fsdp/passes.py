"""One use of a unit's parameters: a forward pass, and the backward pass that belongs to it."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, final

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import funcol
from dtensor._api.parameters import Slot
from dtensor._conversion.data_mesh import in_use
from dtensor._conversion.gradients import has_own_hooks
from dtensor._tensor import DTensor
from dtensor._torch import backward_pass_id, fate_of_gradient, node_number, when_backward_ends
from dtensor.parallel._fsdp.arguments import tensors_held, tensors_in
from dtensor.parallel._fsdp.gathering import Gathered
from dtensor.parallel._fsdp.outputs import joined, leads_to, marker
from subclass_core import skip_dynamo

if TYPE_CHECKING:
    from dtensor.parallel._fsdp.unit import Unit


@final
class Pass:
    """The graph keeps this object, so it holds no tensor with a history between its passes."""

    def __init__(
        self, unit: "Unit", slots: dict[Slot, int], gathered: Gathered, is_global: bool
    ) -> None:
        self.unit, self.slots, self.gathered, self.is_global = unit, slots, gathered, is_global
        self._begun = self._ended = -1
        self.grad_modes: set[bool] = set()  # Those in which the unit's layers have been called.
        self.markers: list[Tensor] = []  # Of units inside this call, for its outputs to lead to.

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

    def follow(self, output: Any, inputs: Any, shown: Sequence[Tensor], first_node: int) -> Any:
        """`output`, for whose gradients the parameters will be gathered again.

        `shown` stood for the parameters in its call, whose autograd nodes start at `first_node`.
        """
        tensors = tensors_held(output, inputs)
        if self.unit.data.size() > 1 and not self.is_global:
            trained = [tensor for tensor in shown if tensor.requires_grad][:1]
            given = list(tensors_in(inputs))
            anchors = [*trained, *(t for t in given if t.requires_grad)] if shown else []
            tracked = [tensor for tensor in tensors if tensor.requires_grad]
            missing = [t for t in tracked if shown and not _leads(t, trained, first_node)]
            if anchors and not tracked:
                missing = self._without_history(tensors, given, anchors)
            markers, self.markers = self.markers, []
            if markers and not (tracked or missing):
                self._hand_up(markers)
            elif missing or markers:
                missing = tracked if markers and tracked else missing
                output = joined(output, inputs, missing, [*anchors, *markers])
                tensors = tensors_held(output, inputs)
        for node in _nodes_since(tensors, first_node):
            node.register_prehook(self._begin_backward)
        return output

    def _without_history(
        self, outputs: list[Tensor], inputs: list[Tensor], anchors: list[Tensor]
    ) -> list[Tensor]:
        """Those of `outputs`, which need no gradient, that stand for results on other ranks.

        They may as well be meant to have none. Unless the call has plainly done no work, they stay
        as they are, and the enclosing unit's outputs lead here in their place.
        """
        inexact = [t for t in outputs if t.is_floating_point() and not t.is_inference()]
        has_direct = any(owner in self.unit.modules for owner, _ in self.slots)
        is_passed_on = bool(inexact) and set(map(id, inexact)) <= set(map(id, inputs))
        if not self.grad_modes and (is_passed_on or not has_direct):
            return inexact
        if self.grad_modes != {False} and self.unit.enclosing_pass() is not None:
            tensor: Any = marker(anchors)
            tensor.grad_fn.register_prehook(self._begin_backward)
            self._hand_up([tensor])
        return []

    def _hand_up(self, markers: list[Tensor]) -> None:
        if (enclosing := self.unit.enclosing_pass()) is not None:
            enclosing.markers += markers

    def end_at(self, inputs: Sequence[Tensor]) -> None:
        """Free the parameters once `inputs` get gradients."""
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
        self.unit.finish_backward()


def _leads(output: Tensor, trained: list[Tensor], first_node: int) -> bool:
    """Whether a gradient for `output` passes through the unit, which may train no parameter."""
    if trained:
        return leads_to(output, trained[0].grad_fn)
    return bool(_nodes_since([output], first_node))


def _nodes_since(tensors: Sequence[Tensor], first: int) -> set[Any]:
    nodes = {tensor.grad_fn for tensor in tensors}
    return {node for node in nodes if node is not None and node_number(node) >= first}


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
        if use.unit.is_unsharded(use):
            when_backward_ends(use.unit.finish_backward)
        fates = {
            index: fate_of_gradient(node)
            for index, (node, _) in enumerate(ctx.next_functions)
            if node is not None
        }
        parameters = [use.gathered.parameters[index] for index in fates]
        given = [None if fate == "dropped" else grads[index] for index, fate in fates.items()]
        # Whoever waits for this pass's gradients gets them now, though others are put off.
        at_once = "returned" in fates.values() or any(map(has_own_hooks, parameters))
        reduced = use.unit.reducer.reduce(parameters, given, at_once=at_once)
        results = dict(zip(fates, reduced, strict=True))
        return None, None, *map(results.get, range(len(grads)))
