"""Functional collectives for PyTorch, on a native shared-memory engine."""

from funcol._async_tensor import AsyncCollectiveTensor, wait_tensor
from funcol._backend import native_funcol_enabled, use_backend
from funcol._collectives import (
    all_gather_tensor,
    all_reduce,
    all_to_all_single,
    broadcast,
    reduce_scatter_tensor,
)
from funcol._context import get_rank, get_world_size, is_initialized, process_group
from funcol._errors import (
    BackendError,
    CollectiveError,
    CollectiveMismatchError,
    CollectiveTimeoutError,
    CollectiveWarning,
    NotInitializedError,
    PeerLostError,
    RankFailedError,
)
from funcol._groups import GroupLike
from funcol._simulate import simulate
from funcol._spawn import spawn

__version__ = "0.1.0"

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
    "all_gather_tensor",
    "all_reduce",
    "all_to_all_single",
    "broadcast",
    "get_rank",
    "get_world_size",
    "is_initialized",
    "native_funcol_enabled",
    "process_group",
    "reduce_scatter_tensor",
    "simulate",
    "spawn",
    "use_backend",
    "wait_tensor",
]
