"""Leading every rank's backward pass through a unit, also where its outputs would not.

A rank that has used none of a unit's parameters must still join the others in gathering them and
in reducing their gradients. Autograd sees to that, in the right order, once an edge leads there.
"""

import heapq
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dtensor._api.anchors import anchored
from dtensor._torch import node_number
from dtensor.parallel._fsdp.arguments import change_held, tensors_held, tensors_in

if TYPE_CHECKING:
    from dtensor.parallel._fsdp.passes import Pass


def led_through(
    use: "Pass", output: Any, inputs: Any, shown: Sequence[Tensor], first_node: int
) -> tuple[Any, list[Tensor]]:
    """`output`, with the edges that this rank lacks, and its tensors. See `Pass.follow`."""
    tensors = tensors_held(output, inputs)
    if use.unit.data.size() == 1 or use.is_global:
        return output, tensors
    trained = [tensor for tensor in shown if tensor.requires_grad][:1]
    given = list(tensors_in(inputs))
    anchors = [*trained, *(t for t in given if t.requires_grad)] if shown else []
    tracked = [tensor for tensor in tensors if tensor.requires_grad]
    missing = [t for t in tracked if shown and not _leads(t, trained, first_node)]
    if anchors and not tracked:
        missing = _without_history(use, tensors, given, anchors)
    markers, use.markers = use.markers, []
    if markers and tracked:
        missing = tracked
    if missing:
        output = _joined(output, inputs, missing, [*anchors, *markers])
        return output, tensors_held(output, inputs)
    if markers and (enclosing := use.unit.enclosing_pass()) is not None:
        enclosing.markers += markers
    return output, tensors


def _without_history(
    use: "Pass", outputs: list[Tensor], inputs: list[Tensor], anchors: list[Tensor]
) -> list[Tensor]:
    """Those of `outputs`, which need no gradient, that stand for results on other ranks.

    They may as well be meant to have none. Unless the call has plainly done no work, they stay as
    they are, and the enclosing unit's outputs lead here in their place, by way of an empty tensor.
    """
    inexact = [t for t in outputs if t.is_floating_point() and not t.is_inference()]
    has_direct = any(owner in use.unit.modules for owner, _ in use.slots)
    is_passed_on = bool(inexact) and set(map(id, inexact)) <= set(map(id, inputs))
    if not use.grad_modes and (is_passed_on or not has_direct):
        return inexact
    if use.grad_modes != {False} and (enclosing := use.unit.enclosing_pass()) is not None:
        (marker,) = anchored([torch.empty(0, device=anchors[0].device)], anchors)
        marker.grad_fn.register_prehook(use.begin_backward)
        enclosing.markers.append(marker)
    return []


def nodes_since(tensors: Sequence[Tensor], first: int) -> set[Any]:
    nodes = {tensor.grad_fn for tensor in tensors}
    return {node for node in nodes if node is not None and node_number(node) >= first}


def _leads(output: Tensor, trained: list[Tensor], first_node: int) -> bool:
    """Whether a gradient for `output` passes through the unit, which may train no parameter."""
    if not trained:
        return bool(nodes_since([output], first_node))
    gather: Any = trained[0].grad_fn
    oldest = node_number(gather)
    found: list[Any] = [output.grad_fn]
    seen: set[Any] = {None}
    queue: list[tuple[int, int, Any]] = []
    while gather not in found:
        for node in found:
            if node not in seen and node.next_functions and node_number(node) > oldest:
                seen.add(node)
                heapq.heappush(queue, (node_number(node), id(node), node))
        if not queue:
            return False
        node = heapq.heappop(queue)[2]  # The oldest, so that it follows a residual stream down.
        if node.name() == "CheckpointFunctionBackward":  # A reentrant one hides its graph.
            break
        found = [following for following, _ in node.next_functions]
    return True


def _joined(output: Any, inputs: Any, tensors: Sequence[Tensor], anchors: Sequence[Tensor]) -> Any:
    """`output`, with aliases of its `tensors` whose backward pass also visits the `anchors`."""
    distinct = {id(tensor): tensor for tensor in tensors}
    aliases = dict(zip(distinct, anchored([*distinct.values()], anchors), strict=True))
    return change_held(output, lambda tensor: aliases.get(id(tensor), tensor), inputs)
