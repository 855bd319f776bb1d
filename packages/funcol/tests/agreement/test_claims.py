"""Claims and labels on each transport, and on an accelerator that the host must not wait for."""

import contextlib
import threading
import time
from unittest import mock

import pytest
import torch
from unsupervised_ranks import start

import funcol
from funcol._agreement import audit, ledger
from funcol._internals import ANONYMOUS, derive, here
from funcol._world.context import find_group


def claim(value, ranks):
    funcol.get_rank()
    return here.ledger.expect_equal(value, ranks, "a test", ANONYMOUS)


def total(ranks):
    return funcol.all_reduce(torch.ones(()), "sum", ranks).item()


@contextlib.contextmanager
def carrying(label, ranks):
    here.subject = label, ranks
    try:
        yield
    finally:
        here.subject = None


def differ_in_each_way():
    ranks, is_odd = tuple(range(funcol.get_world_size())), funcol.get_rank() == 1
    x = torch.arange(40.0)
    for _ in range(3):  # The engine repeats this one by itself, on the ranks with no claim.
        if is_odd:
            claim(x, ranks)
        assert total(ranks) == len(ranks)
    for _ in range(3):
        claim(x * (1 + 1e-7 * is_odd), ranks)
        assert total(ranks) == len(ranks)
    for other in (x.flip(0), x[1:], x.long()):
        claim(other if is_odd else x, ranks)
        with pytest.raises(funcol.ReplicaMismatchError, match="Ranks 0 and 1 have given a test"):
            total(ranks)
    with (
        carrying(derive(1 + is_odd, ANONYMOUS), ranks),
        pytest.raises(funcol.CollectiveMismatchError, match="different tensors"),
    ):
        total(ranks)
    return total(ranks)


def on_backend(backend):
    with funcol.use_backend(backend):
        return differ_in_each_way()


@pytest.mark.parametrize("backend", ["native", "legacy"])
def test_on_processes(backend):
    assert funcol.spawn(on_backend, 3, args=[backend], timeout=120) == [3, 3, 3]


def test_on_simulated_ranks():
    assert funcol.simulate(differ_in_each_way, 3) == [3, 3, 3]


def across_hosts():
    yield differ_in_each_way()


def test_across_hosts():
    with start("aba", across_hosts) as job:
        assert list(job.hear_all()) == [3, 3, 3]


def overlap():
    """The first rank's second thread comes while its first waits for the other rank."""
    ranks, outcomes = (0, 1), []
    total(ranks)

    def call():
        with carrying(ANONYMOUS, ranks):
            try:
                outcomes.append(total(ranks))
            except funcol.CollectiveMismatchError as error:
                outcomes.append(str(error).split(" of one rank")[0])

    threads = [threading.Thread(target=call) for _ in range(2)]
    time.sleep(funcol.get_rank())
    for thread in threads:
        thread.start()
        thread.join(0.2)
    for thread in threads:
        thread.join()
    return set(outcomes)


def test_threads_that_overlap_on_one_group_are_refused():
    assert funcol.spawn(overlap, 2, timeout=120) == [{2, "Two threads"}] * 2


def test_the_switch_takes_only_a_bool():
    with pytest.raises(TypeError, match="True or False"):
        funcol.check_ranks("off")


class Event:
    """An accelerator's, which is done once the rank has begun `lag` more collectives."""

    lag = 0

    def record(self, stream):
        self.group = find_group((0, 1))
        self.due = self.group.begun + self.lag * (1 + funcol.get_rank())

    def query(self):
        return self.group.begun >= self.due

    def synchronize(self):
        assert self.query(), "the host has waited"


@pytest.fixture
def accelerator(monkeypatch):
    """Takes every tensor that is not empty for an accelerator's."""
    for module in (audit, ledger):
        monkeypatch.setattr(module, "is_at_hand", lambda tensor: not tensor.numel())
    monkeypatch.setattr(torch, "get_device_module", lambda device: mock.Mock(Event=Event))
    for name, count in (("WHOLLY", 16), ("PERIOD", 23), ("SAMPLED", 2)):
        monkeypatch.setattr(audit, name, count)


def steps_until_an_error(first_odd, last_odd, in_label):
    ranks = 0, 1
    for step in range(150):
        is_odd = funcol.get_rank() == 1 and first_odd <= step <= last_odd
        claim(torch.arange(9.0) + (is_odd and not in_label) + 1e-7 * funcol.get_rank(), ranks)
        try:
            with carrying(derive(is_odd and in_label, ANONYMOUS), ranks):
                total(ranks)
        except funcol.CollectiveMismatchError:
            return step
    return None


@pytest.mark.parametrize("lag", [0, 5])
@pytest.mark.usefixtures("accelerator")
def test_an_accelerators_first_calls_are_all_checked_and_then_a_sample(lag, monkeypatch):
    monkeypatch.setattr(Event, "lag", lag)

    def found(*args):
        first, second = funcol.simulate(steps_until_an_error, 2, args=args)
        assert first == second
        return first

    assert found(-1, -1, False) is None
    for step in range(16):
        assert step <= found(step, step, False) <= 2 * audit.PERIOD
    assert 50 <= found(50, 150, False) <= 50 + 2 * audit.PERIOD
    assert 50 <= found(50, 50, True) <= 50 + audit.PERIOD
