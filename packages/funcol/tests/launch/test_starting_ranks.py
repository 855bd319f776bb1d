"""`funcol.spawn` and `torchrun`."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from resident_ranks import TIME_LIMIT
from scripts import run_script

import funcol


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def describe(offset):
    return funcol.get_rank() + offset, torch.get_num_threads(), funcol.native_funcol_enabled()


def test_results_come_in_rank_order_under_the_callers_back_end():
    with funcol.use_backend("legacy"):
        results = funcol.spawn(describe, 3, args=(10,), timeout=TIME_LIMIT)
    assert results == [(10, 1, False), (11, 1, False), (12, 1, False)]


def fail(how, folder):
    (folder / str(os.getpid())).touch()
    funcol.all_reduce(torch.ones(1), "sum", (0, 1))
    if funcol.get_rank() == 0:
        if how == "return":
            funcol.all_reduce(torch.ones(1), "sum", (0, 1))
        time.sleep(10 * TIME_LIMIT)
    elif how == "raise":
        raise KeyError("the cause")
    elif how == "die":
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("how", "rank", "pattern", "cause"),
    [
        ("raise", 1, r"(?s)rank 1 failed.*in fail.*the cause", KeyError),
        ("die", 1, "rank 1 was killed by signal 9", type(None)),
        ("return", 0, "rank 1 ended or left the group", funcol.PeerLostError),
    ],
)
def test_a_failure_stops_all_ranks_and_is_raised(tmp_path, how, rank, pattern, cause):
    with pytest.raises(funcol.RankFailedError, match=pattern) as caught:
        funcol.spawn(fail, 2, args=(how, tmp_path), timeout=TIME_LIMIT)
    assert caught.value.rank == rank
    assert type(caught.value.__cause__) is cause
    assert [is_running(path.name) for path in tmp_path.iterdir()] == [False, False]


def test_the_time_limit_stops_a_job():
    with pytest.raises(funcol.CollectiveTimeoutError, match=r"Ranks \[0, 1\] did not finish"):
        funcol.spawn(time.sleep, 2, args=(10 * TIME_LIMIT,), timeout=0.5)


ORPHANS = """
import os, time, funcol

def main():
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(1000)

if __name__ == "__main__":
    funcol.spawn(main, 2)
"""


def test_ranks_end_when_their_caller_is_killed(tmp_path):
    (tmp_path / "job.py").write_text(ORPHANS)
    with subprocess.Popen([sys.executable, tmp_path / "job.py"], stdout=subprocess.PIPE) as caller:
        try:
            pids = [int(caller.stdout.readline()) for _ in range(2)]
        finally:
            caller.kill()
    deadline = time.monotonic() + TIME_LIMIT
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not any(map(is_running, pids))


@pytest.mark.parametrize(
    ("fn", "size", "options", "error", "pattern"),
    [
        (lambda: None, 2, {}, TypeError, "top level of a module"),
        (None, 2, {}, TypeError, "without calling it"),
        (describe, 0, {}, ValueError, "world_size=0"),
        (describe, 2, {"threads": 0}, ValueError, "threads=0"),
        (describe, 2, {"timeout": 0}, ValueError, "timeout=0"),
    ],
)
def test_bad_arguments_of_spawn(fn, size, options, error, pattern):
    with pytest.raises(error, match=pattern):
        funcol.spawn(fn, size, **options)


UNDER_TORCHRUN = """
import pathlib, torch, torch.distributed as dist, funcol

dist.init_process_group("gloo")
x = torch.tensor([dist.get_rank() + 1])
seen = [funcol.native_funcol_enabled(), funcol.all_reduce(x, "sum", dist.group.WORLD).item()]
with funcol.use_backend("legacy"):
    seen.append(funcol.all_gather_tensor(x, 0, (1, 0)).tolist())
pathlib.Path(f"rank{dist.get_rank()}").write_text(repr(seen))
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.exhaustive
def test_torchrun(tmp_path):
    (tmp_path / "job.py").write_text(UNDER_TORCHRUN)
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    run_script(["-m", "torch.distributed.run", *options, "job.py"], tmp_path)
    assert [(tmp_path / f"rank{rank}").read_text() for rank in (0, 1)] == ["[True, 3, [2, 1]]"] * 2
