"""Which way CUDA tensors go between real ranks, and how all ranks fall back together."""

import contextlib
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from gpus import route_of
from resident_ranks import TIME_LIMIT

import funcol
from funcol._transports.gpu import device as devices
from funcol._transports.gpu import routes
from funcol._transports.gpu.kernel import KernelTransport
from funcol._transports.process_group import ProcessGroupTransport

GROUP = (0, 1, 2)


def check_every_collective(machine, length, *group):
    rank, size = funcol.get_rank(), funcol.get_world_size()
    inputs = [torch.arange(size * length) % 1013 * (peer + 1.0) for peer in range(size)]
    x, own = inputs[rank].to(machine.device), slice(rank * length, (rank + 1) * length)
    pairs = [
        (funcol.all_reduce(x, "sum", *group), sum(inputs)),
        (funcol.all_reduce(x, "max", *group), inputs[-1]),
        (funcol.all_gather_tensor(x, 0, *group), torch.cat(inputs)),
        (funcol.reduce_scatter_tensor(x, "sum", 0, *group), sum(inputs)[own]),
        (funcol.all_to_all_single(x, None, None, *group), torch.cat([t[own] for t in inputs])),
        (funcol.broadcast(x, 1, *group), inputs[1]),
    ]
    for result, expected in pairs:
        assert result.device == x.device
        assert torch.equal(result.cpu(), expected)


@contextlib.contextmanager
def counting_the_process_group():
    """Yields the list of the calls that reach it."""
    calls, run = [], ProcessGroupTransport.run

    def noting(self, call, tensor):
        calls.append(call)
        return run(self, call, tensor)

    with mock.patch.object(ProcessGroupTransport, "run", noting):
        yield calls


def over_gloo(machine):
    group = (GROUP, "over gloo")
    check_every_collective(machine, 5, *group)
    with (
        mock.patch.object(routes, "LARGEST_KERNEL_BYTES", 1000),
        counting_the_process_group() as calls,
    ):
        check_every_collective(machine, 2**22 if machine.device == "cuda" else 2**16, *group)
    return route_of(machine, *group), len(calls)


def test_without_nccl_large_messages_go_through_the_kernel_in_chunks(run_on_gpus):
    assert run_on_gpus(3, over_gloo) == [("kernel", 0)] * 3


def wrong_once(run):
    def wrong(self, call, tensor):
        result = run(self, call, tensor)
        return result + 1 if call.kind.value == "all_to_all_single" else result

    return wrong


def spoil(machine, how):
    """Give this rank alone a reason against the kernel."""
    gpu = type(devices.find_gpu(torch.zeros(1, device=machine.device).device))
    missing = devices.KernelError("the CUDA kernel was not built")
    launch = KernelTransport._launch
    return {
        "not built": mock.patch.object(devices, "load_kernel", side_effect=missing),
        "no memory": mock.patch.object(gpu, "new_link", side_effect=OSError("out of memory")),
        "wrong result": mock.patch.object(KernelTransport, "run", wrong_once(KernelTransport.run)),
        "lost launch": mock.patch.object(
            KernelTransport,
            "_launch",
            lambda self, call, *rest: call.dim or launch(self, call, *rest),
        ),
        "disabled": mock.patch.dict(os.environ, FUNCOL_DISABLE_CUDA_KERNEL="1"),
        "another host": mock.patch.dict(os.environ, FUNCOL_HOST="elsewhere"),
        "no peer access": mock.patch.object(gpu, "can_reach", return_value=False),
    }[how]


def fall_back(machine, how):
    with (
        spoil(machine, how) if funcol.get_rank() == 1 else contextlib.nullcontext(),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        check_every_collective(machine, 5, GROUP, how)
    assert all(warning.category is funcol.CollectiveWarning for warning in caught)
    # That route compares calls too.
    with pytest.raises(funcol.CollectiveMismatchError):
        funcol.all_reduce(torch.ones(funcol.get_rank(), device=machine.device), "sum", GROUP, how)
    return route_of(machine, GROUP, how), [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("how", "reason", "warns"),
    [
        ("not built", "rank 1: the CUDA kernel was not built", True),
        ("no memory", "rank 1: out of memory", True),
        ("wrong result", "rank 1: its trial of all_to_all_single", True),
        ("lost launch", "its trial did not finish", True),
        ("disabled", "FUNCOL_DISABLE_CUDA_KERNEL is set", False),
        ("another host", "several hosts", False),
        ("no peer access", "no peer access", False),
    ],
)
def test_all_ranks_fall_back_together(run_on_gpus, how, reason, warns):
    for route, messages in run_on_gpus(3, fall_back, how):
        assert route.startswith("through the CPU")
        assert reason in route
        assert [reason in message for message in messages] == [True] * warns


def nccl_group(machine):
    backend = "nccl" if machine.device == "cuda" else "gloo"
    return dist.new_group(backend=backend, group_desc="NCCL")


@contextlib.contextmanager
def with_identity(identity):
    find = devices.find_gpu

    def find_renamed(device):
        gpu = find(device)
        gpu.identity = identity
        return gpu

    with mock.patch.object(devices, "find_gpu", find_renamed):
        yield


def share_a_gpu_under_nccl(machine):
    group = nccl_group(machine)
    with with_identity("one GPU"):
        check_every_collective(machine, 5, group)
    return route_of(machine, group)


def test_ranks_that_share_a_gpu_leave_nccl_alone(run_on_gpus):
    assert run_on_gpus(2, share_a_gpu_under_nccl) == ["kernel"] * 2


def beside_nccl(machine):
    """Each rank has a GPU of its own. Where there is only one, NCCL is told of two hosts."""
    rank, seen = funcol.get_rank(), {}
    if machine.device == "cuda" and torch.cuda.device_count() == 1:
        os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    limit = routes.LARGEST_KERNEL_BYTES // 4

    def reduce(length, group):
        return funcol.all_reduce(torch.ones(length, device=machine.device), "sum", group)

    def disagree(lengths):
        group = nccl_group(machine)
        with pytest.raises(funcol.CollectiveMismatchError) as caught:
            funcol.wait_tensor(reduce(lengths[rank], group).cpu())
        return all(f"float32[{length}]" in str(caught.value) for length in lengths)

    with with_identity(f"GPU {rank}"):
        group = nccl_group(machine)
        reduce(1, group)
        seen["route"] = route_of(machine, group)
        with counting_the_process_group() as calls:
            assert reduce(limit, group).eq(2).all()
            seen["at the limit"] = len(calls)
            check_every_collective(machine, limit // 2 + 1, group)
            seen["above it"] = [call.kind.value for call in calls]
        with funcol.use_backend("legacy"):
            check_every_collective(machine, 5, group)
        seen["mismatches"] = [disagree([1, limit + 1]), disagree([limit + 1, limit + 2])]
        with mock.patch.dict(os.environ, FUNCOL_HOST=f"host{rank}"):
            group = nccl_group(machine)
            check_every_collective(machine, 5, group)
            seen["two hosts"] = route_of(machine, group)
    return seen


def test_large_messages_and_other_hosts_go_to_nccl(machine):
    kinds = ["all_reduce", "all_reduce", "all_gather_tensor", "reduce_scatter_tensor", "broadcast"]
    expected = {
        "route": "kernel, and NCCL for large messages",
        "at the limit": 0,
        "above it": kinds,
        "mismatches": [True, True],
        "two hosts": "process group (the ranks are on several hosts)",
    }
    assert funcol.spawn(machine.run, 2, args=(beside_nccl,), timeout=TIME_LIMIT) == [expected] * 2
