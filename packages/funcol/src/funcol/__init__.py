"""Functional collectives for PyTorch, on a native shared-memory engine."""

from funcol import _replicas  # noqa: F401 (defines operators that saved graphs hold)
from funcol._agreement.switch import check_ranks
from funcol._async_tensor import AsyncCollectiveTensor, wait_tensor
from funcol._backend import native_funcol_enabled, use_backend
from funcol._collectives import (
    all_gather_tensor,
    all_reduce,
    all_to_all_single,
    broadcast,
    reduce_scatter_tensor,
)
from funcol._coordination.rendezvous import fresh_store
from funcol._distributed.process_group import register as _register_with_torch
from funcol._errors import (
    BackendError,
    CollectiveError,
    CollectiveMismatchError,
    CollectiveTimeoutError,
    CollectiveWarning,
    NotInitializedError,
    PeerLostError,
    RankFailedError,
    ReplicaMismatchError,
)
from funcol._launch.pretend import is_pretending, pretend
from funcol._launch.simulate import is_simulating, simulate
from funcol._launch.spawn import spawn
from funcol._operators.ordering import keep_in_order
from funcol._variants import (
    all_gather_into_tensor_coalesced,
    all_gather_single,
    all_gather_single_autograd,
    all_gather_single_coalesced,
    all_gather_tensor_autograd,
    all_reduce_coalesced,
    all_to_all_single_autograd,
    permute_tensor,
    reduce_scatter_single,
    reduce_scatter_single_autograd,
    reduce_scatter_single_coalesced,
    reduce_scatter_tensor_autograd,
    reduce_scatter_tensor_coalesced,
)
from funcol._world.context import (
    get_group_ranks,
    get_rank,
    get_world_size,
    is_initialized,
    process_group,
)
from funcol._world.groups import GroupLike

_register_with_torch()

__version__ = "0.3.0"

__all__ = [
    "AsyncCollectiveTensor",
    "BackendError",
    "CollectiveError",
    "CollectiveMismatchError",
    "CollectiveTimeoutError",
    "CollectiveWarning",
    "GroupLike",
    "NotInitializedError",
    "PeerLostError",
    "RankFailedError",
    "ReplicaMismatchError",
    "all_gather_into_tensor_coalesced",
    "all_gather_single",
    "all_gather_single_autograd",
    "all_gather_single_coalesced",
    "all_gather_tensor",
    "all_gather_tensor_autograd",
    "all_reduce",
    "all_reduce_coalesced",
    "all_to_all_single",
    "all_to_all_single_autograd",
    "broadcast",
    "check_ranks",
    "fresh_store",
    "get_group_ranks",
    "get_rank",
    "get_world_size",
    "is_initialized",
    "is_pretending",
    "is_simulating",
    "keep_in_order",
    "native_funcol_enabled",
    "permute_tensor",
    "pretend",
    "process_group",
    "reduce_scatter_single",
    "reduce_scatter_single_autograd",
    "reduce_scatter_single_coalesced",
    "reduce_scatter_tensor",
    "reduce_scatter_tensor_autograd",
    "reduce_scatter_tensor_coalesced",
    "simulate",
    "spawn",
    "use_backend",
    "wait_tensor",
]
