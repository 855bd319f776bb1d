"""Where gradients come to rest. Elsewhere they stay as the backward pass's operators leave them."""

import functools
from typing import Any

from torch.utils.hooks import unserializable_hook

from dtensor._communication.oversight import counts_as_real
from dtensor._conversion import boundary
from dtensor._conversion.plain import hook_once, summing_point
from dtensor._layout.layout import Layout
from dtensor._runtime.sharded import Sharded
from dtensor._torch import (
    PARAMETER_MARK,
    attach_gradient_hooks,
    gradient_hooks,
    is_ordinary,
    leaf_being_reached,
)
from subclass_core import skip_dynamo


def is_parameter(tensor: Sharded) -> bool:
    return bool(vars(tensor).get(PARAMETER_MARK))


@skip_dynamo
def mark_as_parameter(tensor: Sharded, marked: bool) -> None:
    """`nn.Parameter` sets this mark. Optimizers and hooks expect `.grad` to lie as `tensor` does.

    A frozen parameter gets the hook too, as it may thaw. A compiler's stand-in gets none: the real
    parameter's runs after the graph.
    """
    vars(tensor)[PARAMETER_MARK] = marked
    is_real = counts_as_real(vars(tensor).get("_local_tensor"))
    if marked and is_real and tensor.is_leaf and not tensor.is_inference():
        attach_gradient_hooks(tensor, {"placed": _like_its_parameter})


def revive_hooks(tensor: Sharded) -> None:
    """`Module.to()` swaps a parameter's content, and leaves its table of hooks with the old one."""
    if is_parameter(tensor) and gradient_hooks(tensor) is not None:
        attach_gradient_hooks(tensor, {})


@unserializable_hook  # type: ignore[untyped-decorator]
@skip_dynamo
def _like_its_parameter(grad: Any) -> Any:
    # The hook holds no reference: a parameter with even a weak one cannot be swapped.
    parameter = leaf_being_reached()
    if not isinstance(parameter, Sharded):
        return None
    if not isinstance(grad, Sharded):
        if grad is None or not is_ordinary(grad):
            return None
        grad = boundary.as_sharded(type(parameter), grad, parameter._layout)
    elif grad._layout is parameter._layout:
        return None
    return boundary.redistribute(grad, boundary.placed_for(parameter._layout, grad))


def reduce_gradient_once(tensor: Sharded) -> None:
    """See to it that a `Partial` gradient of `tensor` is reduced as soon as it is complete.

    Left pending, it would pass on to operators that each reduce it, or their weights' gradients.
    """
    base = summing_point(tensor)
    # A move takes the gradient back by itself, and from a gather that is only a reduce-scatter.
    if isinstance(base, Sharded) and not boundary.is_moved(base):
        hook_once(base, unserializable_hook(functools.partial(_reduced, base._layout)))


@skip_dynamo
def _reduced(layout: Layout, grad: Any) -> Any:
    if isinstance(grad, Sharded) and any(p.is_partial() for p in grad._layout.placements):
        return boundary.redistribute(grad, boundary.placed_for(layout, grad))
    return None
