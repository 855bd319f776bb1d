"""The private PyTorch names that only this package uses, with the reason.

Written against torch 2.13. None of these imports loads Dynamo or SymPy.
"""

import itertools
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch

from subclass_core._internals import (
    Caller,
    FakeTensor,
    Operator,
    accumulation_hooks,
    gradient_hooks,
    has_storage,
    unobserved,
    view_base,
    without_modes,
)

# Undoes `enable_python_dispatcher` for a while (2.0+).
without_python_kernels: Callable[[], Any] = torch._C._DisablePythonDispatcher

# What `torch.nn.utils.rnn.pad_packed_sequence` calls, and so what a function mode sees (2.0+).
pad_packed_sequence: Callable[..., Any] = torch._pad_packed_sequence


# Calls a function without offering it to the active function mode once more, so that the mode
# can stay on inside it. None where PyTorch lacks it.
call_past_function_mode: Callable[..., Any] | None = getattr(
    torch.overrides, "redispatch_function", None
)

# How a fake operator says that it cannot run (2.0+).
NO_FAKE_KERNEL = torch._subclasses.fake_tensor.UnsupportedOperatorException

# Assumes a symbolic condition, which is then checked at run time (2.1+).
expect: Callable[[Any], None] = torch._check


# Where a module keeps its registered attributes, and the hooks that a call runs (2.0+).
MODULE_REGISTRIES = ("_parameters", "_buffers", "_modules")
MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

# Guards that skip autograd, and that put saved dispatch keys back (2.1+).
past_autograd: Callable[[], Any] = torch._C._AutoDispatchBelowADInplaceOrView
with_dispatch_keys: Callable[..., Any] = torch._C._ForceDispatchKeyGuard


_NO_DISPATCH = torch.Tensor.__torch_dispatch__
_SERIAL = itertools.count()


def redispatches(cls: type) -> bool:
    """Whether `cls` turns an operator into others. A fake tensor stands for a plain one."""
    handler = getattr(cls, "__torch_dispatch__", _NO_DISPATCH)
    return handler is not _NO_DISPATCH and not issubclass(cls, FakeTensor)


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """The tensor's storage. Sparse tensors and those of `torch.func` have none (2.0+)."""
    return tensor.untyped_storage() if has_storage(tensor) else None


def storage_key(tensor: torch.Tensor) -> int:
    """Equal for the tensors of one storage, and unlike an address also where it is empty (2.0+)."""
    return int(tensor.untyped_storage()._cdata)


def direct_call(op: Any) -> Any:
    """An operator without the Python frame of its `__call__` (2.0+)."""
    return op._op if type(op) is Operator else op


def hooks_of(tensor: torch.Tensor) -> list[dict[int, Any]]:
    """The tables of a tensor's hooks, which have no getter (2.1+)."""
    return list(filter(None, (gradient_hooks(tensor), accumulation_hooks(tensor))))


def cut_history(tensor: torch.Tensor) -> None:
    """Make a tensor a leaf in place. A view's history is that of its base (2.0+)."""
    (tensor if (base := view_base(tensor)) is None else base).detach_()


def generator_key(generator: torch.Generator) -> int:
    """Equal for all the Python objects that stand for one generator (2.0+)."""
    return int(generator._cdata)  # type: ignore[attr-defined]


_CHECKPOINT, _DRAWING = "torch.utils.checkpoint", "Tracing random operators under `checkpoint`"
_RECOMPUTING = Caller(_DRAWING, _CHECKPOINT, "recompute_fn", reads=("preserve_rng_state",))
_REENTERING = Caller(
    _DRAWING, _CHECKPOINT, "CheckpointFunction.backward", ("ctx",), "preserve_rng_state"
)


def _checkpoint_frames() -> Iterator[FrameType]:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return (f for f in frames if f.f_globals.get("__name__") == _CHECKPOINT)


def in_checkpoint_marker() -> bool:
    """Whether the `autograd.Function` is the one, with no gradient, in `checkpoint` (2.11).

    A wrong "no" only has the graph's gradient refused.
    """
    return any(f.f_code.co_qualname.startswith("_NoopSaveInputs.") for f in _checkpoint_frames())


def in_rewound_recomputation() -> bool:
    """Whether `checkpoint` has put the generators back, to run its function again (2.1+)."""
    for frame in _checkpoint_frames():
        _RECOMPUTING.verify()
        _REENTERING.verify()
        if frame.f_code.co_name == "recompute_fn" and frame.f_locals.get("preserve_rng_state"):
            return True
        if frame.f_code.co_name == "backward":
            return bool(getattr(frame.f_locals.get("ctx"), "preserve_rng_state", False))
    return False


def fake_alias(tensor: FakeTensor) -> FakeTensor:
    """A fake that keeps the present metadata of `tensor`, made without a fake operator (2.1+)."""
    mode = tensor.fake_mode
    before, mode.in_kernel_invocation = mode.in_kernel_invocation, True
    try:
        with unobserved(), without_python_kernels():
            with past_autograd():
                meta = torch.ops.aten.detach.default(tensor)
            return FakeTensor(mode, meta, tensor.fake_device)
    finally:
        mode.in_kernel_invocation = before


def has_symbolic_sizes(tensor: torch.Tensor) -> bool:
    """Whether a size, a stride or the offset is symbolic (2.1+)."""
    return bool(tensor._has_symbolic_sizes_strides)


def new_shape_env() -> Any:
    """The keeper of symbols and guards. It loads SymPy, so it is imported late (2.1+)."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return ShapeEnv(duck_shape=False)


def new_size(env: Any, example: int) -> Any:
    """A symbolic size of at least 2. A symbol must have one of Dynamo's sources (2.1+)."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    source = ConstantSource(f"size{next(_SERIAL)}")
    symbol = env.create_symbol(example, source, DimDynamic.DYNAMIC)
    return env.create_symintnode(symbol, hint=example, source=source)


def needs_fixed_sizes(error: BaseException) -> bool:
    """Whether `error` comes from C++ code that has met a symbolic size (2.1+)."""
    signs = ("on tensor with symbolic sizes", "modify sizes for customized tensor")
    return any(sign in str(error) for sign in signs)


def is_undecidable(error: BaseException) -> bool:
    """Whether `error` reports a branch on a symbol that depends on data (2.1+)."""
    return "GuardOnDataDependentSymNode" in f"{type(error).__name__} {error}"


def follows_data(tensor: FakeTensor) -> bool:
    """Whether the tensor's mode has made a symbol for something that depends on data (2.3+)."""
    env = tensor.fake_mode.shape_env
    return env is not None and bool(env.pending_fresh_unbacked_symbols)


def dispatch_keys() -> tuple[Any, Any]:
    """The dispatch keys that this thread includes and excludes (2.1+)."""
    return torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()


@contextmanager
def without_any_mode() -> Iterator[None]:
    """Set aside every function mode and dispatch mode (2.1+)."""
    count = torch._C._len_torch_function_stack()
    popped = [torch._C._pop_torch_function_stack() for _ in range(count)]
    try:
        with without_modes():
            yield
    finally:
        for mode in reversed(popped):
            torch._C._push_on_torch_function_stack(mode)
