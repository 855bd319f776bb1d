"""Fitting the gradients of a graph's outputs to its backward pass, which was traced in advance."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from dtensor._compile import symbolic
from dtensor._conversion import boundary
from dtensor._layout.layout import Layout
from dtensor._runtime.sharded import Sharded
from dtensor._torch import BACKWARD_ENTRIES
from dtensor._torch.frames import compiled_node
from subclass_core import skip_dynamo

_HOOK = "__coerce_same_metadata_as_tangent__"


def expected(output: Sharded) -> Sharded:
    """A stand-in for the gradient of `output`, of which only the metadata is used.

    It lies like `output`, except that the terms of a reduction all get the whole gradient.
    """
    output = symbolic.with_plain_shards(output)
    return output._wrap(output._local_tensor, output._layout.reduced())


def coerced(grad: Tensor, metadata: Any) -> Any:
    """`grad` as the flattened `metadata` describes it; with no metadata, as a plain tensor."""
    if metadata is None:
        return boundary.as_plain(grad)
    mesh, placements, order = metadata[:3]
    sharded = boundary.as_sharded(grad, Layout.like(grad, mesh))
    return boundary.redistribute(sharded, sharded._layout.placed(placements, order, mesh))


def accept_plain_gradients(cls: type[Sharded]) -> None:
    """Let the compiled graph that is returning a DTensor take a plain gradient for it.

    Autograd makes plain zeros for an output that goes unused. AOTAutograd asks a gradient to
    convert itself, which a plain tensor cannot, and a hook may not replace a missing gradient. So
    this one call's node lends its plain gradients the method, while its backward pass runs.
    """
    node = compiled_node()
    if node is None or BACKWARD_ENTRIES[0] in vars(node):
        return
    for name in BACKWARD_ENTRIES:
        if (entry := getattr(type(node), name, None)) is not None:
            # Held weakly, as a cycle would keep the saved tensors until the next collection.
            setattr(node, name, functools.partial(_backward, cls, entry, weakref.ref(node)))


@skip_dynamo
def _backward(cls: type[Sharded], entry: Callable[..., Any], node: Any, *grads: Any) -> Any:
    listed = grads[0] if len(grads) == 1 and isinstance(grads[0], list) else grads
    plain = [weakref.ref(grad) for grad in listed if type(grad) is Tensor]
    for reference in plain:
        setattr(reference(), _HOOK, functools.partial(_coerce_plain, cls, reference))
    try:
        return entry(node(), *grads)
    finally:
        for reference in plain:
            if (grad := reference()) is not None:
                vars(grad).pop(_HOOK, None)


def _coerce_plain(cls: type[Sharded], grad: Any, metadata: Any, expected_type: type) -> Any:
    return coerced(grad(), metadata) if expected_type is cls else None
