"""Ranks that start again on a store which their dead predecessors have written to."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from scripts import run_script
from unsupervised_ranks import start

import funcol


def total(group=(0, 1, 2)):
    return funcol.all_reduce(torch.tensor(funcol.get_rank()), "sum", group).item()


def join_again(path, backend, late):
    rank = funcol.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    store = dist.FileStore(path, -1)
    if backend == "gloo":
        # gloo would itself read the old addresses. Lazily, it reads none.
        os.environ["TORCH_GLOO_LAZY_INIT"] = "1"
    time.sleep(0.3 * (rank == late))
    dist.init_process_group(backend, store=store, rank=rank, world_size=3)


def die_in_a_set_up(path, backend):
    join_again(path, backend, None)
    yield total((2, 1, 0))
    os.environ["FUNCOL_TIMEOUT"] = "0.2"
    with pytest.raises((funcol.CollectiveError, funcol.CollectiveWarning)):
        total()
    yield


def work(path, backend, late):
    join_again(path, backend, late)
    os.environ["FUNCOL_TIMEOUT"] = "30"
    time.sleep(0.3 * (funcol.get_rank() == late))
    totals = [total(), total((2, 1, 0))]
    with funcol.use_backend("legacy"):
        totals.append(total((2, 1, 0)))
    yield totals


@pytest.mark.parametrize(("hosts", "backend", "late"), [("aaa", "gloo", 0), ("aab", "funcol", 2)])
def test_new_ranks_meet_after_a_death_before_a_first_collective(tmp_path, hosts, backend, late):
    path = str(tmp_path / "store")
    with start(hosts, die_in_a_set_up, path, backend) as job:
        assert job.hear_all() == [3] * 3
        job.resume(0, 2)
        job.hear(0), job.hear(2)
    with start(hosts, work, path, backend, late) as job:
        assert job.hear_all() == [[3, 3, 3]] * 3


def trade_through_fresh_stores(path):
    store, rank, seen = dist.FileStore(path, -1), funcol.get_rank(), []
    for turn in range(30):
        fresh = funcol.fresh_store(store, rank, 3)
        fresh.set(str(rank), str(turn))
        seen.append(int(fresh.get(str((rank + 1) % 3))))
    return seen


def test_each_fresh_store_is_shared_and_empty(run_native, tmp_path):
    assert run_native(3, trade_through_fresh_stores, str(tmp_path / "s")) == [list(range(30))] * 3


def test_fresh_store_names_the_rank_that_does_not_come():
    store = dist.HashStore()
    store.set_timeout(timedelta(seconds=0.1))
    with (
        pytest.warns(funcol.CollectiveWarning),
        pytest.raises(funcol.CollectiveTimeoutError, match="rank 1 did not reach"),
    ):
        funcol.fresh_store(store, 0, 2)


UNDER_TORCHRUN = """
import os, pathlib, time, torch, torch.distributed as dist, funcol

rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
time.sleep(attempt * rank)
dist.init_process_group("funcol")
if (rank, attempt) == (1, 0):
    time.sleep(1)
    os._exit(1)
total = funcol.all_reduce(torch.tensor(rank + 1), "sum", (0, 1))
dist.all_reduce(total)
pathlib.Path(f"rank{rank}").write_text(f"{attempt} {total}")
dist.destroy_process_group()
"""


@pytest.mark.exhaustive
def test_torchrun_restarts_a_job(tmp_path):
    (tmp_path / "job.py").write_text(UNDER_TORCHRUN)
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1"]
    run_script(["-m", "torch.distributed.run", *options, "job.py"], tmp_path)
    assert [(tmp_path / f"rank{rank}").read_text() for rank in (0, 1)] == ["1 6"] * 2
