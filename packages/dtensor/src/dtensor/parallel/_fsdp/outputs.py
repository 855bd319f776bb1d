"""Leading every rank's backward pass through a unit, also where its outputs would not.

A rank that has used none of a unit's parameters must still join the others in gathering them and
in reducing their gradients. Autograd sees to that, in the right order, once an edge leads there.
"""

import heapq
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from dtensor._torch import node_number
from dtensor.parallel._fsdp.arguments import change_held
from subclass_core import skip_dynamo


def leads_to(output: Tensor, gather: Any) -> bool:
    """Whether a gradient for `output` reaches the node `gather`."""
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


def marker(anchors: Sequence[Tensor]) -> Tensor:
    """An empty tensor whose backward pass visits the `anchors`."""
    (tensor,) = _Join.apply(1, torch.empty(0, device=anchors[0].device), *anchors)
    return tensor  # type: ignore[no-any-return]


def joined(output: Any, inputs: Any, tensors: Sequence[Tensor], anchors: Sequence[Tensor]) -> Any:
    """`output`, with aliases of its `tensors` whose backward pass also visits the `anchors`."""
    distinct = list({id(tensor): tensor for tensor in tensors}.values())
    aliases = _Join.apply(len(distinct), *distinct, *anchors)
    by_identity = dict(zip(map(id, distinct), aliases, strict=True))
    return change_held(output, lambda tensor: by_identity.get(id(tensor), tensor), inputs)


class _Join(torch.autograd.Function):
    apply: ClassVar[Callable[..., Any]]

    @staticmethod
    @skip_dynamo
    def forward(ctx: Any, count: int, *tensors: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.anchors = len(tensors) - count
        # As a view, autograd would refuse a write to it.
        return tuple(tensor.detach() for tensor in tensors[:count])

    @staticmethod
    @skip_dynamo
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, *grads, *[None] * ctx.anchors
