"""The private PyTorch names that several Shardwise packages use, with the reason.

The other packages may import this module; users may not. What one package alone needs is in its
own `_torch` module. Written against torch 2.13. None of these imports loads Dynamo or SymPy.
"""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch

# Frame strategies live in the C extension, so setting one does not import Dynamo (2.7+).
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

# Lets kernels that are written in Python, and take symbolic sizes, replace those in C++ (2.0+).
from torch._dispatch.python import enable_python_dispatcher

# What `torch.library.custom_op` returns; `torch.library` does not export the name (2.4+).
from torch._library.custom_ops import CustomOpDef

# The types of `torch.ops.aten.add.Tensor` and `torch.ops.aten.add` have no public name (2.0+).
from torch._ops import OpOverload as Operator
from torch._ops import OpOverloadPacket as OperatorPacket

# Fake tensors are documented, but have no public module (2.0+).
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

# The base class of dispatch modes is documented, but only this module has it (2.0+).
from torch.utils import _python_dispatch

# The container registry that libraries add their types to (2.2+).
from torch.utils import _pytree as pytree

from subclass_core._callers import MODULE_CALL, Caller

# Type checkers let other modules use an imported name only if it is listed.
__all__ = [
    "MODULE_CALL",
    "Caller",
    "CustomOpDef",
    "FakeTensor",
    "FakeTensorMode",
    "Operator",
    "OperatorPacket",
    "enable_python_dispatcher",
    "pytree",
]


# Operators

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

# The dispatch key that a call meets before autograd's, and only if it has a tensor subclass or a
# dispatch mode. PyTorch gives no operator a kernel of its own there (2.0+).
SUBCLASS_ENTRY = "PythonTLSSnapshot"


def schema_of(op: Operator) -> torch.FunctionSchema:
    """The operator's signature, the only source of its names and alias annotations (2.0+)."""
    return op._schema


def is_composite(op: Operator, *, on_cuda: bool | None = None) -> bool:
    """Whether autograd replaces `op` by other operators; by default, on both devices (2.0+)."""
    name, keys = op.name(), torch._C.DispatchKey
    devices = {None: (keys.CPU, keys.CUDA), False: (keys.CPU,), True: (keys.CUDA,)}[on_cuda]
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return (
        torch._C._dispatch_has_kernel(name)
        and has_kernel(name, _COMPOSITE)
        and not any(has_kernel(name, key) for key in (*devices, keys.CompositeExplicitAutograd))
    )


def run_composite(op: Operator, /, *args: Any, **kwargs: Any) -> Any:
    """Run the kernel that autograd would have run; `op.decompose` prefers Python's (2.1+)."""
    return op._op_dk(_COMPOSITE, *args, **kwargs)


# Lazy conjugates and negations

_CONJUGATE, _NEGATIVE = torch._C.DispatchKey.Conjugate, torch._C.DispatchKey.Negative
_is_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded
_set_excluded = torch._C._dispatch_tls_set_dispatch_key_excluded


def copy_lazy_signs(target: torch.Tensor, source: torch.Tensor) -> None:
    """Mark `target` as a conjugate or negative view if `source` is one (2.0+).

    PyTorch reads these marks from a wrapper, in `is_conj()` and `resolve_conj()` for instance,
    so a mark on its inner tensor alone would be missed.
    """
    if source.is_conj():
        torch._C._set_conj(target, True)
    if source.is_neg():
        torch._C._set_neg(target, True)


def run_with_lazy_signs(
    handler: Callable[..., Any], op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call `handler` with lazy conjugates and negations in force (2.0+).

    PyTorch turns both off around `__torch_dispatch__`. A kernel that conjugates on its way, as
    that of `linalg.pinv` does, would then compute with the unconjugated values.
    """
    if not _is_excluded(_CONJUGATE):
        return handler(op, *args, **kwargs)
    _set_excluded(_CONJUGATE, False)
    _set_excluded(_NEGATIVE, False)
    try:
        return handler(op, *args, **kwargs)
    finally:
        _set_excluded(_CONJUGATE, True)
        _set_excluded(_NEGATIVE, True)


@contextlib.contextmanager
def honouring_conjugates() -> Iterator[None]:
    """`run_with_lazy_signs` for a block, which is too slow to enter at every operator."""
    excluding = torch._C._SetExcludeDispatchKeyGuard
    with excluding(_CONJUGATE, False), excluding(_NEGATIVE, False):
        yield


# Dynamo

_SKIP_WITH_CALLEES = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)


def skip_code(code: CodeType) -> None:
    """Tell Dynamo never to start compiling at `code`, or at anything that it calls."""
    set_code_exec_strategy(code, _SKIP_WITH_CALLEES)


def dynamo_tracer() -> Any:
    """Dynamo's tracer on this thread, or None. Unlike the public test, for code that it runs."""
    module = sys.modules.get("torch._dynamo.symbolic_convert")
    return getattr(getattr(module, "tls", None), "current_tx", None)


def in_compiler() -> bool:
    """Whether `torch.compile` is at work on this thread, in Dynamo or in a back end (2.2+)."""
    return torch._guards.CompileContext.try_get() is not None


# Where AOTAutograd unflattens a graph's inputs, traces it and flattens its outputs (2.11 to 2.14).
TRACING_A_GRAPH = Caller(
    "Compiling a function of tensor subclasses",
    "torch._functorch._aot_autograd",
    "aot_dispatch_subclass.<locals>.inner_fn",
    reads=("use_trace_joint", "subclass_meta", "meta"),
)


# Modes, and whatever else listens to the dispatcher


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """The base of our dispatch modes. Dynamo never compiles their `__torch_dispatch__`."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)  # type: ignore[no-untyped-call]
        # A decorator's wrapper shares its code with unrelated functions, so it is left alone.
        if code := getattr(inspect.unwrap(cls.__torch_dispatch__), "__code__", None):
            skip_code(code)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # PyTorch's way of skipping wraps every call, and imports Dynamo at the first.


# No public function tells whether anything listens to the dispatcher (2.0+).
count_dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
function_mode_enabled: Callable[[], bool] = torch._C._is_torch_function_mode_enabled
transforms_active: Callable[[], bool] = torch._C._are_functorch_transforms_active

# The dispatch modes of this thread, or of the one whose backward pass it runs (2.0+).
dispatch_modes: Callable[[], list[Any]] = _python_dispatch._get_current_dispatch_mode_stack

# Lifts the active dispatch modes for a while, but leaves subclasses their operators (2.0+).
without_modes: Callable[[], Any] = _python_dispatch._disable_current_modes

# Hides operators from dispatch modes and subclasses, which would count, trace or fake them (2.0+).
unobserved: Callable[[], Any] = torch._C._DisableTorchDispatch

# Hides `torch.func`'s transforms (2.0+).
without_transforms: Callable[[], Any] = torch._C._DisableFuncTorch

# Hides calls from function modes and from every `__torch_function__` (2.0+).
without_torch_function: Callable[[], Any] = torch._C.DisableTorchFunction

# `torch.autocast(enabled=False)` for every device at once, in a tenth of its time (2.0+).
without_autocast: Callable[[], Any] = torch._C._DisableAutocast


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """`unobserved`, for function modes too: a tracer's would refuse to read a value."""
    with unobserved(), without_torch_function():
        yield


def active_fake_mode() -> Any:
    """The mode that makes new tensors fake, even those made from real ones, or None (2.1+)."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)


def active_proxy_mode() -> Any:
    """The mode by which PyTorch's own tracer records operators, or None (2.1+)."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)


# What fake tensors raise where a value, or a size that depends on values, is needed (2.0+).
NEEDS_DATA = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


def expression_of(number: Any, *, simplified: bool = True) -> Any:
    """The SymPy expression of a symbolic number, with or without what guards imply (2.1+)."""
    return number.node.expr if simplified else number.node._expr


# Memory

# Makes one wrapper a storage alias of another and leaves its geometry alone. The compiler reads
# aliasing from storages (2.2+).
share_storage: Callable[[torch.Tensor, torch.Tensor], None] = torch._functionalize_unsafe_set

# Sparse tensors and those of `torch.func` have none, and raise when asked for it (2.0+).
has_storage: Callable[[torch.Tensor], bool] = torch._C._has_storage


def count_storage_users(storage: torch.UntypedStorage) -> int:
    """How many things hold a storage in C++, such as views and saved tensors (2.1+)."""
    return torch._C._storage_Use_Count(storage._cdata)


# Autograd

# `torch.autograd.graph.increment_version` for a sequence, without its Python frame (2.6+).
increment_versions: Callable[[Any], None] = torch._C._increment_version


def version_of(tensor: torch.Tensor) -> int:
    """Autograd's count of the writes to `tensor`. Inference tensors have none (2.0+)."""
    return 0 if tensor.is_inference() else tensor._version


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that autograd takes `tensor` to be a view of (2.0+)."""
    return tensor._base


def gradient_hooks(tensor: torch.Tensor) -> Any:
    """The hooks that `register_hook` has put on `tensor`, by id, or None (2.0+)."""
    return tensor._backward_hooks


def accumulation_hooks(leaf: torch.Tensor) -> Any:
    """The hooks of `register_post_accumulate_grad_hook`, by id, or None (2.1+)."""
    return leaf._post_accumulate_grad_hooks


def in_backward_pass() -> bool:
    """Whether autograd's engine is running on this thread, as it is for a recomputation (2.0+)."""
    return torch._C._current_graph_task_id() != -1


def in_custom_forward() -> bool:
    """Whether the `forward` of an `autograd.Function` is running (2.0+).

    Besides inference mode, only such a `forward` turns forward-mode autograd off.
    """
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


# Process groups


def default_store() -> Any:
    """The store given to `init_process_group`, the one place that all ranks can reach (2.0+)."""
    return torch.distributed.distributed_c10d._get_default_store()
