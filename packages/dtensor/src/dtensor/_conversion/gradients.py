"""Where gradients come to rest. Elsewhere they stay as the backward pass's operators leave them."""

import functools
from typing import Any

from torch import Tensor
from torch.utils.hooks import unserializable_hook

from dtensor._conversion import boundary
from dtensor._conversion.optimizer_state import watch_optimizers
from dtensor._conversion.own import averaged
from dtensor._layout.layout import Layout
from dtensor._moves.packed import is_packed
from dtensor._moves.runs import is_bare
from dtensor._runtime.plain import function_of, hook_once, made_plain, summing_point
from dtensor._runtime.sharded import Sharded
from dtensor._torch import (
    PARAMETER_MARK,
    accumulation_hooks,
    attach_gradient_hooks,
    gradient_hooks,
    is_fake,
    is_ordinary,
    leaf_being_reached,
    set_hook_tables,
)
from subclass_core import skip_dynamo

GRADIENT_SCALE = "_gradient_scale"
"""The attribute of a fully sharded parameter by which its mean gradient is multiplied."""

_PLACED = "placed"


def is_parameter(tensor: Sharded) -> bool:
    return bool(vars(tensor).get(PARAMETER_MARK))


@skip_dynamo
def mark_as_parameter(tensor: Sharded, marked: bool) -> None:
    """`nn.Parameter` sets this mark. Optimizers and hooks expect `.grad` to lie as `tensor` does.

    A frozen parameter gets the hook too, as it may thaw. A compiler's stand-in gets none: the real
    parameter's runs after the graph.
    """
    vars(tensor)[PARAMETER_MARK] = marked
    local = vars(tensor).get("_local_tensor")
    is_real = is_bare(local) or (local is not None and is_packed(local) and not is_fake(local))
    if marked and is_real and tensor.is_leaf and not tensor.is_inference():
        attach_gradient_hooks(tensor, {_PLACED: _like_its_parameter})
        watch_optimizers()


def revive_hooks(tensor: Sharded) -> None:
    """`to_empty` swaps a parameter's content, and leaves its tables of hooks with the old one."""
    if is_parameter(tensor) and gradient_hooks(tensor) is not None:
        set_hook_tables(tensor, gradient_hooks(tensor), accumulation_hooks(tensor))


@unserializable_hook  # type: ignore[untyped-decorator]
@skip_dynamo
def _like_its_parameter(grad: Any) -> Any:
    # The hook holds no reference: a parameter with even a weak one cannot be swapped.
    parameter = leaf_being_reached()
    if not isinstance(parameter, Sharded) or grad is None:
        return None
    if parameter._data_mesh is not None:
        return at_rest(parameter, grad)
    if isinstance(grad, Sharded) and grad._layout is parameter._layout:
        return None
    is_dense = isinstance(grad, Sharded) or is_ordinary(grad)
    return boundary.like_gradient_of(parameter._layout, grad) if is_dense else None


def at_rest(parameter: Any, grad: Any) -> Any:
    """The gradient that a fully sharded parameter gets for `grad`, which may be a rank's own."""
    grad = averaged(parameter._layout, parameter._data_mesh, grad)
    if grad._layout is not parameter._layout:
        grad = boundary.like_gradient_of(parameter._layout, grad)
    if (scale := vars(parameter).get(GRADIENT_SCALE, 1)) != 1:
        grad = grad * scale
    # Other tensors may get the same object as their gradient, and still need its data mesh.
    data = vars(grad).pop("_data_mesh", None)
    settled = grad.clone() if grad.requires_grad else grad.detach()
    grad._data_mesh = data
    return settled


class UnlessNone(functools.partial[Any]):
    """A user's hook on a fully sharded parameter, for which an unused one yields None."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return None if args[0] is None else super().__call__(*args, **kwargs)


def has_own_hooks(parameter: Sharded) -> bool:
    """Whether anyone else listens for the gradients of `parameter`."""
    hooks = (gradient_hooks(parameter) or {}).values()
    return bool(accumulation_hooks(parameter)) or not all(map(is_ours, hooks))


def is_ours(hook: Any) -> bool:
    return function_of(hook) in (_like_its_parameter, _reduced, made_plain)


def take_over_hooks(parameter: Sharded, former: Tensor) -> None:
    """Run the hooks of `former` for `parameter`, which may be that very object with new content."""
    if parameter.is_inference():
        return
    if (hooks := gradient_hooks(former)) is not None:
        if former is not parameter:
            set_hook_tables(former, hooks.copy(), None)
        given = hooks | (gradient_hooks(parameter) or {})
        others = {key: UnlessNone(hook) for key, hook in given.items() if not is_ours(hook)}
        hooks.clear()
        hooks.update({_PLACED: _like_its_parameter} | others)
    set_hook_tables(parameter, hooks, accumulation_hooks(former))
    mark_as_parameter(parameter, True)


def reduce_gradient_once(tensor: Sharded) -> None:
    """See to it that a `Partial` gradient of `tensor` is reduced as soon as it is complete.

    Left pending, it would pass on to operators that each reduce it, or their weights' gradients.
    """
    base = summing_point(tensor)
    # A move takes the gradient back by itself, and from a gather that is only a reduce-scatter.
    # What comes from a fully sharded parameter may get a rank's own, which its hook averages.
    if isinstance(base, Sharded) and base._data_mesh is None and not boundary.is_moved(base):
        hook_once(base, unserializable_hook(functools.partial(_reduced, base._layout)))


@skip_dynamo
def _reduced(layout: Layout, grad: Any) -> Any:
    if isinstance(grad, Sharded) and any(p.is_partial() for p in grad._layout.placements):
        return boundary.like_gradient_of(layout, grad)
    return None
