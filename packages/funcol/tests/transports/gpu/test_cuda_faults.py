"""A peer that disagrees, stalls or dies is an error at the next call, and never a stuck GPU."""

import contextlib
import os
import signal
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from resident_ranks import TIME_LIMIT
from test_call_check import CASES

import funcol
from funcol._transports.gpu import kernel
from funcol._world.context import find_group

PAIR = (0, 1)


def reduce(machine, *group, length=4):
    return funcol.all_reduce(torch.ones(length, device=machine.device), "sum", *group)


def disagree(machine, case):
    usual, odd, _ = CASES[case]
    group = ((0, 1, 2), f"GPU {case}")
    ones = torch.ones
    with (
        mock.patch("torch.ones", lambda *a, **k: ones(*a, **k, device=machine.device)),
        contextlib.suppress(funcol.CollectiveMismatchError),  # A call that contradicts itself.
    ):
        spoiled = (odd if funcol.get_rank() == 1 else usual)(*group).cpu()
        assert (spoiled.isnan() if spoiled.is_floating_point() else spoiled == -1).all()
    machine.synchronize()
    messages = []
    for _ in range(2):
        with pytest.raises(funcol.CollectiveMismatchError) as caught:
            reduce(machine, *group)
        messages.append(str(caught.value))
    find_group(*group).close()
    return messages, reduce(machine, (0, 1, 2), "GPU bystander").tolist()


@pytest.mark.parametrize("case", CASES)
def test_ranks_that_disagree_all_raise_at_their_next_call(run_on_gpus, case):
    messages, totals = zip(*run_on_gpus(3, disagree, case), strict=True)
    assert totals == ([3] * 4,) * 3
    (message,) = {message for pair in messages for message in pair}
    title, *calls, _ = message.splitlines()
    assert title == "collective 1 of group [0, 1, 2] differs between ranks."
    assert CASES[case][2] in calls[1]
    assert calls[0].removeprefix("  rank 0: ") == calls[2].removeprefix("  rank 2: ") != "?"


def raise_elsewhere(machine, where):
    reduce(machine, PAIR, "GPU bystander")
    result = reduce(machine, PAIR, f"GPU {where}", length=1 + funcol.get_rank())
    machine.synchronize()
    calls = {
        "wait": lambda: funcol.wait_tensor(result),
        "another group": lambda: reduce(machine, PAIR, "GPU bystander"),
    }
    if where == "close":
        with pytest.warns(funcol.CollectiveWarning, match="no later call raised this"):
            find_group(PAIR, f"GPU {where}").close()
    else:
        with pytest.raises(funcol.CollectiveMismatchError):
            calls[where]()
    return reduce(machine, PAIR, "GPU bystander").tolist()


@pytest.mark.parametrize("where", ["wait", "another group", "close"])
def test_a_fault_is_reported_once_outside_its_group(run_on_gpus, where):
    assert run_on_gpus(2, raise_elsewhere, where) == [[2] * 4] * 2


def stall(machine):
    group = (PAIR, "GPU stall")
    reduce(machine, PAIR, "GPU bystander")
    with mock.patch.dict(os.environ, FUNCOL_TIMEOUT="3"), warnings.catch_warnings():
        warnings.simplefilter("ignore", funcol.CollectiveWarning)
        reduce(machine, *group).cpu()
    if funcol.get_rank() == 0:
        with pytest.warns(funcol.CollectiveWarning, match="Still waiting.* for rank 1"):
            assert reduce(machine, *group).isnan().all()
    dist.barrier()
    if funcol.get_rank() == 1:
        # The late rank finds the data that was left for it, and then that its peer has given up.
        assert reduce(machine, *group).eq(2).all()
        assert reduce(machine, *group).isnan().all()
    with pytest.raises(funcol.CollectiveError) as caught:
        reduce(machine, *group)
    return caught.type, str(caught.value)


def test_a_stalled_peer_is_named_at_the_deadline(run_on_gpus):
    (first, message), (second, _) = run_on_gpus(2, stall)
    assert (first, second) == (funcol.CollectiveTimeoutError, funcol.PeerLostError)
    assert message.startswith("rank 1 did not reach collective 2 of group [0, 1], all_reduce(sum)")


def outlive_a_peer(machine, folder, killed):
    """Rank 1 is a process that `spawn` does not watch, so that its end does not stop rank 0."""
    dist.destroy_process_group()
    child = os.fork()
    rank = int(child == 0)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    with machine.entered():
        # With a tag, the hosts compare no claims, and so leave it to the kernel to find the loss.
        total = reduce(machine, PAIR, "tag", length=2**21 if machine.device == "cuda" else 2**16)
        if rank == 1:
            try:
                if killed:
                    machine.synchronize()
                    os.kill(os.getpid(), signal.SIGKILL)
                dist.destroy_process_group()
            finally:
                os._exit(0)
        assert total.eq(2).all()
        os.waitpid(child, 0)
        assert reduce(machine, PAIR, "tag").isnan().all()
        with pytest.raises(funcol.PeerLostError, match=r"rank 1 ended .* collective 2 of group"):
            reduce(machine, PAIR, "tag")
    return (torch.ones(2, device=machine.device) + 1).tolist()


@pytest.mark.parametrize("killed", [True, False])
def test_a_dead_peer_is_named_and_the_gpu_goes_on(machine, tmp_path, killed):
    arguments = (machine, tmp_path, killed)
    assert funcol.spawn(outlive_a_peer, 1, args=arguments, timeout=TIME_LIMIT) == [[2, 2]]


def return_a_spoiled_result(machine):
    return reduce(machine, PAIR, length=1 + funcol.get_rank())


def test_spawn_does_not_return_a_spoiled_result(machine):
    with pytest.raises(funcol.RankFailedError, match="differs between ranks"):
        funcol.spawn(machine.run, 2, args=(return_a_spoiled_result,), timeout=TIME_LIMIT)


def open_and_close(machine):
    for index in range(3):
        group = (PAIR, f"GPU short-lived {index}")
        reduce(machine, *group)
        if funcol.get_rank() == index % 2:
            time.sleep(0.1)
        find_group(*group).close()
        dist.barrier()
    reduce(machine, PAIR, "GPU long-lived")
    return [retired for retired in kernel._retired if retired.peers == [1 - funcol.get_rank()]]


def test_the_memory_of_closed_groups_is_freed(run_on_gpus):
    assert run_on_gpus(2, open_and_close) == [[], []]
