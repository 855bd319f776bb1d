"""Plain tensors that meet a DTensor. They count as replicated, and get plain gradients."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.nn import Parameter
from torch.utils.hooks import unserializable_hook

from dtensor._moves.runs import is_bare
from dtensor._runtime.sharded import Sharded
from dtensor._torch import FunctionalTensor, gradient_hooks, view_base
from subclass_core import skip_dynamo

_PLAIN = (Tensor, Parameter, FunctionalTensor)

Hook = Callable[[Any], Any]


@contextlib.contextmanager
def implicit_replication() -> Iterator[None]:
    """A context that does nothing, for code written for PyTorch's DTensor.

    A plain tensor that meets a DTensor always counts as replicated.
    """
    yield


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN or is_bare(tensor)


def keep_gradient_plain(tensor: Tensor) -> None:
    """See to it, once, that a DTensor gradient for `tensor` is made whole before it goes on."""
    if is_plain(tensor):
        hook_once(summing_point(tensor), made_plain)


def summing_point(tensor: Tensor) -> Tensor:
    """The base of a view, where the gradients of all uses have been added up.

    With a hook there, an input to several column-parallel layers costs one all-reduce in all.
    """
    base = view_base(tensor)
    # A rank's own view of a fully sharded parameter is plain, and its base is not.
    is_alike = base is not None and isinstance(base, Sharded) == isinstance(tensor, Sharded)
    return base if base is not None and is_alike and base.requires_grad else tensor


def hook_once(tensor: Tensor, hook: Hook) -> None:
    """Run `hook` on the gradient of `tensor`, unless a hook of the same function already does."""
    node, hooks = tensor.grad_fn, gradient_hooks(tensor)
    if node is None:
        if not hooks or function_of(hook) not in map(function_of, hooks.values()):
            tensor.register_hook(hook)
        return
    marks: Any = node.metadata
    if (mark := (function_of(hook), tensor.output_nr)) not in marks:
        marks[mark] = True
        tensor.register_hook(hook)  # Only this kind runs for an input of `autograd.grad`.
        if hooks is not None:
            # After an in-place operator, a tensor's hooks stay with the node that it had before.
            node.register_prehook(functools.partial(_run_at, hook, tensor.output_nr))


def function_of(hook: Hook) -> Hook:
    return hook.func if isinstance(hook, functools.partial) else hook


@unserializable_hook  # type: ignore[untyped-decorator]
@skip_dynamo
def made_plain(grad: Any) -> Any:
    return grad._whole() if isinstance(grad, Sharded) else None  # type: ignore[attr-defined]


@skip_dynamo
def _run_at(hook: Hook, index: int, grads: tuple[Any, ...]) -> tuple[Any, ...] | None:
    changed = hook(grads[index])
    return None if changed is None else (*grads[:index], changed, *grads[index + 1 :])
