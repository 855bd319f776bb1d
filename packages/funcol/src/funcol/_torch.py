"""Every private PyTorch name that funcol uses, with the reason. Written against torch 2.13."""

import contextlib
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

# `torch.distributed` has the two classes too, but hides them from type checkers.
from torch._C._distributed_c10d import FileStore as FileStore
from torch._C._distributed_c10d import Store as Store
from torch._C._distributed_c10d import _resolve_process_group
from torch.autograd import forward_ad
from torch.distributed import distributed_c10d as c10d

# A call may skip the dispatcher only when nothing listens there; no public function tells.
count_dispatch_modes = torch._C._len_torch_dispatch_stack
function_mode_enabled = torch._C._is_torch_function_mode_enabled
transforms_active = torch._C._are_functorch_transforms_active
is_functional_tensor = torch._is_functional_tensor
jit_tracing = torch._C._is_tracing

# Autograd makes zeros that have no memory behind them. The dispatcher fills them in.
is_zero_tensor = torch.Tensor._is_zerotensor

# `dist.group.WORLD` reads this record through two properties, on the path of every operator.
process_groups = c10d._world

# Asking a sparse or a transformed tensor for its storage raises.
has_storage = torch._C._has_storage


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide a transport's own operators from dispatch modes, which would trace or fake them."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


def forward_ad_active() -> bool:
    """Tell whether tensors can carry tangents. `unpack_dual` is too slow to ask on every call."""
    return forward_ad._current_level >= 0 and not _is_below_autograd()


def _is_below_autograd() -> bool:
    """A subclass's `__torch_dispatch__` runs there, where asking for a tangent is an error."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(
        torch._C.DispatchKey.AutogradFunctionality
    )


def default_store() -> Store:
    """Return the store given to `init_process_group`, the one place that all ranks can reach."""
    return c10d._get_default_store()


def find_process_group(name: str) -> dist.ProcessGroup | None:
    """Look a process group up by name, as operators must: they cannot take the object."""
    try:
        return _resolve_process_group(cast(Any, name))
    except (RuntimeError, ValueError):
        return None


def serves_cpu(group: dist.ProcessGroup) -> bool:
    """Tell whether the group takes CPU tensors. Its back end's name may not say."""
    return any(device.type == "cpu" for device in group._device_types)


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    """Return the timeout that the group was made with, for which there is no getter."""
    for device in group._device_types:
        options = getattr(group._get_backend(device), "options", None)
        if options is not None:
            return cast(timedelta, options._timeout)
    return dist.default_pg_timeout


def new_process_group(
    ranks: Sequence[int], rank: int, name: str, timeout: timedelta
) -> dist.ProcessGroup:
    """Make a process group with the default one's back end, involving its members only.

    `dist.new_group` sorts the ranks, and names the group after those made before it, so that
    members with different histories never meet.
    """
    backend, store = dist.get_backend(), default_store()
    group, _ = c10d._new_process_group_helper(
        len(ranks), rank, list(ranks), backend, store, cast(Any, name), timeout=timeout
    )
    process_groups.pg_group_ranks[group] = {member: index for index, member in enumerate(ranks)}
    return cast(dist.ProcessGroup, group)
