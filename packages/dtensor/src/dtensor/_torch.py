"""Every private PyTorch name that the package uses, with the reason.

Written against torch 2.13. None of these imports loads Dynamo or SymPy.
"""

import contextlib
import ctypes
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

# Lets meta kernels that are written in Python take the place of those in C++ (2.0+).
from torch._dispatch.python import enable_python_dispatcher

# The only way to make Dynamo treat an object of ours as a constant (2.11+).
from torch._library import opaque_object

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

Operator = OpOverload
OperatorPacket = OpOverloadPacket

# Makes one wrapper a storage alias of another. The compiler reads aliasing from storages (2.2+).
share_storage: Callable[[torch.Tensor, torch.Tensor], None] = torch._functionalize_unsafe_set

# Whether a plain tensor is dense, and not a stand-in made by `vmap` or its kin (2.0+).
is_ordinary = torch._C._has_storage

# Lifts the active dispatch modes for a while, but leaves subclasses their operators (2.0+).
without_modes: Callable[[], Any] = torch.utils._python_dispatch._disable_current_modes

# Whether a tensor, or what it wraps, is one of the compiler's, which have no values (2.1+).
is_fake: Callable[[torch.Tensor], bool] = torch._subclasses.fake_tensor.is_fake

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

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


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


def decomposed_operators() -> list[Operator]:
    """The operators that have a `decomposition_of`."""
    return [op for op in torch._decomp.decomposition_table if isinstance(op, OpOverload)]


def decomposition_of(op: Operator) -> Callable[..., Any] | None:
    """PyTorch's Python definition of `op` by other operators, if it has one (2.0+)."""
    return torch._decomp.decomposition_table.get(op)


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """`unobserved`, for function modes too: a tracer's would refuse to read a value (2.0+)."""
    with unobserved(), torch._C.DisableTorchFunction():
        yield


def in_backward_pass() -> bool:
    """Whether autograd's engine is running on this thread, as it is for a recomputation (2.0+)."""
    return torch._C._current_graph_task_id() != -1


# A number for the running backward pass, which a nested one does not share; else -1 (2.0+).
backward_pass_id: Callable[[], int] = torch._C._current_graph_task_id


# The frames of a module's call, its hooks included, and of a call of autograd's engine (2.3+).
MODULE_CALL = torch.nn.Module._call_impl.__code__
BACKWARD_CALL = torch.autograd.graph._engine_run_backward.__code__

# The node that autograd's engine is running, or None; the number of this thread's next one (2.1+).
running_node: Callable[[], Any] = torch._C._current_autograd_node
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr


def node_number(node: Any) -> int:
    """The place of an autograd node among those that its thread has made (2.1+)."""
    return int(node._sequence_nr())


def when_backward_ends(callback: Callable[[], None]) -> None:
    """Call `callback` once the running backward pass is complete (2.0+)."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def current_saved_tensors_hooks() -> Any:
    """The pack and unpack hooks in force, or None. New ones would hide them (2.8+)."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def leave_graph() -> None:
    """Make Dynamo, if it is tracing the caller, leave that call to eager code (2.0+)."""
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break()


def version_of(tensor: torch.Tensor) -> int:
    """Autograd's count of the writes to `tensor`. Inference tensors have none (2.0+)."""
    return 0 if tensor.is_inference() else tensor._version


def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    """A module's table of parameters, which unlike `setattr` takes a computed tensor (2.0+)."""
    return module._parameters


def size_hint(size: Any) -> int:
    """The example value of a size that may be symbolic, with no guard on it (2.0+)."""
    if type(size) is int:
        return size
    hint = size.node.hint
    return 2 if hint is None else int(hint)


def constant_of(size: Any) -> int | None:
    """The value of a symbolic size that guards have left only one (2.2+)."""
    expression = size.node.expr
    return int(expression) if expression.is_number else None


def follows_from_guards(condition: Any) -> bool:
    """Whether a symbolic condition is certain. Whoever made its symbols loaded this module."""
    return torch.fx.experimental.symbolic_shapes.statically_known_true(condition)


def with_symbols_at(size: Any, value: int) -> int:
    """What a symbolic size comes to if each symbol is `value`, with no guard (2.0+)."""
    expression = size.node.expr
    try:
        return int(expression.subs(dict.fromkeys(expression.free_symbols, value)))
    except ZeroDivisionError:
        return value


@contextlib.contextmanager
def symbolic_tensors(symbol: Any) -> Iterator[None]:
    """`fake_tensors`, whose sizes may be symbols of the trace that `symbol` belongs to (2.4+).

    Only Python's meta kernels leave sizes symbolic. What depends on values raises, since a symbol
    for it would belong to no operator of the graph.
    """
    shape_env = symbol.node.shape_env
    before = len(shape_env.pending_fresh_unbacked_symbols)
    with (
        without_modes(),
        enable_python_dispatcher(),
        torch._subclasses.FakeTensorMode(shape_env=shape_env),
    ):
        try:
            yield
        finally:
            made = shape_env.pending_fresh_unbacked_symbols[before:]
            del shape_env.pending_fresh_unbacked_symbols[before:]
    if made:
        raise NotImplementedError("The size of a result depends on values.")


def size_tracker(given: Sequence[Any]) -> Callable[[Any], Any]:
    """A function from a size that was computed out of a tracer's sight to one that it has seen.

    PyTorch's tracer looks an unseen size up by its symbols. Arithmetic on it can then replace a
    symbol's entry by one that depends on itself, which ends in a `RecursionError` (2.10+).
    """
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    if mode is None or not given:
        return lambda size: size
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    seen = {size.node.expr: size for size in given if isinstance(size, torch.SymInt)}

    def tracked(size: Any) -> Any:
        if type(size) is int:
            return size
        expression, entries = size.node.expr, mode.tracer.sympy_expr_tracker
        if expression not in seen and expression.free_symbols <= entries.keys():
            symbols = {s: seen.get(s, entries[s].value) for s in expression.free_symbols}
            seen[expression] = sympy_interp(PythonReferenceAnalysis, symbols, expression)
        return seen.get(expression, size)

    return tracked


def usable(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, or what it wraps where AOTAutograd has left the mode that it needs (2.2+)."""
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL)
    if isinstance(tensor, FunctionalTensor) and mode is None:
        return torch._from_functional_tensor(tensor.elem)
    return tensor


def root_of_torch_mesh(mesh: Any) -> Any:
    """The mesh that one of PyTorch's meshes was cut from, or itself (2.10+)."""
    return mesh._get_root_mesh()


def schema_of(op: Operator) -> torch.FunctionSchema:
    """The operator's signature, the only source of its names and alias annotations (2.0+)."""
    return op._schema


def kernel_of(op: Operator) -> Callable[..., Any]:
    """What `op(...)` calls, without its Python frame (2.0+)."""
    kernel: Callable[..., Any] = op._op
    return kernel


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


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that autograd takes `tensor` to be a view of (2.0+)."""
    return tensor._base


def gradient_hooks(tensor: torch.Tensor) -> Any:
    """The hooks that `register_hook` has put on `tensor`, by id, or None (2.0+)."""
    return tensor._backward_hooks


# What `nn.Parameter` sets on a tensor subclass, in place of changing its class (2.0+).
PARAMETER_MARK = "_is_param"


def attach_gradient_hooks(leaf: torch.Tensor, more: dict[Any, Any]) -> None:
    """Have autograd run the hooks of `leaf` and `more`, even if it needs no gradient yet (2.0+)."""
    hooks: Any = OrderedDict() if leaf._backward_hooks is None else leaf._backward_hooks
    hooks.update(more)
    leaf._backward_hooks = hooks


def leaf_being_reached() -> Any:
    """Inside a leaf's gradient hook: that leaf, which the hook is not told (2.0+)."""
    return getattr(torch._C._current_autograd_node(), "variable", None)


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


def custom_overload(definition: CustomOpDef) -> Operator:
    """The operator behind a function that `torch.library.custom_op` has decorated (2.4+)."""
    return definition._opoverload


def is_faking() -> bool:
    """Whether new tensors are fake, even those made from real ones (2.1+)."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def in_compiler() -> bool:
    """Whether `torch.compile` is at work on this thread, in Dynamo or in a back end (2.2+)."""
    return torch._guards.CompileContext.try_get() is not None


def is_traced() -> bool:
    """Whether a dispatch mode may be recording operators, and so would miss a branch (2.0+)."""
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return not all(getattr(mode, "only_counts", False) for mode in modes)


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether a mode, `torch.func` or forward-mode autograd needs to see each operator (2.0+)."""
    return (
        torch.overrides.has_torch_function_unary(tensor)
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or (torch._C._len_torch_dispatch_stack() > 0 and is_traced())
    )


@contextlib.contextmanager
def honouring_conjugates() -> Iterator[None]:
    """Inside `__torch_dispatch__`, kernels ignore the lazy conjugates that they make (2.0+)."""
    keys, excluding = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with excluding(keys.Conjugate, False), excluding(keys.Negative, False):
        yield


# Before 2.13 a constant's class needs this base, whose metaclass slows `isinstance` down.
if TYPE_CHECKING or torch.__version__ >= (2, 13):
    _OpaqueBase = object
else:
    from torch._opaque_base import OpaqueBase as _OpaqueBase


class ConstantBase(_OpaqueBase):
    """The base of classes for `register_constant`."""

    if not TYPE_CHECKING and torch.__version__ < (2, 12):

        @property
        def real_obj(self) -> Any:
            """Dynamo asks a constant for this as if it were a stand-in."""
            return self

    def tracing_mode(self) -> str:
        """Unless "real", a graph of subclasses returns a stand-in for a constant (2.13+).

        Only AOTAutograd may get that answer: Dynamo would put no guard on a "real" object.

        :meta private:
        """
        return "real" if is_dynamo_active() and _tracer().output.should_exit else "fake"


def _tracer() -> Any:
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()


def real_object(value: Any) -> Any:
    """The object for which a compiler has passed a stand-in, or else `value` itself (2.11+)."""
    return getattr(value, "real_obj", value)


def register_constant(cls: type, members: tuple[str, ...], traced: tuple[str, ...] = ()) -> None:
    """Have Dynamo guard on instances by `==`, evaluate `members` and step into `traced`."""
    real = dict.fromkeys(members, opaque_object.MemberType.USE_REAL)
    if not TYPE_CHECKING and torch.__version__ < (2, 12):  # Later ones do so for any other method.
        real |= dict.fromkeys(traced, opaque_object.MemberType.INLINED)
    if hasattr(opaque_object, "register_custom_class"):  # 2.14+
        opaque_object.register_custom_class(cls, typ="constant", members=real)
    else:
        opaque_object.register_opaque_type(cls, typ="value", members=real)


def is_dynamo_active() -> bool:
    """Whether Dynamo is tracing on this thread. Unlike the public test, for code that it runs."""
    tracer = sys.modules.get("torch._dynamo.symbolic_convert")
    return getattr(getattr(tracer, "tls", None), "current_tx", None) is not None


def may_break_graph() -> bool:
    """Whether Dynamo is tracing on this thread, and may leave a call to eager code (2.9+)."""
    if not is_dynamo_active():
        return False
    tracer = _tracer()
    return not (tracer.one_graph or tracer.error_on_graph_break or tracer.output.should_exit)


def guard_on_result(function: Callable[[], object]) -> None:
    """Reuse the graph that Dynamo is making only while a module's `function` gives the same."""
    from torch._dynamo import guards, source, symbolic_convert

    tracer = symbolic_convert.InstructionTranslator.current_tx()
    if tracer.output.should_exit:  # The back end is running, and the trace has its guards.
        return
    named = source.AttrSource(tracer.import_source(function.__module__), function.__name__)
    result = source.CallFunctionNoArgsSource(named)
    guards.install_guard(result.make_guard(guards.GuardBuilder.EQUALS_MATCH))


def guard_on_function_state(cls: type, attribute: str, update: Callable[..., None]) -> None:
    """Guard the graph that Dynamo is making on an attribute of its function's one `cls()` (2.3+).

    When the graph is complete, and before the guard is built, `update` gets that instance, the
    stand-ins of the inputs by name, and those of all nodes.
    """
    from torch._dynamo import guards, source, symbolic_convert

    output = symbolic_convert.InstructionTranslator.current_tx().output
    if output.should_exit or output.frame_state is None or output.export:
        return
    if cls.__qualname__ in vars(output):
        return
    shared: Any = output.frame_state
    state = vars(output)[cls.__qualname__] = shared.setdefault(cls.__qualname__, cls())

    def finalize(module: torch.fx.GraphModule) -> None:
        inputs = {str(each.source): each.fake for each in output.tracked_fakes}
        values = [node.meta.get("example_value") for node in module.graph.nodes]
        update(state, inputs, tree_flatten(values)[0])

    output.add_graph_finalizer(finalize)
    named = source.GlobalSource(output.install_global_by_id("__dtensor_state", state))
    guard = source.AttrSource(named, attribute).make_guard(guards.GuardBuilder.EQUALS_MATCH)
    guards.install_guard(guard)


def keep_as_graph_input(size: Any) -> None:
    """Make a symbol an input of the graph that Dynamo is making, read or not (2.11 to 2.14)."""
    output = _tracer().output
    symbol, tracer = size.node.expr, output.root_tracer
    sources = size.node.shape_env.var_to_sources.get(symbol)
    if output.should_exit or output.export or not sources or symbol in tracer.bound_symbols:
        return
    tracer._lift_basic_symbols(size, sources[0])
    # Dynamo drops an input with no user, but keeps a user whose value it has not worked out.
    tracer.graph.call_function(operator.pos, (tracer.bound_symbols[symbol].node,))


# The methods through which autograd's engine enters a node written in Python; the second is 2.12+.
BACKWARD_ENTRIES = ("apply", "apply_boxed")

# `torch.autograd.graph.increment_version` for a sequence, without its Python frame (2.6+).
increment_versions: Callable[[Any], None] = torch._C._increment_version
