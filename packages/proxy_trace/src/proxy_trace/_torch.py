"""Every private PyTorch name that the package uses, with the reason.

Written against torch 2.13. None of these imports loads Dynamo or SymPy.
"""

from collections.abc import Callable
from typing import Any

import torch

# The type of `torch.ops.aten.add.Tensor` has no public name (2.0+).
from torch._ops import OpOverload as Operator

# What PyTorch's passes expect in `meta["val"]` (2.0+).
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

# The container registry that libraries add their types to (2.2+).
from torch.utils import _pytree as pytree

# The hook below autograd, where every call is an ATen operator (2.0+).
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as active_modes

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "Operator",
    "TorchDispatchMode",
    "active_modes",
    "call_past_function_mode",
    "hidden_from_dispatch",
    "hidden_from_function_modes",
    "in_backward",
    "in_custom_function",
    "is_composite",
    "pytree",
    "redispatches",
    "run_composite",
    "schema_of",
    "storage_of",
    "version_of",
]

# Guards that keep the tracer's own bookkeeping from being seen by any mode (2.0+).
hidden_from_dispatch: Callable[[], Any] = torch._C._DisableTorchDispatch
hidden_from_function_modes: Callable[[], Any] = torch._C.DisableTorchFunction

# Calls a function without offering it to the active function mode once more, so that the mode
# can stay on inside it. None where PyTorch lacks it.
call_past_function_mode: Callable[..., Any] | None = getattr(
    torch.overrides, "redispatch_function", None
)

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_NO_DISPATCH = torch.Tensor.__torch_dispatch__


def schema_of(op: Operator) -> torch.FunctionSchema:
    """The operator's signature, the only source of its alias annotations (2.0+)."""
    return op._schema


def is_composite(op: Operator) -> bool:
    """Whether autograd, when it is on, replaces `op` by other operators (2.0+)."""
    name = op.name()
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return (
        torch._C._dispatch_has_kernel(name)
        and has_kernel(name, _COMPOSITE)
        and not has_kernel(name, torch._C.DispatchKey.CPU)
        and not has_kernel(name, torch._C.DispatchKey.CompositeExplicitAutograd)
    )


def run_composite(op: Operator, /, *args: Any, **kwargs: Any) -> Any:
    """Run the kernel that autograd would have run; `op.decompose` prefers Python's (2.1+)."""
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def redispatches(cls: type) -> bool:
    """Whether `cls` turns an operator into others. A fake tensor stands for a plain one."""
    handler = getattr(cls, "__torch_dispatch__", _NO_DISPATCH)
    return handler is not _NO_DISPATCH and not issubclass(cls, FakeTensor)


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """The tensor's storage. Sparse tensors and those of `torch.func` have none (2.0+)."""
    return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def version_of(tensor: torch.Tensor) -> int:
    """A count of the writes to the tensor and its views (2.0+)."""
    return tensor._version


def in_backward() -> bool:
    """Whether the autograd engine is running on this thread (2.0+)."""
    return torch._C._current_graph_task_id() != -1


def in_custom_function() -> bool:
    """Whether an `autograd.Function`'s forward is running.

    Unlike `no_grad`, it turns forward-mode differentiation off too (2.0+).
    """
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
