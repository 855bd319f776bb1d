"""Collectives that start now and finish later."""

import functools
import os
import threading
import time

import pytest
import torch
import torch.distributed as dist
from plain_arithmetic import assert_same, sample
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from unsupervised_ranks import start

import funcol
from funcol._internals import (
    ANONYMOUS,
    confirm,
    derive,
    here,
    start_all_gather,
    start_all_reduce,
    start_all_to_all,
    start_reduce_scatter,
)

REDUCTIONS = [
    (torch.float64, "sum", torch.add),
    (torch.bfloat16, "max", torch.maximum),
    (torch.int16, "bxor", torch.bitwise_xor),
]


def fly_everything(group=None, device="cpu"):
    group = group or tuple(range(funcol.get_world_size()))
    rank, size = group.index(funcol.get_rank()), len(group)
    flights, checks = [], []
    for length in (0, 5, 70_001):
        for dtype, op, combine in REDUCTIONS:
            inputs = [sample((size * length,), dtype, peer) for peer in range(size)]
            total = functools.reduce(combine, inputs)
            own = slice(rank * length, (rank + 1) * length)
            gathered = torch.cat([x.view(size, length)[peer] for peer, x in enumerate(inputs)])
            for tag, is_shared in [("", False), ("", True), ("beside", True)]:
                x, y, z, w = (inputs[rank].to(device, copy=True) for _ in range(4))
                whole = x if is_shared else torch.empty_like(x)
                part = y[own] if is_shared else y.new_empty(length)
                flights.append(start_all_gather(x[own], whole, group, tag))
                flights.append(start_reduce_scatter(y, part, op, group, tag))
                flights.append(start_all_reduce(z, op, group, tag))
                checks += [(whole, gathered), (part, total[own]), (z, total)]
            # Each rank passes the next one a vector of another length.
            before, lengths = (rank - 1) % size, [length * peer for peer in range(size)]
            sent = [lengths[rank] * (peer == (rank + 1) % size) for peer in range(size)]
            received = [lengths[peer] * (peer == before) for peer in range(size)]
            passed = w.new_empty(lengths[before])
            flights.append(start_all_to_all(w[: lengths[rank]], passed, received, sent, group))
            checks.append((passed, inputs[before][: lengths[before]]))
            # The engine knows this call the second time, and must still let flights go first.
            for _ in range(2):
                flights.append(start_all_reduce(w.clone(), op, group))
                checks.append((funcol.wait_tensor(funcol.all_reduce(w, op, group)), total))
    for flight in (flights if rank else flights[::-1]) * 2:
        flight.wait()
    assert whole._version == part._version == z._version
    assert z._version == 0 or device != "cpu"
    for actual, expected in checks:
        assert_same(actual.cpu(), expected)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_flights_and_blocking_calls_keep_their_order(run, size, device):
    run(size, fly_everything, None, device)


def fly_across(group):
    yield fly_everything(group)


@pytest.mark.parametrize(
    ("hosts", "group"), [("ab", (1, 0)), ("aabc", (0, 1, 2, 3)), ("aba", (0, 1, 2))]
)
def test_flights_between_hosts(hosts, group):
    with start(hosts, fly_across, group) as job:
        job.hear_all()


def differ():
    rank, group = funcol.get_rank(), (0, 1)
    odd = start_all_reduce(x := torch.ones(2 + rank), "sum", group)
    later = start_all_reduce(y := torch.ones(2), "sum", group)
    later.wait()
    for _ in range(2):
        lines = r"(?s)float32\[2\] +test_flights.py:\d+.*float32\[3\] +test_flights.py"
        with pytest.raises(funcol.CollectiveMismatchError, match=lines):
            odd.wait()
    assert (x.unique().tolist(), y.tolist()) == ([1], [2, 2])

    here.subject = derive(rank, ANONYMOUS), group
    labelled = start_all_reduce(y, "sum", group)
    here.subject = None
    with pytest.raises(funcol.CollectiveMismatchError, match="different tensors"):
        labelled.wait()

    # Each flight carries the claims before it, however late it runs.
    flights = []
    for value in (1.0, 2.0 + rank, 3.0):
        here.ledger.expect_equal(torch.tensor([value]), group, "add", ANONYMOUS)
        flights.append(start_all_reduce(torch.ones(1), "sum", group))
        time.sleep(0.02 * rank)
    flights[0].wait(), flights[2].wait()
    with pytest.raises(funcol.ReplicaMismatchError, match=r"found at test_flights"):
        flights[1].wait()


def test_a_wait_raises_what_a_blocking_call_would(run):
    run(2, differ)


def differ_by_rounding():
    rank, group = funcol.get_rank(), (0, 1)
    flights, totals = [], [torch.full((3,), float(step)) for step in range(6)]
    for step, total in enumerate(totals):
        value = torch.arange(1.0, 9.0) * (1 + step) * (1 + rank * 2**-22)
        here.ledger.expect_equal(value, group, "add", ANONYMOUS)
        flights.append(start_all_reduce(total, "sum", group))
        if rank == 0:  # So each flight is settled before the next starts, but only here.
            flights[-1].wait()
    for flight in flights:
        flight.wait()
    yield [total.unique().item() for total in totals], here.ledger.is_noisy


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_a_flight_is_made_again_if_claims_differ_by_rounding(hosts):
    with start(hosts, differ_by_rounding) as job:
        assert job.hear_all() == [([0, 2, 4, 6, 8, 10], True)] * 2


def leave_errors_unheard():
    rank, group = funcol.get_rank(), (0, 1)
    start_all_reduce(torch.ones(2 + rank), "sum", group)
    with pytest.raises(funcol.CollectiveMismatchError):
        funcol.all_reduce(torch.ones(1), "sum", group)
    label = here.ledger.expect_equal(torch.tensor([1.0 + rank]), group, "add", ANONYMOUS)
    start_all_reduce(torch.ones(2), "sum", group)
    with pytest.raises(funcol.ReplicaMismatchError):
        confirm(group, label)
    return funcol.all_reduce(torch.ones(1), "sum", group).item()


def test_the_next_blocking_call_or_read_raises_what_no_wait_has(run_native):
    assert run_native(2, leave_errors_unheard) == [2, 2]


def proceed_unattended():
    rank, group = funcol.get_rank(), (0, 1)
    first, second = torch.ones(2**18), torch.ones(2**18)
    for tag in ("a", "b"):
        start_all_reduce(torch.ones(1), "sum", group, tag).wait()
    # Rank 0 neither blocks in a start nor waits until rank 1 has both results, in the other order.
    if rank == 0:
        flights = [start_all_reduce(x, "sum", group, t) for x, t in [(first, "a"), (second, "b")]]
        dist.barrier(), dist.barrier()
        for flight in flights:
            flight.wait()
    else:
        dist.barrier()
        start_all_reduce(second, "sum", group, "b").wait()
        start_all_reduce(first, "sum", group, "a").wait()
        dist.barrier()
    yield torch.cat([first, second]).unique().tolist()


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_flights_proceed_with_no_wait_and_tags_pass_each_other(hosts):
    with start(hosts, proceed_unattended) as job:
        assert job.hear_all() == [[2], [2]]


def lose_a_peer():
    group = range(funcol.get_world_size())
    start_all_reduce(torch.ones(1), "sum", group).wait()
    if funcol.get_rank() == 1:
        yield
    flights = [start_all_reduce(torch.ones(2**18), "sum", group) for _ in range(2)]
    yield
    messages = []
    for flight in reversed(flights):
        with pytest.raises(funcol.PeerLostError) as caught:
            flight.wait()
        messages.append(str(caught.value))
    yield messages


@pytest.mark.parametrize("hosts", ["aaa", "aba"])
def test_every_flight_names_a_peer_that_dies(hosts):
    with start(hosts, lose_a_peer) as job:
        job.hear_all()
        job.processes[1].kill()
        job.resume(0, 2)
        for message in job.hear(0) + job.hear(2):
            assert message.startswith("rank 1 ended")


def close_in_flight():
    start_all_reduce(torch.ones(1), "sum", (0, 1)).wait()
    if funcol.get_rank() == 0:
        flight = start_all_reduce(torch.ones(1), "sum", (0, 1))
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
        dist.destroy_process_group()
        with pytest.raises(funcol.CollectiveError, match="closed during a collective"):
            flight.wait()
    yield [thread.name for thread in threading.enumerate()].count("funcol")


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_closing_ends_a_flight_that_no_peer_answers(hosts):
    with start(hosts, close_in_flight) as job:
        assert job.hear(0) == 0


class Names(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace.startswith("funcol") and op._opname != "wait_tensor":
            self.seen.append(op._opname)
        return op(*args, **(kwargs or {}))


def test_modes_and_fake_tensors_see_the_ordinary_operators():
    with funcol.pretend(3, 8), FakeTensorMode(), Names() as names:
        whole = torch.empty(16)
        start_all_gather(whole[6:8], whole, range(8)).wait()
        start_reduce_scatter(whole, torch.empty(2), "avg", range(8)).wait()
        start_all_reduce(whole, "sum", range(8)).wait()
    assert names.seen == ["all_gather_into_tensor", "reduce_scatter_tensor", "all_reduce"]


X = torch.ones(8)


@pytest.mark.parametrize("part", [X[:3], X[::2], X[1:5], X[4:], X[:4].double(), X[:4].view(2, 2)])
def test_buffers_that_do_not_fit_are_refused(part):
    with funcol.pretend(0, 2), pytest.raises(ValueError, match="Pass"):
        start_all_gather(part, X, (0, 1))
