"""A line of ranks, one of which dies, stalls or raises. A letter is a rank's host."""

import os
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from unsupervised_ranks import start

import funcol
from funcol._internals import chained

slow = pytest.mark.exhaustive


def there_and_back(group, value):
    """Each rank adds one on the way out, and passes the sum back."""
    rank, last, x = group.rank(), group.size() - 1, torch.tensor([value])
    if rank:
        dist.recv(x, group=group, group_src=rank - 1)
    x += 1
    if rank < last:
        dist.send(x, group=group, group_dst=rank + 1)
        dist.recv(x, group=group, group_src=rank + 1)
    if rank:
        dist.send(x, group=group, group_dst=rank - 1)
    return x.item()


def lose(victim, how, backend):
    warnings.simplefilter("ignore", funcol.CollectiveWarning)
    line, cpu = range(funcol.get_world_size()), torch.device("cpu")
    funcol.use_backend(backend)
    dist.barrier()
    os.environ["FUNCOL_TIMEOUT"] = "3" if how == "stalls" else "100"
    with chained(line, cpu) as group:
        total = there_and_back(group, 10)
    yield total
    try:
        with chained(line, cpu) as group:
            if funcol.get_rank() == victim:
                raise KeyError("its own")
            there_and_back(group, 0)
    except Exception as error:
        yield type(error), str(error), time.monotonic()
    with chained(line, cpu) as group:
        total = there_and_back(group, 20)
    yield total


@pytest.mark.parametrize(
    ("hosts", "victim", "backend"),
    [
        ("aaaa", 3, "native"),
        pytest.param("aaaa", 0, "native", marks=slow),
        pytest.param("aabb", 3, "native", marks=slow),
        pytest.param("abab", 1, "native", marks=slow),
        pytest.param("aaaa", 3, "legacy", marks=slow),
    ],
)
def test_a_killed_rank_is_named_by_all_others_within_2_s(hosts, victim, backend):
    others = [rank for rank in range(4) if rank != victim]
    with start(hosts, lose, victim, "dies", backend) as job:
        assert job.hear_all() == [14] * 4
        job.resume(*others)
        time.sleep(0.2)
        job.processes[victim].kill()
        killed = time.monotonic()
        for kind, message, raised in map(job.hear, others):
            assert kind is funcol.PeerLostError, message
            assert message.startswith(f"rank {victim} ended")
            assert raised - killed < 2


@slow
def test_a_rank_that_stalls_is_named_by_those_that_wait_for_its_neighbour():
    with start("aaaa", lose, 3, "stalls", "native") as job:
        job.hear_all()
        job.resume(0, 1, 2)
        for kind, message, _ in map(job.hear, range(3)):
            assert kind is funcol.CollectiveTimeoutError, message
            assert message.startswith("rank 3 did not reach")


@pytest.mark.parametrize("backend", ["native", pytest.param("legacy", marks=slow)])
def test_an_error_reaches_all_ranks_and_the_line_can_start_again(backend):
    with start("aaa", lose, 2, "raises", backend) as job:
        job.hear_all()
        job.resume()
        *others, own = job.hear_all()
        assert own[0] is KeyError
        for kind, message, _ in others:
            assert kind is funcol.PeerLostError, message
            assert message.startswith("rank 2 left")
            assert "KeyError: 'its own'" in message
        job.resume()
        assert job.hear_all() == [23] * 3
