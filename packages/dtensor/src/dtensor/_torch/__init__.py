"""Every private PyTorch name that the package uses, with the reason.

Written against torch 2.13. None of these imports loads Dynamo or SymPy. Those for symbolic sizes
are in `symbols.py`, those for Dynamo in `dynamo.py`, and what has no name at all in `frames.py`.
"""

import contextlib
import ctypes
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch

# What `torch.library.custom_op` returns; `torch.library` does not export the name (2.4+).
from torch._library.custom_ops import CustomOpDef

# The types of `torch.ops.aten.add.Tensor` and `torch.ops.aten.add` have no public name (2.0+).
from torch._ops import OpOverload, OpOverloadPacket

# Fake tensors are documented, but have no public module (2.0+).
from torch._subclasses.fake_tensor import FakeTensor

# What stands for a plain tensor while AOTAutograd traces a backward pass (2.2+).
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

# The base class of dispatch modes is documented, but only this module has it (2.0+).
from torch.utils._python_dispatch import TorchDispatchMode

# Nested arguments, flattened as PyTorch's own `local_map` does; there is no public form (2.0+).
from torch.utils._pytree import tree_flatten, tree_unflatten

from subclass_core import skip_dynamo

__all__ = [
    "CustomOpDef",
    "FakeTensor",
    "FunctionalTensor",
    "Operator",
    "OperatorPacket",
    "TorchDispatchMode",
    "forward_ad",
    "tree_flatten",
    "tree_unflatten",
]


# Operators

Operator = OpOverload
OperatorPacket = OpOverloadPacket

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def schema_of(op: Operator) -> torch.FunctionSchema:
    """The operator's signature, the only source of its names and alias annotations (2.0+)."""
    return op._schema


def kernel_of(op: Operator) -> Callable[..., Any]:
    """What `op(...)` calls, without its Python frame (2.0+)."""
    kernel: Callable[..., Any] = op._op
    return kernel


def custom_overload(definition: CustomOpDef) -> Operator:
    """The operator behind a function that `torch.library.custom_op` has decorated (2.4+)."""
    return definition._opoverload


def is_composite(op: Operator) -> bool:
    """Whether PyTorch defines `op` only by other operators (2.0+)."""
    name, keys = op.name(), torch._C.DispatchKey
    own = (keys.CPU, keys.CUDA, keys.CompositeExplicitAutograd)
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return (
        torch._C._dispatch_has_kernel(name)
        and has_kernel(name, _COMPOSITE)
        and not any(has_kernel(name, key) for key in own)
    )


def run_composite(op: Operator, /, *args: Any, **kwargs: Any) -> Any:
    """Run the kernel that autograd would have run; `op.decompose` prefers Python's (2.1+)."""
    with torch._C.DisableTorchFunction():  # A function mode would call `op` itself again.
        return op._op_dk(_COMPOSITE, *args, **kwargs)


def run_device_kernel(op: Operator, device: torch.device, /, *args: Any, **kwargs: Any) -> Any:
    """Run the kernel that `op` has for `device`. Modes see only what it calls (2.1+)."""
    key = getattr(torch._C.DispatchKey, torch._C._dispatch_key_for_device(device.type))
    return op.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


def decomposition_of(op: Operator) -> Callable[..., Any] | None:
    """PyTorch's Python definition of `op` by other operators, if it has one (2.0+)."""
    return torch._decomp.decomposition_table.get(op)


def decomposed_operators() -> list[Operator]:
    """The operators that have a `decomposition_of`."""
    return [op for op in torch._decomp.decomposition_table if isinstance(op, OpOverload)]


@contextlib.contextmanager
def honouring_conjugates() -> Iterator[None]:
    """Inside `__torch_dispatch__`, kernels ignore the lazy conjugates that they make (2.0+)."""
    keys, excluding = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with excluding(keys.Conjugate, False), excluding(keys.Negative, False):
        yield


# The dispatch key that a call meets before autograd's, and only if it has a tensor subclass or a
# dispatch mode. PyTorch gives no operator a kernel of its own there (2.0+).
SUBCLASS_ENTRY = "PythonTLSSnapshot"


@contextlib.contextmanager
def asking_subclasses() -> Iterator[None]:
    """Undo the hiding of subclasses under which `torch.tensor` reads its items (2.0+)."""
    keys, excluding = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with excluding(keys.Python, False), excluding(keys.PythonTLSSnapshot, False):
        yield


# Modes, and whatever else listens to the dispatcher

# Lifts the active dispatch modes for a while, but leaves subclasses their operators (2.0+).
without_modes: Callable[[], Any] = torch.utils._python_dispatch._disable_current_modes

# Hides operators from dispatch modes, which would count, trace or fake them (2.0+).
unobserved: Callable[[], Any] = torch._C._DisableTorchDispatch

# No public function tells whether anything listens to the dispatcher. Forward-mode autograd does
# while `forward_ad._current_level` is not negative (2.0+).
LISTENERS = (
    torch._C._are_functorch_transforms_active,
    torch._C._len_torch_dispatch_stack,
    torch._C._is_torch_function_mode_enabled,
)
autocast_enabled = torch._C._is_any_autocast_enabled

# `torch.autocast(enabled=False)` for every device at once, in a tenth of its time (2.0+).
without_autocast: Callable[[], Any] = torch._C._DisableAutocast


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """`unobserved`, for function modes too: a tracer's would refuse to read a value (2.0+)."""
    with unobserved(), torch._C.DisableTorchFunction():
        yield


def is_traced() -> bool:
    """Whether a dispatch mode may be recording operators, and so would miss a branch (2.0+)."""
    if not torch._C._len_torch_dispatch_stack():
        return False
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return not all(getattr(mode, "only_counts", False) for mode in modes)


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether a mode, `torch.func` or forward-mode autograd needs to see each operator (2.0+)."""
    return (
        torch.overrides.has_torch_function_unary(tensor)
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or is_traced()
    )


# Wrappers and stand-ins

# Makes one wrapper a storage alias of another. The compiler reads aliasing from storages (2.2+).
share_storage: Callable[[torch.Tensor, torch.Tensor], None] = torch._functionalize_unsafe_set

# Whether a plain tensor is dense, and not a stand-in made by `vmap` or its kin (2.0+).
is_ordinary = torch._C._has_storage

# Whether a tensor, or what it wraps, is one of the compiler's, which have no values (2.1+).
is_fake: Callable[[torch.Tensor], bool] = torch._subclasses.fake_tensor.is_fake


def count_aliases(tensor: torch.Tensor) -> int:
    """How many things hold the memory of `tensor`, also those that are not its views (2.1+)."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata)


def is_faking() -> bool:
    """Whether new tensors are fake, even those made from real ones (2.1+)."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


@contextlib.contextmanager
def fake_tensors() -> Iterator[None]:
    """Make new tensors fake, out of sight of all other modes. Its first use loads Dynamo (2.0+)."""
    with without_modes(), torch._subclasses.FakeTensorMode():
        yield


def new_fake_mode() -> Any:
    """A mode whose tensors may get sizes that depend on values. It loads SymPy (2.1+)."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return torch._subclasses.FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)


def fake_tensor(mode: Any, meta: torch.Tensor) -> torch.Tensor:
    """The fake CPU tensor with the metadata of `meta` (2.0+)."""
    return torch._subclasses.FakeTensor(mode, meta, torch.device("cpu"))


def usable(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, or what it wraps where AOTAutograd has left the mode that it needs (2.2+)."""
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL)
    if isinstance(tensor, FunctionalTensor) and mode is None:
        return torch._from_functional_tensor(tensor.elem)
    return tensor


# Autograd's engine

# The frames of a module's call, its hooks included, and of a call of autograd's engine (2.3+).
MODULE_CALL = torch.nn.Module._call_impl.__code__
BACKWARD_CALL = torch.autograd.graph._engine_run_backward.__code__

# The methods through which autograd's engine enters a node written in Python; the second is 2.12+.
BACKWARD_ENTRIES = ("apply", "apply_boxed")

# The node that autograd's engine is running, or None; the number of this thread's next one (2.1+).
running_node: Callable[[], Any] = torch._C._current_autograd_node
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr

# A number for the running backward pass, which a nested one does not share; else -1 (2.0+).
backward_pass_id: Callable[[], int] = torch._C._current_graph_task_id


def in_backward_pass() -> bool:
    """Whether autograd's engine is running on this thread, as it is for a recomputation (2.0+)."""
    return torch._C._current_graph_task_id() != -1


def in_autograd_function() -> bool:
    """Whether the `forward` or the `backward` of an `autograd.Function` is running (2.1+).

    Besides inference mode, only such a `forward` turns forward-mode autograd off.
    """
    if not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
        return True
    return isinstance(running_node(), torch.autograd.function.BackwardCFunction)


def fate_of_gradient(accumulator: Any) -> Literal["accumulated", "returned", "dropped"]:
    """What the running backward pass does with the gradient for a leaf's node (2.0+)."""
    try:
        return "accumulated" if torch._C._will_engine_execute_node(accumulator) else "dropped"
    except RuntimeError:  # It refuses to answer for an input of `autograd.grad`.
        return "returned"


def node_number(node: Any) -> int:
    """The place of an autograd node among those that its thread has made (2.1+)."""
    return int(node._sequence_nr())


def when_backward_ends(callback: Callable[[], None]) -> None:
    """Call `callback` once the running backward pass is complete (2.0+)."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def bare_apply(function: Any) -> Callable[..., Any]:
    """An `autograd.Function`'s `apply`, without the Python that serves `torch.func` (2.0+)."""
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


def current_saved_tensors_hooks() -> Any:
    """The pack and unpack hooks in force, or None. New ones would hide them (2.8+)."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def is_checkpointing() -> bool:
    """Whether a non-reentrant checkpoint, in either of its runs, gets the tensors saved (2.8+)."""
    hooks = current_saved_tensors_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


@skip_dynamo
def get_thread_state(key: str) -> Any:
    """Thread-local state that, unlike Python's, follows a backward pass to its threads (2.1+)."""
    return torch._C._get_obj_in_tls(key) if torch._C._is_key_in_tls(key) else None


@skip_dynamo
def set_thread_state(key: str, value: Any) -> None:
    """Set what `get_thread_state` reads. None removes it, as a thread must before it ends."""
    if value is None and hasattr(torch._C, "_remove_obj_from_tls"):  # 2.11 can only overwrite.
        torch._C._remove_obj_from_tls(key)
        return
    if torch.__version__ < "2.13":  # It releases a reference that it never took.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    torch._C._stash_obj_in_tls(key, value)


# Autograd's records in a tensor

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


def attach_gradient_hooks(leaf: torch.Tensor, more: dict[Any, Any]) -> None:
    """Have autograd run the hooks of `leaf` and `more`, even if it needs no gradient yet (2.0+)."""
    hooks: Any = OrderedDict() if leaf._backward_hooks is None else leaf._backward_hooks
    hooks.update(more)
    leaf._backward_hooks = hooks


def gradient_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """`tensor.grad`, with no warning for a tensor that is no leaf."""
    with warnings.catch_warnings(action="ignore"):
        return tensor.grad


def accumulation_hooks(leaf: torch.Tensor) -> Any:
    """The hooks of `register_post_accumulate_grad_hook`, by id, or None (2.1+)."""
    return leaf._post_accumulate_grad_hooks


def set_hook_tables(leaf: torch.Tensor, gradient: Any, accumulation: Any) -> None:
    """Have autograd run these very tables, from which the hooks' handles remove them (2.1+)."""
    if gradient is not None:
        leaf._backward_hooks = gradient
    if accumulation is not None:
        leaf._post_accumulate_grad_hooks = accumulation


def leaf_being_reached() -> Any:
    """Inside a leaf's gradient hook: that leaf, which the hook is not told (2.0+)."""
    return getattr(torch._C._current_autograd_node(), "variable", None)


# Modules and meshes

# What `nn.Parameter` sets on a tensor subclass, in place of changing its class (2.0+).
PARAMETER_MARK = "_is_param"


def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    """A module's table of parameters, which unlike `setattr` takes a computed tensor (2.0+)."""
    return module._parameters


def children_of(module: torch.nn.Module) -> dict[str, Any]:
    """A module's table of submodules, which is many times quicker than `children()` (2.0+)."""
    return module._modules


def forward_pre_hooks(module: torch.nn.Module) -> list[Any]:
    """What `register_forward_pre_hook` has been given (2.0+)."""
    return list(module._forward_pre_hooks.values())


def default_store() -> Any:
    """The store of the default process group (2.0+)."""
    return torch.distributed.distributed_c10d._get_default_store()


def root_of_torch_mesh(mesh: Any) -> Any:
    """The mesh that one of PyTorch's meshes was cut from, or itself (2.10+)."""
    return mesh._get_root_mesh()
