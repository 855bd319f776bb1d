"""What `simulate` adds to the collectives: turns, private state and deadlocks."""

import logging
import threading
import time

import pytest
import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.flop_counter import FlopCounterMode

import funcol
from funcol._launch import stalls


def barrier(group=(0, 1)):
    funcol.wait_tensor(funcol.all_reduce(torch.zeros(()), "sum", group))


def test_each_rank_has_its_own_generator_and_the_callers_is_kept(device):
    def draw():
        first = torch.rand(2, device=device)
        barrier()
        return [*first.tolist(), *torch.rand(2, device=device).tolist()]

    torch.manual_seed(0)
    results = funcol.simulate(draw, 2)
    assert results == [torch.cat([torch.rand(2, device=device) for _ in range(2)]).tolist()] * 2


def test_ranks_may_have_a_gpu_each(device):
    def total():
        own = torch.device(device, funcol.get_rank() % max(torch.cuda.device_count(), 1))
        x = torch.ones(2, device=own)
        result = funcol.all_reduce(x, "sum", range(3))
        return result.device == x.device, result.tolist()

    assert funcol.simulate(total, 3) == [(True, [3, 3])] * 3


def ranks_in_a_backward_pass(device, communicates):
    x, seen = torch.ones(2, device=device, requires_grad=True), []
    y = funcol.all_reduce(x, "sum", range(2)) if communicates else x * 2
    y.register_hook(lambda _: seen.append(funcol.get_rank()))
    y.sum().backward()
    return seen, x.grad.tolist()


def test_a_backward_pass_stays_with_its_rank(device):
    def outside_inference_mode():
        with torch.inference_mode(False):
            return ranks_in_a_backward_pass(device, True)

    assert funcol.simulate(outside_inference_mode, 2) == [([0], [2, 2]), ([1], [2, 2])]
    with funcol.pretend(5, 8):
        assert ranks_in_a_backward_pass(device, False) == ([5], [2, 2])
    assert torch.autograd.is_multithreading_enabled()


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_autograds_thread_does_not_pass_for_a_rank(device):
    with (
        funcol.pretend(5, 8),
        torch.inference_mode(False),
        pytest.raises(funcol.NotInitializedError, match="set_multithreading_enabled"),
    ):
        ranks_in_a_backward_pass(device, False)


def test_a_ranks_first_call_has_the_callers_bits():
    x, threads = torch.arange(210.0).view(5, 6, 7).sin(), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        results = funcol.simulate(lambda: torch.fft.ifft(x), 2)
        assert all(torch.equal(result, torch.fft.ifft(x)) for result in results)
    finally:
        torch.set_num_threads(threads)


def test_each_rank_has_its_own_back_end():
    def choose():
        if funcol.get_rank() == 0:
            funcol.use_backend("legacy")
        with funcol.use_backend("native"):
            barrier()
        return funcol.native_funcol_enabled()

    assert funcol.simulate(choose, 2) == [False, True]
    assert funcol.native_funcol_enabled()


def test_a_ranks_exception_is_raised_and_no_thread_is_left():
    def fail():
        if funcol.get_rank() == 1:
            raise KeyError("the cause")
        barrier()

    before = set(threading.enumerate())
    with pytest.raises(KeyError, match="simulated rank 1 of 2"):
        funcol.simulate(fail, 2)
    assert set(threading.enumerate()) <= before
    assert not funcol.is_initialized()


def test_a_rank_that_returns_early_is_named():
    with pytest.raises(funcol.PeerLostError, match="rank 1 ended"):
        funcol.simulate(lambda: funcol.get_rank() or barrier(), 2)


def test_a_deadlock_between_groups_is_an_error():
    def circle():
        barrier((funcol.get_rank(), (funcol.get_rank() + 1) % 3))

    with pytest.raises(funcol.CollectiveMismatchError, match=r"rank 2 in group \[2, 0\]"):
        funcol.simulate(circle, 3)


def test_many_ranks():
    def total():
        return funcol.all_reduce(torch.tensor(funcol.get_rank()), "sum", range(64)).item()

    assert funcol.simulate(total, 64) == [sum(range(64))] * 64


def test_a_simulated_process_group_serves_as_a_group():
    def run():
        group = funcol.process_group((1, 0))
        own = torch.tensor([funcol.get_rank()])
        return group.rank(), group.size(), funcol.all_gather_tensor(own, 0, group).tolist()

    assert funcol.simulate(run, 2) == [(1, 2, [1, 0]), (0, 2, [1, 0])]


@pytest.fixture
def _quick_verdict(monkeypatch):
    monkeypatch.setattr(stalls, "_LOOKS", 1)


class Total:
    def __str__(self):
        barrier()
        return "2"


@pytest.mark.usefixtures("_quick_verdict")
@pytest.mark.parametrize("kind", ["own", "logging"])
def test_a_lock_held_in_a_collective_is_an_error_and_is_released(kind):
    lock, handler = threading.Lock(), logging.StreamHandler()

    def hold():
        if kind == "logging":
            handler.handle(logging.makeLogRecord({"msg": "%s", "args": (Total(),)}))
        with lock:
            barrier()

    before = set(threading.enumerate())
    with pytest.raises(funcol.CollectiveError, match=r"rank 1 waits for a lock .* while rank 0"):
        funcol.simulate(hold, 3)
    assert set(threading.enumerate()) <= before
    assert not lock.locked()


@pytest.mark.usefixtures("_quick_verdict")
@pytest.mark.parametrize("wait", [time.sleep, threading.Event().wait], ids=["clock", "event"])
def test_a_slow_rank_is_waited_for(wait):
    def arrive():
        wait(4 * stalls.LOOK_EVERY_SECONDS * funcol.get_rank())
        return funcol.all_reduce(torch.tensor(1), "sum", (0, 1)).item()

    assert funcol.simulate(arrive, 2) == [2, 2]


@pytest.mark.parametrize("collectives", [1, 2])
def test_a_ranks_mode_is_not_taken_for_anothers(collectives):
    def rank():
        before = is_in_torch_dispatch_mode()
        with FlopCounterMode(display=False):
            for _ in range(collectives):
                barrier()
        return before, is_in_torch_dispatch_mode()

    assert funcol.simulate(rank, 2) == [(False, False)] * 2
    assert not is_in_torch_dispatch_mode()
