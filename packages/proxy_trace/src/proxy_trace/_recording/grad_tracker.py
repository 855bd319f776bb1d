"""Finds which `.grad` fields the function reads and sets, for `GradFields` to replay."""

import torch

from proxy_trace._errors import TraceError
from proxy_trace._grad_fields import GradFields, Owner, grad_of
from proxy_trace._graph.builder import GraphBuilder
from proxy_trace._recording.gradients import GradientLog
from proxy_trace._recording.inputs import Input
from proxy_trace._specs import Spec, flat_values
from proxy_trace._torch import redispatches


class GradTracker:
    """Follows the `.grad` fields through one trace."""

    def __init__(self, builder: GraphBuilder, log: GradientLog, inputs: list[Input]) -> None:
        self._builder, self._log, self._inputs = builder, log, inputs
        self._given: dict[int, Input] = {}
        for index, leaf in enumerate(inputs):
            if (grad := grad_of(leaf.example)) is not None:
                self._given[index] = Input.of(builder, f"{leaf.path}.grad", grad, leaf)
                leaf.stand_in.grad = self._given[index].stand_in

    def assigned(self) -> dict[Owner, torch.Tensor | None]:
        """The gradients that the function has replaced."""
        found: dict[Owner, torch.Tensor | None] = {}
        for index, leaf in enumerate(self._inputs):
            given = self._given[index].stand_in if index in self._given else None
            if grad_of(leaf.stand_in) is not given:
                found[index] = grad_of(leaf.stand_in)
        names = self._constant_names()
        for key, (tensor, first) in self._log.first_grads.items():
            if tensor.grad is first:
                continue
            if key in names:
                found[names[key]] = tensor.grad
            elif redispatches(type(tensor)) and self._builder.is_external(flat_values(tensor)[0]):
                raise TraceError(
                    f"The function sets the `.grad` of a {type(tensor).__name__} that it closes "
                    "over, which a replay would not do. Pass that tensor as an argument, or "
                    "return the result of torch.autograd.grad."
                )
        return found

    def finish(self, assigned: dict[Owner, Spec | None]) -> GradFields:
        """Erase the placeholders of unused gradients. Call it once the graph has its output."""
        of_arguments: dict[int, Spec | None] = {}
        for index, leaf in enumerate(self._inputs):
            nodes = self._given[index].nodes if index in self._given else []
            touched = index in assigned or id(leaf.stand_in) in self._log.grads_read
            if touched or any(node.users for node in nodes):
                of_arguments[index] = self._given[index].spec if nodes else None
            else:
                for node in nodes:
                    self._builder.graph.erase_node(node)
        names = self._constant_names()
        of_constants: dict[str, str | None] = {}
        for key, (_, first) in self._log.first_grads.items():
            if key not in names:
                continue
            if first is None and (names[key] in assigned or key in self._log.grads_read):
                of_constants[names[key]] = None
            elif id(first) in names:
                of_constants[names[key]] = names[id(first)]
        return GradFields(of_arguments, of_constants, assigned)

    def restore(self) -> None:
        """Take back the gradients of a trace that had no data to compute them from."""
        for tensor, first in self._log.first_grads.values():
            if tensor.grad is not first:
                tensor.grad = first

    def _constant_names(self) -> dict[int, str]:
        return {id(value): name for name, value in self._builder.attributes.items()}
