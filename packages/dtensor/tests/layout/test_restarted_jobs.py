"""The process group that a first mesh starts, on a store that outlives the ranks."""

import os
import time

import torch
import torch.distributed as dist

import funcol
from dtensor import Shard, distribute_tensor, init_device_mesh


def start_again_and_again(port):
    """As under `torchrun`, whose hosts count restarts each for itself."""
    rank, totals = funcol.get_rank(), []
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RESTART_COUNT=str(rank))
    for late in (None, 0, 1):
        dist.barrier()
        dist.destroy_process_group()
        time.sleep(0.3 * (rank == late))
        mesh = init_device_mesh("cpu", (2,))
        totals.append(distribute_tensor(torch.arange(5), mesh, [Shard(0)]).sum().item())
    return totals


def test_a_mesh_does_not_read_what_an_earlier_attempt_left():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    assert funcol.spawn(start_again_and_again, 2, args=(store.port,), timeout=120) == [[10] * 3] * 2
