"""Ranks that change back ends after a group's set-up, together or not; and other devices."""

import pytest
import torch
from resident_ranks import TIME_LIMIT

import funcol
from funcol import _calls
from funcol._transports.process_group import ProcessGroupTransport
from funcol._world.context import find_group

GROUP = (0, 1, 2)
OTHER = {"native": "legacy", "legacy": "native"}


def total(backend, tag):
    with funcol.use_backend(backend):
        return funcol.all_reduce(torch.ones(()), "sum", GROUP, tag)


def alternate():
    results = [total(backend, "alternating") for backend in ("native", "legacy", "legacy") * 3]
    return [result.item() for result in results]


def test_switching_together_with_results_in_flight(run):
    assert run(3, alternate) == [[3] * 9] * 3


def switch_on_one_rank(history):
    tag, usual = " then ".join(history), history[-1]
    for backend in history:
        total(backend, tag).item()
    with pytest.raises(funcol.CollectiveError) as caught:
        total(OTHER[usual] if funcol.get_rank() == 1 else usual, tag).item()
    return type(caught.value), str(caught.value)


HISTORIES = [("native",), ("legacy",), ("legacy", "native"), ("native", "legacy")]


def switch_in_each_way():
    return [switch_on_one_rank(history) for history in HISTORIES]


@pytest.mark.parametrize("start", ["spawn", "simulate"])
def test_every_rank_hears_of_a_lone_switch(start):
    # A job of its own, since these groups are left with work that never ends.
    options = {"timeout": TIME_LIMIT} if start == "spawn" else {}
    for outcomes in getattr(funcol, start)(switch_in_each_way, 3, **options):
        for history, (error, message) in zip(HISTORIES, outcomes, strict=True):
            assert error is funcol.BackendError, message
            assert f"rank 1: {OTHER[history[-1]]}" in message
            assert f": {history[-1]}" in message


class Elsewhere(torch.Tensor):
    """CPU memory that claims to be on a device, for want of a real one."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cpu = False


def reduce_on_another_device():
    group = find_group((0, 1), "another device")
    result = group.run((_calls.all_reduce, "max"), torch.arange(2.0).as_subclass(Elsewhere))
    return result.tolist(), [type(each._others) for each in group._transports.values()]


def test_another_device_goes_through_the_process_group(run_native):
    assert run_native(2, reduce_on_another_device) == [([0, 1], [ProcessGroupTransport])] * 2
