"""Plain tensors that meet a DTensor. They count as replicated, and get plain gradients."""

import functools
from typing import Any

from torch import Tensor
from torch.nn import Parameter
from torch.utils.hooks import unserializable_hook

from dtensor._runtime.sharded import Sharded
from dtensor._torch import FunctionalTensor, gradient_hooks, view_base
from subclass_core import skip_dynamo

_PLAIN = (Tensor, Parameter, FunctionalTensor)


def keep_gradient_plain(tensor: Tensor) -> None:
    """See to it, once, that a DTensor gradient for `tensor` is made whole before it goes on.

    The hook sits on the base of a view, where the gradients of all uses have been added up. So
    an input to several column-parallel layers costs one all-reduce, not one a layer.
    """
    if type(tensor) not in _PLAIN:
        return
    base = view_base(tensor)
    if base is not None and base.requires_grad:
        tensor = base
    node, hooks = tensor.grad_fn, gradient_hooks(tensor)
    if node is None:
        if not hooks or _made_plain not in hooks.values():
            tensor.register_hook(_made_plain)
        return
    marks: Any = node.metadata
    if (mark := (_made_plain, tensor.output_nr)) not in marks:
        marks[mark] = True
        if hooks is None:
            tensor.register_hook(_made_plain)
        else:
            # After an in-place operator, a tensor's hooks stay with the node that it had before.
            node.register_prehook(functools.partial(_made_plain_at, tensor.output_nr))


@unserializable_hook  # type: ignore[untyped-decorator]
@skip_dynamo
def _made_plain(grad: Any) -> Any:
    return grad.full_tensor() if isinstance(grad, Sharded) else None  # type: ignore[attr-defined]


@skip_dynamo
def _made_plain_at(index: int, grads: tuple[Any, ...]) -> tuple[Any, ...] | None:
    plain = _made_plain(grads[index])
    return None if plain is None else (*grads[:index], plain, *grads[index + 1 :])
