"""What a rank's first mesh sets up: its GPU, and under `torchrun` the default process group.

A thread that makes a mesh with no job at all stands for rank 0 of it, which is enough to lay out
a model for `debug.explain`. Its collectives still raise.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

import funcol
from dtensor._errors import ShardingError


class _Planner(threading.local):
    def __init__(self) -> None:
        self.world_size = 0  # Of the latest mesh that this thread has made with no job.
        self.pretences: contextlib.ExitStack | None = None


_planner = _Planner()


def stand_in_for_job(world_size: int) -> None:
    if _planner.pretences is None:
        _planner.world_size = world_size
    elif world_size > funcol.get_world_size():
        _planner.pretences.enter_context(funcol.pretend(0, world_size))


@contextlib.contextmanager
def pretending_a_job(world_size: int) -> Iterator[None]:
    """Be rank 0 of a job for fake tensors, which grows to fit each mesh that is made in it."""
    with contextlib.ExitStack() as pretences:
        pretences.enter_context(funcol.pretend(0, world_size))
        _planner.pretences = pretences
        try:
            yield
        finally:
            _planner.pretences = None


def is_present(device_type: str) -> bool:
    """Whether this machine has such a device. If not, autograd aborts even on fake tensors."""
    if device_type in ("cpu", "meta"):
        return True
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator is not None and accelerator.type == device_type


def has_job() -> bool:
    return funcol.is_initialized() and _planner.pretences is None


def get_rank() -> int:
    try:
        return funcol.get_rank()
    except funcol.NotInitializedError:
        if _planner.world_size:
            return 0
        raise


def has_no_peers() -> bool:
    """Whether this thread stands for a rank of a job whose other ranks do not exist."""
    if not funcol.is_initialized():
        return _planner.world_size > 0
    return funcol.is_pretending() or (dist.is_initialized() and dist.get_backend() == "fake")


def is_launched() -> bool:
    """Whether a launcher such as `torchrun` has started this process."""
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def join_job(device_type: str) -> None:
    if not funcol.is_initialized() and is_launched():
        _start_job(device_type)
    elif device_type == "cuda" and dist.is_initialized() and _is_undecided():
        _choose_gpu(dist.get_rank())


def _is_undecided() -> bool:
    """As in PyTorch, a program that has used CUDA has chosen its GPU. Fake tensors need none."""
    return not torch.cuda.is_initialized() and torch.cuda.is_available()


def _choose_gpu(rank: int) -> None:
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", rank)) % torch.cuda.device_count())


def _start_job(device_type: str) -> None:
    if device_type == "cuda" and not torch.cuda.is_available():
        raise ShardingError("device_type is 'cuda', but PyTorch finds no GPU. Give 'cpu'.")
    store, rank, size = next(rendezvous("env://"))
    store = funcol.fresh_store(store, rank, size)
    backend = "gloo" if device_type == "cpu" else None
    if device_type == "cuda":
        if _is_undecided():
            _choose_gpu(rank)
        backend = _backend_for_gpus(store, rank, size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)


def _backend_for_gpus(store: Any, rank: int, size: int) -> str:
    # NCCL refuses ranks that share a GPU. A count would not tell: a rank may see only its own.
    store.set(f"gpu/{rank}", str(torch.cuda.get_device_properties().uuid))
    gpus = set(store.multi_get([f"gpu/{peer}" for peer in range(size)]))
    return "cpu:gloo,cuda:nccl" if len(gpus) == size and dist.is_nccl_available() else "gloo"
