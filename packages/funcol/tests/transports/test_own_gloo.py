"""The process group's route shares no gloo with the user, whose other threads may be using it."""

import multiprocessing
import os
import threading
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from gpus import choose_gpu

import funcol


def beside_a_saving_thread(device):
    """The user's call comes before ours on one rank, and after it on the other."""
    if device == "cuda":
        choose_gpu()
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" and torch.cuda.device_count() > 1 else "gloo"
    group, names = dist.new_group(backend=backend), [None, None]
    x = torch.ones(5, device=device)
    with mock.patch.dict(os.environ, FUNCOL_DISABLE_CUDA_KERNEL="1"):
        funcol.wait_tensor(funcol.all_reduce(x, "sum", group))
    saving = threading.Thread(target=dist.all_gather_object, args=(names, "part", group))
    if dist.get_rank() == 0:
        saving.start()
        saving.join(0.3)
    total = funcol.all_reduce(x, "sum", group).tolist()
    if dist.get_rank() == 1:
        saving.start()
    saving.join()
    return total, names


def test_a_thread_may_use_the_process_group_meanwhile(run_processes, device):
    assert run_processes(2, beside_a_saving_thread, device) == [([2] * 5, ["part"] * 2)] * 2


def large_and_uneven(op):
    inputs = [torch.arange(3 * 100_003).view(3, -1).roll(rank) % 1000 for rank in range(3)]
    result = funcol.wait_tensor(funcol.all_reduce(inputs[dist.get_rank()], op, range(3)))
    expected = torch.stack(inputs).amax(0) if op == "max" else inputs[0] ^ inputs[1] ^ inputs[2]
    return torch.equal(result, expected)


def test_a_large_reduction_that_gloo_lacks_goes_in_shares(run_legacy):
    assert [run_legacy(3, large_and_uneven, op) for op in ("max", "bxor")] == [[True] * 3] * 2


def fork_between_collectives(host):
    def total():
        return funcol.all_reduce(torch.ones(1), "sum", (0, 1), "forking").item()

    with mock.patch.dict(os.environ, FUNCOL_HOST=host[dist.get_rank()]):
        total()
    with warnings.catch_warnings(action="ignore"):  # That this process has threads.
        (worker := multiprocessing.get_context("fork").Process(target=int)).start()
    worker.join(30)
    status = worker.exitcode
    worker.kill()
    return status, total()


def test_a_forked_worker_starts_and_leaves_the_group_alone(run_processes):
    assert run_processes(2, fork_between_collectives, "ab") == [(0, 2)] * 2
