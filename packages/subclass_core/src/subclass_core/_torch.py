"""The private PyTorch names that only this package uses, with the reason.

Written against torch 2.13. None of these imports loads Dynamo or SymPy.
"""

import functools
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any, Protocol, TypeVar, cast

import torch

# The two functions that PyTorch's file format names for a wrapper subclass. They honour
# `map_location`, and `weights_only=True` allows them (2.4+).
from torch._tensor import _rebuild_from_type_v2 as rebuild_with_state
from torch._utils import _rebuild_wrapper_subclass as rebuild_shell

from subclass_core._internals import (
    SUBCLASS_ENTRY,
    TRACING_A_GRAPH,
    Operator,
    count_dispatch_modes,
    dynamo_tracer,
    skip_code,
    transforms_active,
    unobserved,
    unrecorded,
)

# Type checkers let other modules use an imported name only if it is listed.
__all__ = ["rebuild_shell", "rebuild_with_state"]

Size = Sequence[int | torch.SymInt]

_TensorT = TypeVar("_TensorT", bound=torch.Tensor)


class _MakeShell(Protocol):
    def __call__(
        self,
        cls: type[_TensorT],
        size: Size,
        strides: Size | None = None,
        storage_offset: int | torch.SymInt | None = None,
        *,
        dtype: torch.dtype | None = None,
        layout: torch.layout = ...,
        device: torch.device | str | None = None,
        requires_grad: bool = False,
    ) -> _TensorT: ...


# The only way to make a tensor that has metadata and no data (2.0+).
make_shell = cast(_MakeShell, torch.Tensor._make_wrapper_subclass)
"""Make a tensor of `cls` that has metadata and no data. Set its fields afterwards.

It is for a subclass with a `__new__` of its own, and calls no constructor.

Args:
    cls: A subclass of `torch.Tensor` that defines `__torch_dispatch__`.
    size: The outer shape.
    strides: The outer strides, in elements. By default contiguous ones.
    storage_offset: The outer offset, in elements. It needs `strides`.
    dtype: The outer dtype. By default PyTorch's default.
    layout: The outer layout.
    device: The device that the tensor reports. By default the CPU.
    requires_grad: Whether autograd follows the tensor.
"""

# PyTorch recognises this very object, and then skips `__torch_function__` in C++ (2.0+).
DISABLED_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


_VERSIONS = torch._C.DispatchKey.ADInplaceOrView
PIN_MEMORY = torch.ops.aten._pin_memory.default  # What `pin_memory()` calls (2.0+).
_META_ONLY = torch._C.DispatchKeySet(torch._C.DispatchKey.Meta)
_SET_STORAGE = torch.ops.aten.set_.source_Storage_storage_offset


def with_version_of(base: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    """`view` with the version counter of `base`. Below autograd a view gets its own (2.0+)."""
    if count_dispatch_modes() or transforms_active():
        return view  # A tracer knows it by its identity.
    if base.is_inference() or torch._C._dispatch_keys(base) != torch._C._dispatch_keys(view):
        return view
    with unobserved(), torch._C._SetExcludeDispatchKeyGuard(_VERSIONS, False):
        alias = base.detach()
        alias.data = view
    return alias


@functools.cache
def core_decompositions() -> Mapping[Any, Callable[..., Any]]:
    """Decompositions into core ATen. The public table loads all of `torch.export` (2.6+)."""
    return torch._decomp._core_aten_decompositions_post_autograd()


def assign_shell(wrapper: torch.Tensor, source: torch.Tensor) -> None:
    """PyTorch's own `.data =`, which copies the outer metadata and no Python attribute."""
    # Its type check is an operator, which would otherwise be sent to the subclass (2.0+).
    with unobserved():
        cast(Any, torch._C.TensorBase).data.__set__(wrapper, source)


# What `x.data = y` asks first, and the only operator that it calls (2.0+).
MAY_ASSIGN_DATA = torch.ops.aten._has_compatible_shallow_copy_type.default

_ATEN = torch.library.Library("aten", "IMPL")


def see_before_autograd(op: Operator, kernel: Callable[..., Any]) -> None:
    """Have a composite `op` call `kernel(proceed, *args)` where a subclass or a mode takes part.

    Autograd takes such an operator apart before `__torch_dispatch__` could see it. Only tensors
    with that method, and modes, have this earlier key, so plain calls do not come here (2.9+).
    """
    ordinary = torch.library.get_kernel(op, SUBCLASS_ENTRY)

    def run(keys: Any, *args: Any) -> Any:
        return kernel(functools.partial(ordinary.call_boxed, keys), *args)

    skip_code(run.__code__)
    _ATEN.impl(op, run, SUBCLASS_ENTRY, with_keyset=True)


def asks_before_assigning() -> bool:
    """Whether Python code, such as that of `Module.to`, has called `MAY_ASSIGN_DATA` by name.

    A wrong "no" only has the assignment refused.
    """
    frames = traceback.walk_stack(sys._getframe(1))
    return any(MAY_ASSIGN_DATA._opname in frame.f_code.co_names for frame, _ in frames)


def set_geometry(
    wrapper: torch.Tensor, size: Size, stride: Size, storage_offset: int | torch.SymInt = 0
) -> None:
    """Change a wrapper's outer size, strides and offset in place, without dispatching.

    The wrapper may grow. Its inner tensors, its autograd history and its version stay as they
    are. This is what `t_()`, `resize_()` and `out=` need once the inner tensors have changed.

    Args:
        wrapper: An instance of a wrapper subclass.
        size: Its new shape.
        stride: Its new strides, in elements.
        storage_offset: Its new offset, in elements.
    """
    # The meta kernel of `set_` is the one that grows a storage without touching its memory.
    with unrecorded():
        storage = wrapper.untyped_storage()
        _SET_STORAGE.redispatch(_META_ONLY, wrapper, storage, storage_offset, size, stride)


def record_construction(wrapper: torch.Tensor, /, *args: Any, **kwargs: Any) -> None:
    """Put a constructor's call into the graph that `torch.export` is tracing (2.7+)."""
    # This loads Dynamo, which an export has done already.
    from torch._export.wrappers import mark_subclass_constructor_exportable_experimental as mark

    def __init__(*args: Any, **kwargs: Any) -> None:
        """PyTorch marks only a function of this name."""

    mark(__init__)(wrapper, *args, **kwargs)


def frames_offered_to_dynamo(fn: Callable[[], object]) -> set[CodeType]:
    """Run `fn` eagerly, and return the code at which Dynamo could have started to compile (2.7+).

    Counting graphs would miss a frame that Dynamo tries and gives up on.
    """
    from torch._dynamo.types import ConvertFrameReturn  # Loads Dynamo.

    offered = set()

    def decline(frame: Any, *state: Any) -> Any:
        offered.add(frame.f_code)
        return ConvertFrameReturn(apply_to_code=False)

    set_callback: Any = torch._C._dynamo.eval_frame.set_eval_frame
    previous = set_callback(decline)
    try:
        fn()
    finally:
        set_callback(previous)
    return offered


def note_on_dynamo_graph(text: str) -> None:
    """Keep text on the module of the graph that Dynamo is tracing on this thread, if it is.

    The key of AOTAutograd's cache covers that module's attributes (2.11 to 2.14).
    """
    if (output := _dynamo_output()) is None:
        return
    notes = vars(output).setdefault("subclass_core_notes", set())
    if not notes:
        output.add_graph_finalizer(
            lambda module: setattr(module, "cache_key_notes", repr(sorted(notes)))
        )
    notes.add(text)


def _dynamo_output() -> Any:
    return getattr(dynamo_tracer(), "output", None)


_UNFLATTENING_FRAMES = 13


def joint_trace_counts() -> tuple[Any, int] | None:
    """AOTAutograd's record of a graph's plain outputs, and how many of those are written inputs.

    None unless it is unflattening an input to trace both passes. It passes a subclass neither, so
    they are read from its `inner_fn`, a few frames up (2.11 to 2.14).
    """
    found = TRACING_A_GRAPH.read(_UNFLATTENING_FRAMES)
    if found is None or not found[0]:
        return None
    _, subclasses, meta = found
    module = sys.modules["torch._functorch._aot_autograd.subclass_utils"]
    written = module.compute_inner_mutated_inp_indices_from_subclass_meta
    return subclasses.fw_metadata, len(written(meta, subclasses.fw_metadata))


def wrap_back_end(wrap: Callable[[Any, Callable[..., Any]], Callable[..., Any]]) -> None:
    """If Dynamo is tracing on this thread, have it run `wrap(module, compiled)` as its graph.

    It has no hook between the back end and the graph's call (2.11 to 2.14).
    """
    if (output := _dynamo_output()) is None or output.should_exit or output.export:
        return
    wraps, back_end = vars(output).setdefault("subclass_core_wraps", set()), output.compiler_fn
    if wrap not in wraps:
        wraps.add(wrap)
        output.compiler_fn = lambda module, inputs: wrap(module, back_end(module, inputs))
