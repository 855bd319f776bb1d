"""Finds whether a replay can have the function's gradients, and keeps `no_grad` regions out."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from proxy_trace._errors import user_line
from proxy_trace._graph.operators import traits_of
from proxy_trace._torch import in_checkpoint_marker
from subclass_core._internals import Operator, in_backward_pass, in_custom_forward

aten = torch.ops.aten


@dataclass
class GradientLog:
    """What autograd was doing while each operator was recorded."""

    untracked: set[Node] = field(default_factory=set)
    """The calls made with gradients off."""
    lost: str | None = None
    """The first thing whose gradient the recorded operators may not reproduce."""
    grads_read: set[int] = field(default_factory=set)
    """The ids of the tensors whose `.grad` the function looked at."""
    first_grads: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = field(default_factory=dict)
    """By id, each leaf that requires grad, and its `.grad` when the function first reached it."""

    def meet(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            if tensor.requires_grad and tensor.is_leaf and id(tensor) not in self.first_grads:
                self.first_grads[id(tensor)] = (tensor, tensor.grad)

    def note(self, node: Node) -> None:
        if not torch.is_grad_enabled():
            self.untracked.add(node)
            if self.lost is None and in_custom_forward() and not in_checkpoint_marker():
                self.lose("a custom autograd.Function")
        elif in_backward_pass():
            # Autograd reattaches saved results to its graph without an operator.
            self.lose("a backward pass that is itself differentiable")

    def lose(self, what: str) -> None:
        if self.lost is None:
            self.lost = f"{what} at {user_line()}"


def detach_untracked(graph: Graph, untracked: set[Node]) -> None:
    """Detach what enters a `no_grad` region, which keeps the graph free of global state."""
    if not untracked:
        return
    without_history: set[Node] = set()
    detached: dict[Node, Node] = {}
    for node in list(graph.nodes):
        target = node.target
        if not isinstance(target, Operator):
            if node.op == "call_function" and without_history.issuperset(node.all_input_nodes):
                without_history.add(node)
            continue
        # A detached alias would take the new shape, and the tensor itself would not.
        reshapes = torch.Tag.inplace_view in target.tags
        if node in untracked and not reshapes and target is not aten.detach.default:
            for source in node.all_input_nodes:
                if source in without_history or not _is_differentiable(source.meta.get("val")):
                    continue
                if source not in detached:
                    with graph.inserting_before(node):
                        detached[source] = graph.create_node(
                            "call_function", aten.detach.default, (source,), name="detach"
                        )
                    detached[source].meta.update(source.meta)
                node.replace_input_with(source, detached[source])
        if node in untracked and not reshapes:
            without_history.add(node)
        elif traits_of(target).written:
            # The write may give any alias a history, or another shape.
            without_history.clear()
            detached.clear()


def _is_differentiable(value: object) -> bool:
    return isinstance(value, torch.Tensor) and (
        value.dtype.is_floating_point or value.dtype.is_complex
    )
