"""The engine with peers that stall or are interrupted, and what it leaves behind."""

import errno
import os
import signal
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from resident_ranks import TIME_LIMIT

import funcol

GROUP = (0, 1)


def pids(tag):
    return funcol.all_gather_tensor(torch.tensor(os.getpid()), 0, GROUP, tag).tolist()


def wait_until_asleep(pid):
    """A rank that only spins or yields is never in state S, so this would never return."""
    while Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "S":
        time.sleep(0.01)


def arrive_once_the_peer_sleeps():
    first, _ = pids("sleep")
    if funcol.get_rank() == 1:
        wait_until_asleep(first)
    return funcol.all_reduce(torch.tensor(1), "sum", GROUP, "sleep").item()


def test_a_long_wait_sleeps_and_is_woken(run_native):
    assert run_native(2, arrive_once_the_peer_sleeps) == [2, 2]


def interrupt_a_wait():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    first, _ = pids("interrupt")
    x = torch.ones(1)
    if funcol.get_rank() == 1:
        wait_until_asleep(first)
        os.kill(first, signal.SIGINT)
        return None
    with pytest.raises(KeyboardInterrupt):
        funcol.all_reduce(x, "sum", GROUP, "interrupt")
    with pytest.raises(funcol.CollectiveError) as caught:
        funcol.all_reduce(x, "sum", GROUP, "interrupt")
    return str(caught.value)


def test_ctrl_c_ends_a_wait_and_the_group_refuses_further_calls(run_native):
    assert "out of step" in run_native(2, interrupt_a_wait)[0]


def stall(set_up_first):
    tag = f"stall {set_up_first}"
    dist.barrier()
    with mock.patch.dict(os.environ, FUNCOL_TIMEOUT="2" if set_up_first else "0.3"):
        if set_up_first:
            pids(tag)
        if funcol.get_rank() == 1:
            return None
        with (
            pytest.warns(funcol.CollectiveWarning, match="Still waiting.* for rank 1"),
            pytest.raises(funcol.CollectiveTimeoutError) as caught,
        ):
            funcol.all_reduce(torch.ones(3), "sum", GROUP, tag)
    return str(caught.value)


@pytest.mark.parametrize(
    ("set_up_first", "activity"),
    [(True, "collective 2 of group [0, 1], all_reduce(sum) float32[3]"), (False, "the set-up")],
)
def test_a_stalled_peer_is_named_in_a_warning_then_an_error(run_native, set_up_first, activity):
    assert f"rank 1 did not reach {activity}" in run_native(2, stall, set_up_first)[0]


def segments():
    """This process's mappings of segments, and its descriptors of them."""
    maps = Path("/proc/self/maps").read_text().splitlines()
    files = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
    names = maps + [os.readlink(path) for path in files]
    return [name for name in names if "/memfd:funcol" in name or "/dev/shm/#" in name]


def destroy_and_start_again(folder):
    rank = funcol.get_rank()
    pids("")
    in_use = segments()
    dist.destroy_process_group()
    left = segments()
    dist.init_process_group(store=dist.FileStore(f"{folder}/store", -1), rank=rank, world_size=2)
    totals = [funcol.all_reduce(torch.tensor(1), "sum", GROUP).item()]
    with funcol.use_backend("legacy"):
        totals.append(funcol.all_reduce(torch.tensor(1), "sum", (1, 0)).item())
    dist.barrier()
    return in_use, left, totals


def test_segments_have_no_name_and_go_with_the_process_group(tmp_path):
    results = funcol.spawn(destroy_and_start_again, 2, args=(tmp_path,), timeout=TIME_LIMIT)
    for in_use, left, totals in results:
        # The kernel frees a file with no name when its last user ends, even by SIGKILL.
        assert in_use
        assert all(name.endswith("(deleted)") for name in in_use)
        assert left == []
        assert totals == [2, 2]


def run_out_of_memory():
    full = OSError(errno.ENOSPC, "No space left on device")
    with (
        mock.patch("os.posix_fallocate", side_effect=full),
        pytest.warns(funcol.CollectiveWarning, match="no shared memory.*No space left"),
    ):
        return funcol.all_reduce(torch.tensor(1), "sum", GROUP, "no memory").item()


def test_without_shared_memory_all_ranks_fall_back_with_a_warning(run_native):
    assert run_native(2, run_out_of_memory) == [2, 2]
