"""Every private PyTorch name that the package uses, with the reason unless subclass_core has it.

Written against torch 2.13. None of these imports loads Dynamo or SymPy. Those for symbolic sizes
are in `symbols.py`, those for Dynamo in `dynamo.py`, and what has no name at all in `frames.py`.
"""

import contextlib
import ctypes
import functools
import importlib
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch

# What stands for a plain tensor while AOTAutograd traces a backward pass (2.2+).
from torch._subclasses.functional_tensor import FunctionalTensor as FunctionalTensor
from torch.autograd import forward_ad as forward_ad

from subclass_core import _internals, skip_dynamo
from subclass_core._internals import MODULE_CALL as MODULE_CALL
from subclass_core._internals import SUBCLASS_ENTRY as SUBCLASS_ENTRY
from subclass_core._internals import CustomOpDef as CustomOpDef
from subclass_core._internals import DispatchMode as DispatchMode
from subclass_core._internals import FakeTensor as FakeTensor
from subclass_core._internals import FakeTensorMode as FakeTensorMode
from subclass_core._internals import Operator as Operator
from subclass_core._internals import OperatorPacket as OperatorPacket
from subclass_core._internals import accumulation_hooks as accumulation_hooks
from subclass_core._internals import count_dispatch_modes as count_dispatch_modes
from subclass_core._internals import default_store as default_store
from subclass_core._internals import function_mode_enabled as function_mode_enabled
from subclass_core._internals import gradient_hooks as gradient_hooks
from subclass_core._internals import honouring_conjugates as honouring_conjugates
from subclass_core._internals import in_backward_pass as in_backward_pass
from subclass_core._internals import increment_versions as increment_versions
from subclass_core._internals import is_composite as is_composite
from subclass_core._internals import schema_of as schema_of
from subclass_core._internals import share_storage as share_storage
from subclass_core._internals import transforms_active as transforms_active
from subclass_core._internals import unobserved as unobserved
from subclass_core._internals import unrecorded as unrecorded
from subclass_core._internals import version_of as version_of
from subclass_core._internals import view_base as view_base
from subclass_core._internals import without_autocast as without_autocast
from subclass_core._internals import without_modes as without_modes
from subclass_core._internals import without_torch_function as without_torch_function
from subclass_core._internals import without_transforms as without_transforms

tree_flatten, tree_unflatten = _internals.pytree.tree_flatten, _internals.pytree.tree_unflatten


# Operators


# The higher-order operators behind `flex_attention`, which take a subclass's own kernel (2.5+).
FLEX_ATTENTION: Any = torch.ops.higher_order.flex_attention
FLEX_ATTENTION_BACKWARD: Any = torch.ops.higher_order.flex_attention_backward


def assert_on_device(holds: torch.Tensor, message: str) -> None:
    """Fail in an accelerator's stream, as its kernels do, without making the host wait (2.1+)."""
    torch._assert_async(holds, message)


def kernel_of(op: Operator) -> Callable[..., Any]:
    """What `op(...)` calls, without its Python frame (2.0+)."""
    kernel: Callable[..., Any] = op._op
    return kernel


@functools.cache
def binding_of(name: str, as_method: bool) -> Any:
    """The builtin for the ATen operator `name`, or None. A method has fewer overloads (2.2+)."""
    homes = [torch._C.TensorBase] * as_method + [torch._C._VariableFunctions, torch._C._nn]
    return next((getattr(home, name) for home in homes if hasattr(home, name)), None)


def custom_overload(definition: CustomOpDef) -> Operator:
    """The operator behind a function that `torch.library.custom_op` has decorated (2.4+)."""
    return definition._opoverload


def run_composite(op: Operator, /, *args: Any, **kwargs: Any) -> Any:
    """Run the kernel that autograd would have run.

    Under `inference_mode` its parts must still record their views and count their writes, which
    PyTorch has turned off for `__torch_dispatch__`. A function mode would call `op` again (2.0+).
    """
    is_counted = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COUNTING)  # As `chunk`.
    is_off = skips_versions() and (is_counted or not torch.is_inference_mode_enabled())
    with (
        _internals.without_torch_function(),
        torch._C._SetExcludeDispatchKeyGuard(_COUNTING, is_off),
    ):
        return _internals.run_composite(op, *args, **kwargs)


def run_device_kernel(op: Operator, device: torch.device, /, *args: Any, **kwargs: Any) -> Any:
    """Run the kernel that `op` has for `device`. Modes see only what it calls (2.1+)."""
    key = getattr(torch._C.DispatchKey, torch._C._dispatch_key_for_device(device.type))
    return op.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


def decomposition_of(op: Operator) -> Callable[..., Any] | None:
    """PyTorch's Python definition of `op` by other operators, if it has one (2.0+)."""
    return torch._decomp.decomposition_table.get(op)


@contextlib.contextmanager
def asking_subclasses() -> Iterator[None]:
    """Undo the hiding of subclasses under which `torch.tensor` reads its items (2.0+)."""
    keys, excluding = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with excluding(keys.Python, False), excluding(keys.PythonTLSSnapshot, False):
        yield


# Modes, and whatever else listens to the dispatcher


autocast_enabled = torch._C._is_any_autocast_enabled

# Function modes listen too, and forward-mode autograd while `forward_ad._current_level` is not
# negative. The last is set while Dynamo would compile any Python frame that starts (2.6+).
LISTENERS = (
    transforms_active,
    _internals.count_dispatch_modes,
    autocast_enabled,
    torch._C._dynamo.eval_frame.get_eval_frame_callback,
)

# The function modes of this thread. A default device is one, of the class `DeviceContext` (2.0+).
function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack

# `torch.jit.is_tracing` without its Python frames (2.0+).
is_jit_tracing: Callable[[], bool] = torch._C._is_tracing

# The hooks that every module's call runs (2.0+).
GLOBAL_HOOKS = (
    torch.nn.modules.module._global_forward_hooks,
    torch.nn.modules.module._global_forward_pre_hooks,
)

# The dispatch keys that are left to a call that autograd has seen (2.1+).
BELOW_AUTOGRAD = torch._C._after_ADInplaceOrView_keyset

# A context, which can be entered again, in which no subclass is asked and all that autograd does
# is to link views to their bases (2.1+).
_KEY = torch._C.DispatchKey
_SKIPPED = torch._C.DispatchKeySet(_KEY.Python).add(_KEY.PythonTLSSnapshot)
only_views = functools.partial(
    torch._C._ExcludeDispatchKeyGuard, _SKIPPED.add(_KEY.AutogradFunctionality)
)

# Whether writes go uncounted by autograd, as they do inside `__torch_dispatch__` (2.0+).
_COUNTING = _KEY.ADInplaceOrView
skips_versions = functools.partial(torch._C._dispatch_tls_is_dispatch_key_excluded, _COUNTING)


def is_traced() -> bool:
    """Whether a dispatch mode may be recording operators, and so would miss a branch (2.0+)."""
    if not _internals.count_dispatch_modes():
        return False
    return not all(getattr(mode, "only_counts", False) for mode in _internals.dispatch_modes())


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode autograd needs to see each operator (2.0+)."""
    return transforms_active() or forward_ad._current_level >= 0


def is_differentiated(tensor: torch.Tensor) -> bool:
    """Whether autograd or a transform may need to know what is computed from `tensor`."""
    is_tracked = tensor.requires_grad and torch.is_grad_enabled()
    return is_tracked or transforms_active() or forward_ad._current_level >= 0


def outside_transforms() -> Any:
    """A context in which no transform of `torch.func` runs (2.4+)."""
    return torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack()


# A context that turns forward-mode autograd on (2.0+).
with_tangents: Callable[[], Any] = functools.partial(forward_ad._set_fwd_grad_enabled, True)


# Wrappers and stand-ins

# Whether a tensor is a wrapper of `torch.func`'s; what it wraps; and the dimension of that over
# which it maps, or -1 (2.0+).
is_wrapper: Callable[[torch.Tensor], bool] = torch._C._functorch.is_functorch_wrapped_tensor
unwrapped: Callable[[torch.Tensor], torch.Tensor] = torch._C._functorch.get_unwrapped
batch_dim_of: Callable[[torch.Tensor], int] = torch._C._functorch.maybe_get_bdim

# Whether a tensor is one of autograd's zeros, which have no memory (2.0+).
is_zero_tensor: Callable[[torch.Tensor], bool] = torch.Tensor._is_zerotensor

# Whether a plain tensor is dense, and not a stand-in made by `vmap` or its kin.
is_ordinary = _internals.has_storage

# Whether a tensor, or what it wraps, is one of the compiler's, which have no values (2.1+).
is_fake: Callable[[torch.Tensor], bool] = torch._subclasses.fake_tensor.is_fake


def count_aliases(tensor: torch.Tensor) -> int:
    """How many things hold the memory of `tensor`, also those that are not its views."""
    return _internals.count_storage_users(tensor.untyped_storage())


def is_being_faked(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is fake, and passes for a meta tensor while PyTorch sets it up (2.1+)."""
    return isinstance(tensor, FakeTensor) and tensor.fake_mode.in_kernel_invocation


def is_faking() -> bool:
    """Whether new tensors are fake, even those made from real ones."""
    return _internals.active_fake_mode() is not None


@contextlib.contextmanager
def fake_tensors() -> Iterator[None]:
    """Make new tensors fake, out of sight of all other modes. Its first use loads Dynamo (2.0+)."""
    with without_modes(), FakeTensorMode():
        yield


# What `device` of a fake tensor dispatches (2.0+).
READ_DEVICE = torch.ops.prim.device.default

# What fake tensors raise where only the real kernel can tell the results (2.0+).
NEEDS_KERNEL = (*_internals.NEEDS_DATA, torch._subclasses.fake_tensor.UnsupportedOperatorException)


def fake_tensor(mode: Any, meta: torch.Tensor) -> torch.Tensor:
    """The fake CPU tensor with the metadata of `meta` (2.0+)."""
    return FakeTensor(mode, meta, torch.device("cpu"))


def usable(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, or what it wraps where AOTAutograd has left the mode that it needs (2.2+)."""
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL)
    if isinstance(tensor, FunctionalTensor) and mode is None:
        return torch._from_functional_tensor(tensor.elem)
    return tensor


# Autograd's engine

# The frame of a call of autograd's engine (2.3+).
BACKWARD_CALL = torch.autograd.graph._engine_run_backward.__code__

# The methods through which autograd's engine enters a node written in Python; the second is 2.12+.
BACKWARD_ENTRIES = ("apply", "apply_boxed")

# The node that autograd's engine is running, or None; the number of this thread's next one (2.1+).
running_node: Callable[[], Any] = torch._C._current_autograd_node
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr

# A number for the running backward pass, which a nested one does not share; else -1 (2.0+).
backward_pass_id: Callable[[], int] = torch._C._current_graph_task_id


def in_autograd_function() -> bool:
    """Whether the `forward` or the `backward` of an `autograd.Function` is running (2.1+)."""
    if _internals.in_custom_forward():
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


def renumber_node(node: Any, number: int) -> None:
    """Of the nodes that are ready, autograd runs the one with the highest number (2.3+)."""
    node._set_sequence_nr(number)


def saved_by(node: Any) -> list[Any]:
    """A node's `SavedTensor`s that hold a tensor, in `.data`, and have no hooks (2.8+)."""
    try:
        found = [getattr(node, name) for name in _saving_fields(node.__class__)]
    except RuntimeError:  # A backward pass has freed them.
        return []
    each = (x for field in found for x in (field if isinstance(field, tuple) else (field,)))
    return [saved for saved in each if saved.unpack_hook is None and saved.data is not None]


@functools.lru_cache(maxsize=1024)
def _saving_fields(kind: type) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))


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


@contextlib.contextmanager
def changed_thread_state(key: str, change: Callable[[Any], Any]) -> Iterator[None]:
    """For a while, the state is what `change` makes of the present one."""
    before = get_thread_state(key)
    set_thread_state(key, change(before))
    try:
        yield
    finally:
        set_thread_state(key, before)


# Autograd's records in a tensor


def attach_gradient_hooks(leaf: torch.Tensor, more: dict[Any, Any]) -> None:
    """Have autograd run the hooks of `leaf` and `more`, even if it needs no gradient yet (2.0+)."""
    hooks: Any = OrderedDict() if leaf._backward_hooks is None else leaf._backward_hooks
    hooks.update(more)
    leaf._backward_hooks = hooks


def gradient_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """`tensor.grad`, with no warning for a tensor that is no leaf."""
    with warnings.catch_warnings(action="ignore"):
        return tensor.grad


def set_hook_tables(leaf: torch.Tensor, gradient: Any, accumulation: Any) -> None:
    """Have autograd run these very tables, from which the hooks' handles remove them (2.1+)."""
    if gradient is not None:
        leaf._backward_hooks = gradient
    if accumulation is not None:
        leaf._post_accumulate_grad_hooks = accumulation


def leaf_being_reached() -> Any:
    """Inside a leaf's gradient hook: that leaf, which the hook is not told (2.0+)."""
    return getattr(torch._C._current_autograd_node(), "variable", None)


# Optimizers


def allow_foreach(cls: type[torch.Tensor]) -> contextlib.ExitStack:
    """Optimizers, and clipping, take lists by default only for the classes in these (2.3+).

    Closing the result takes `cls` out again.
    """
    undo = contextlib.ExitStack()
    for module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        classes = getattr(importlib.import_module(module), "_foreach_supported_types", [])
        classes.append(cls)
        undo.callback(classes.remove, cls)
    return undo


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


def root_of_torch_mesh(mesh: Any) -> Any:
    """The mesh that one of PyTorch's meshes was cut from, or itself (2.10+)."""
    return mesh._get_root_mesh()


def grouped_mm(left: torch.Tensor, right: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """The grouped product, by the name that torchtitan calls and that all releases have (2.8+)."""
    return torch._grouped_mm(left, right, offsets)


def has_fused_attention(**arguments: Any) -> bool:
    """Whether `scaled_dot_product_attention` would run a fused kernel, by metadata (2.5+)."""
    with unobserved():
        return bool(torch._fused_sdp_choice(**arguments) != torch._C._SDPBackend.MATH.value)


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    """A module's table of buffers (2.0+)."""
    return module._buffers


def is_making_graph() -> bool:
    """Whether our tracer or PyTorch's records operators, as opposed to any other mode (2.1+)."""
    is_ours = (
        type(mode).__module__.startswith("proxy_trace.") for mode in _internals.dispatch_modes()
    )
    return any(is_ours) or _internals.active_proxy_mode() is not None


@contextlib.contextmanager
def without_function_modes() -> Iterator[None]:
    """Unlike `without_torch_function`, this leaves objects their `__torch_function__` (2.0+)."""
    with contextlib.ExitStack() as stack:
        for _ in function_modes():
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        yield
