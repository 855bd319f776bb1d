"""Absurd numbers of ranks are refused at once, in a process with little memory and time."""

import itertools
import resource
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from unsupervised_ranks import start

import funcol

G, JOB = (0,), "limit of 1,048,576 ranks"
WAYS = {
    "spawn": (lambda n: funcol.spawn(print, n), "limit of 1,024 ranks"),
    "threads": (lambda n: funcol.spawn(print, 1, threads=n), "1 to 4,096"),
    "simulate": (lambda n: funcol.simulate(print, n), "limit of 4,096 ranks"),
    "pretend": (lambda n: funcol.pretend(0, n).__enter__(), JOB),
    "store": (lambda n: funcol.fresh_store(dist.HashStore(), 0, n), JOB),
    "group": (lambda n: funcol.all_reduce(torch.ones(1), "sum", range(n)), JOB),
    "groups": (lambda n: funcol.get_group_ranks([range(n)]), JOB),
    "process group": (lambda n: funcol.process_group(range(n)), JOB),
    "gather": (lambda n: funcol.all_gather_tensor(torch.ones(1), 0, G, sizes=range(n)), JOB),
    "scatter": (
        lambda n: funcol.reduce_scatter_tensor(torch.ones(1), "sum", 0, G, sizes=range(n)),
        JOB,
    ),
    "splits": (lambda n: funcol.all_to_all_single(torch.ones(1), range(n), None, G), JOB),
    "permutation": (lambda n: funcol.permute_tensor(torch.ones(1), range(n), G), JOB),
}


def cap_memory_and_time():
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**29,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))


def try_every_way():
    cap_memory_and_time()
    for (call, pattern), count in itertools.product(WAYS.values(), [2**20 + 1, 10**10, 10**30]):
        with pytest.raises(ValueError, match=pattern):
            call(count)
    with funcol.pretend(2**20 - 1, 2**20):
        yield len(funcol.get_group_ranks(range(2**20)))


def test_every_way_in_refuses_and_the_limit_itself_is_taken():
    with start("a", try_every_way) as job:
        assert job.hear(0) == 2**20


def run_out_of_threads():
    cap_memory_and_time()
    threading.stack_size(2**26)
    before = threading.active_count()
    with pytest.raises(funcol.CollectiveError, match="no thread for simulated rank"):
        funcol.simulate(print, 4096)
    yield threading.active_count() - before


def test_a_simulation_that_gets_too_few_threads_leaves_none():
    with start("a", run_out_of_threads) as job:
        assert job.hear(0) == 0
