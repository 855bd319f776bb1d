"""The private PyTorch names that only funcol uses, with the reason. Written against torch 2.13."""

import contextlib
import ctypes
import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

# `torch.distributed` has these classes too, but hides them from type checkers.
from torch._C._distributed_c10d import AllgatherOptions as AllgatherOptions
from torch._C._distributed_c10d import AllreduceOptions as AllreduceOptions
from torch._C._distributed_c10d import AllToAllOptions as AllToAllOptions
from torch._C._distributed_c10d import BroadcastOptions as BroadcastOptions
from torch._C._distributed_c10d import FileStore as FileStore
from torch._C._distributed_c10d import PrefixStore as PrefixStore
from torch._C._distributed_c10d import ReduceScatterOptions as ReduceScatterOptions
from torch._C._distributed_c10d import Store as Store
from torch._C._distributed_c10d import Work as Work
from torch._C._distributed_c10d import _resolve_process_group

# The compiler traces under this mode, which so sees each operator just before it is recorded.
from torch._subclasses.functional_tensor import FunctionalTensorMode as FunctionalTensorMode
from torch.autograd import forward_ad
from torch.distributed import distributed_c10d as c10d
from torch.utils.checkpoint import CheckpointPolicy

from subclass_core._internals import (
    active_proxy_mode,
    default_store,
    in_compiler,
    schema_of,
    unrecorded,
)

_Function = TypeVar("_Function")

# A call may skip the dispatcher only when nothing listens there; no public function tells.
is_functional_tensor = torch._is_functional_tensor
jit_tracing = torch._C._is_tracing

# `torch.autograd.set_multithreading_enabled`, without making a context manager.
set_autograd_threads = torch._C._set_multithreading_enabled

# The level is -1 outside every `dual_level`. Read in place, it spares the fastest path a call.
forward_ad_state: Any = forward_ad

# Its `_is_profiler_enabled` is a plain variable, the cheapest test for a running profiler.
profiler_state: Any = torch.autograd.profiler

# A named range in a profile. `record_function` would call operators, which modes see and trace.
profiler_range: Any = torch._C._profiler._RecordFunctionFast


# Autograd makes zeros that have no memory behind them. The dispatcher fills them in.
is_zero_tensor = torch.Tensor._is_zerotensor

# Takes sizes, strides and a dtype, in half the time of `torch.empty`. It does not import Dynamo.
empty_on_cpu: Callable[..., torch.Tensor] = cast(Any, torch._C._dynamo.guards)._empty_strided_cpu

# `dist.group.WORLD` reads this record through two properties, on the path of every operator.
# Its `default_pg` is a third, for `_default_pg`.
process_groups = c10d._world


# The tag of a receive that no send answers: see `has_hung_up`.
_UNUSED_TAG = 0x7F0C01A5

# The keys of a node's metadata by which AOTAutograd's partitioner learns in which pass the node
# runs, and whether the backward pass may run it again.
PASS_MARK, RECOMPUTE_MARK = "partitioner_tag", "recompute"


def constant_when_compiling(function: _Function) -> _Function:
    """Do what `torch.compiler.assume_constant_result` does, without its import of Dynamo."""
    cast(Any, function)._dynamo_marked_constant = True
    return function


def forward_ad_active() -> bool:
    """Tell whether tensors can carry tangents. `unpack_dual` is too slow to ask on every call."""
    return forward_ad._current_level >= 0 and not _is_below_autograd()


def _is_below_autograd() -> bool:
    """A subclass's `__torch_dispatch__` runs there, where asking for a tangent is an error."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(
        torch._C.DispatchKey.AutogradFunctionality
    )


def at_end_of_backward_pass(callback: Callable[[], object]) -> None:
    """Callbacks run in the order of these calls, DDP's too, and `backward` raises their errors."""
    torch.autograd.Variable._execution_engine.queue_callback(cast(Any, callback))


def prepare_for_short_lived_threads() -> None:
    """Avoid a crash in CUDA builds of torch 2.11 that find no GPU.

    The first thread to use fake tensors lends the process a stand-in for the device, which dies
    with that thread.
    """
    is_affected = torch.__version__ < "2.13" and torch.version.cuda
    if is_affected and not torch.cuda.is_available():
        cast(Any, torch._C)._ensureCUDADeviceGuardSet()


_MODE_FLAGS = (
    "_is_in_torch_dispatch_mode",
    "_is_in_non_infra_torch_dispatch_mode",
    "_is_in_any_mode_without_ignore_compile_internals",
)


def save_mode_flags() -> Callable[[], None]:
    """Return a function that puts back what the process notes of its dispatch modes (2.11+).

    Modes belong to a thread, but these notes do not. Left on, they fail compiled code's guards.
    """
    notes = vars(torch.utils._python_dispatch)
    saved = {name: notes[name] for name in _MODE_FLAGS if name in notes}

    def restore() -> None:
        notes.update(saved)
        if tell_guards := notes.get("set_is_in_mode_without_ignore_compile_internals"):
            tell_guards(saved[_MODE_FLAGS[-1]])

    return restore


def find_process_group(name: str) -> dist.ProcessGroup | None:
    """Look a process group up by name, as operators must: they cannot take the object."""
    try:
        return _resolve_process_group(cast(Any, name))
    except (RuntimeError, ValueError):
        return None


def beneath(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """Return what a transport may send through: under a "funcol" group, its gloo or NCCL one."""
    return getattr(group, "beneath", group)


def serves_cpu(group: dist.ProcessGroup) -> bool:
    """Tell whether the group takes CPU tensors. Its back end's name may not say."""
    return any(device.type == "cpu" for device in group._device_types)


def backend_name(group: dist.ProcessGroup, device: torch.device) -> str:
    """Return what takes a device's tensors in the group, such as "nccl"; "" if nothing does."""
    if all(served.type != device.type for served in group._device_types):
        return ""
    return str(cast(Any, group._get_backend(device)).name())


def current_stream_address(index: int) -> int:
    """Return `torch.cuda.current_stream(index).cuda_stream`, in a fraction of the time."""
    return torch._C._cuda_getCurrentRawStream(index)


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    """Return the timeout that the group was made with, for which there is no getter."""
    for device in group._device_types:
        options = getattr(group._get_backend(device), "options", None)
        if options is not None:
            return cast(timedelta, options._timeout)
    return dist.default_pg_timeout


def eager_gloo() -> Any:
    """Return the default group's gloo, if it has one that connects all ranks when it is made."""
    group = process_groups.default_pg
    if group is None or not serves_cpu(group) or os.environ.get("TORCH_GLOO_LAZY_INIT"):
        return None
    backend = beneath(group)._get_backend(torch.device("cpu"))
    return backend if type(backend) is torch._C._distributed_c10d.ProcessGroupGloo else None


def has_hung_up(rank: int) -> bool:
    """Tell whether gloo has lost its connection to a rank of the default group. No getter tells.

    A receive that nothing will answer is refused on a closed connection, and idle on an open one.
    """
    # A lazy gloo would block here until the peer connects.
    if (backend := eager_gloo()) is None:
        return False
    try:
        with unrecorded():
            backend.recv([torch.empty(1, device="cpu")], rank, _UNUSED_TAG)
    except RuntimeError:
        return True
    return False


def new_gloo(name: str, rank: int, size: int, timeout: timedelta) -> Any:
    """Make a gloo back end that PyTorch does not list, so that no other caller's work is in it."""
    store = PrefixStore(name, default_store())
    _own_gloos.add(gloo := torch._C._distributed_c10d.ProcessGroupGloo(store, rank, size, timeout))
    return gloo


def _keep_for_ever(*objects: Any) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))


_own_gloos: "weakref.WeakSet[Any]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    # gloo's destructor waits for its threads, which a forked child lacks.
    os.register_at_fork(after_in_child=lambda: _keep_for_ever(*_own_gloos))


@contextlib.contextmanager
def abandoning_on_error(group: Any, work: Work) -> Iterator[None]:
    """For a wait on gloo, which cannot cancel work. Its destructor would wait, even at exit."""
    try:
        yield
    except BaseException:
        if not work.is_completed():
            _keep_for_ever(group, work)
        raise


def gather_into(group: Any, whole: torch.Tensor, part: torch.Tensor, options: Any) -> Any:
    """`all_gather_into_tensor` as a method, by the one name that every release has."""
    return group._allgather_base(whole, part, options)


def reduce_scatter_from(group: Any, part: torch.Tensor, whole: torch.Tensor, options: Any) -> Any:
    """The same for `reduce_scatter_tensor`."""
    return group._reduce_scatter_base(part, whole, options)


def new_process_group(
    ranks: Sequence[int], rank: int, name: str, key: str, timeout: timedelta
) -> dist.ProcessGroup:
    """Make a process group with the default one's back end, involving its members only.

    `dist.new_group` sorts the ranks, and names the group after those made before it, so that
    members with different histories never meet. These meet in the store under `key`.
    """
    default, store = cast(Any, process_groups.default_pg), PrefixStore(key, default_store())
    arguments = len(ranks), rank, list(ranks), dist.get_backend(), store, cast(Any, name)
    with contextlib.ExitStack() as stack:
        # From a group with a `device_id`, PyTorch would split NCCL's, and that takes every rank.
        if (bound := default.bound_device_id) is not None:
            stack.callback(setattr, default, "bound_device_id", bound)
            default.bound_device_id = None
        group, _ = c10d._new_process_group_helper(*arguments, timeout=timeout)
    process_groups.pg_group_ranks[group] = {member: index for index, member in enumerate(ranks)}
    return cast(dist.ProcessGroup, group)


def graph_being_compiled() -> torch.fx.Graph | None:
    """Return the graph that `torch.compile` is recording operators in, if it is."""
    tracer = active_proxy_mode()
    if tracer is None or torch.compiler.is_exporting():
        return None
    return tracer.tracer.graph if in_compiler() else None


class _Unprinted(list[Any]):
    def __repr__(self) -> str:
        return "[...]"


def introduce_to_inductor(op: Any) -> None:
    """Have Inductor call `op` as it would by default, but never print that call's inputs.

    On meeting an operator that it does not know, torch 2.11 spells out all that the arguments came
    from. For a chain of collectives, that takes exponential time.
    """
    lowering = sys.modules.get("torch._inductor.lowering")
    if lowering is None or torch.__version__ >= "2.13" or op in lowering.lowerings:
        return
    tag = lowering.get_layout_constraint_tag(op, with_default=True)
    lowering.make_fallback(op, layout_constraint=lowering.tag_to_layout_constraint(tag))
    default = lowering.lowerings[op]

    @functools.wraps(default)
    def lower(*args: Any, **kwargs: Any) -> Any:
        known = len(lowering.V.graph.operations)
        result = default(*args, **kwargs)
        for operation in lowering.V.graph.operations[known:]:
            if getattr(operation, "op_overload", None) is op:
                operation.inputs = _Unprinted(operation.inputs)
        return result

    lowering.lowerings[op] = lower


def tangents_of(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    """Return the inputs of the backward pass, which AOTAutograd too knows by their names."""
    return [node for node in graph.find_nodes(op="placeholder") if "tangents" in node.name]


def is_of_backward_pass(node: torch.fx.Node) -> bool:
    return node.meta.get(PASS_MARK) in ("is_backward", "must_be_in_backward")


def marks_against_recomputing(in_backward: bool | None) -> dict[str, Any]:
    """Return the metadata that holds a node in its pass. None stands for a graph of one pass."""
    saved = {RECOMPUTE_MARK: None if in_backward else CheckpointPolicy.MUST_SAVE}
    if in_backward is None:
        return saved
    return saved | {PASS_MARK: "must_be_in_backward" if in_backward else "must_be_in_forward"}


def set_last_argument(node: torch.fx.Node, name: str, value: torch.fx.Node) -> None:
    """Set an operator's last argument, also where Inductor looks up its operands' strides."""
    others = len(schema_of(cast(Any, node.target)).arguments) - 1
    node.args, node.kwargs = node.args[:others], {**node.kwargs, name: value}
    if "eager_input_vals" in node.meta:
        args, kwargs = node.meta["eager_input_vals"]
        node.meta["eager_input_vals"] = (args[:others], {**kwargs, name: value.meta["val"]})


def plain_process_group(settings: Any, store: Store) -> dist.ProcessGroup:
    """Make a gloo process group from a back end's settings. `dist.new_group` is not ready then."""
    rank, size = settings.group_rank, settings.group_size
    group = dist.ProcessGroup(store, rank, size)
    gloo = torch._C._distributed_c10d.ProcessGroupGloo(store, rank, size, settings.timeout)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    return group


def add_cuda_backend(group: dist.ProcessGroup, settings: Any, options: Any) -> None:
    """Give such a group NCCL for CUDA tensors, or else its gloo. Neither has a public way."""
    if not torch.cuda.is_available():
        return
    kinds = dist.ProcessGroup.BackendType
    kind, backend = kinds.GLOO, group._get_backend(torch.device("cpu"))
    if dist.is_nccl_available():
        nccl = torch._C._distributed_c10d.ProcessGroupNCCL
        options = options or nccl.Options()
        options._timeout = settings.timeout
        store = PrefixStore("cuda", group.get_group_store())
        kind, backend = kinds.NCCL, nccl(store, group.rank(), group.size(), options)
    group._register_backend(torch.device("cuda"), kind, backend)


def share_backends(source: dist.ProcessGroup, target: dist.ProcessGroup) -> None:
    """Let `source`'s back ends serve all that `target` does not override, from C++ too."""
    kinds = dist.ProcessGroup.BackendType
    for device in source._device_types:
        backend = source._get_backend(device)
        kind = kinds.NCCL if cast(Any, backend).name() == "nccl" else kinds.GLOO
        target._register_backend(device, kind, backend)
    target._set_default_backend(kinds.GLOO)


def publish_process_group(group: dist.ProcessGroup, name: str, ranks: Sequence[int]) -> None:
    """Let a group be found by name, without joining the list after which PyTorch names others."""
    group._set_group_name(cast(Any, name))
    torch._C._distributed_c10d._register_process_group(cast(Any, name), group)
    process_groups.pg_group_ranks[group] = {member: index for index, member in enumerate(ranks)}


def name_backend(group: dist.ProcessGroup, backend: str) -> None:
    """PyTorch's log of a failed call asks for that, and would raise in the place of the error."""
    process_groups.pg_map[group] = backend, default_store()
    process_groups.pg_backend_config[group] = backend  # The profiler asks all of those for this.


def withdraw_process_group(group: dist.ProcessGroup, name: str) -> None:
    """Undo `publish_process_group`."""
    torch._C._distributed_c10d._unregister_process_group(cast(Any, name))
    process_groups.pg_group_ranks.pop(group, None)
    process_groups.pg_map.pop(group, None)
    process_groups.pg_backend_config.pop(group, None)
