"""Compares a captured function with the function itself."""

import contextlib
import copy

import pytest
import torch
from torch.testing import assert_close

import dtensor
from dtensor._rules import products

INSTRUCTION_SETS = ("portable", "avx2", "avx512")


@pytest.fixture(autouse=True)
def no_grad():
    """Holds for every test of a file that imports it."""
    with torch.no_grad():
        yield


@contextlib.contextmanager
def instruction_set(name):
    if not (products.has_kernels and products._kernels.choose(name)):
        pytest.skip(f"There are no kernels for {name} here.")
    try:
        yield
    finally:
        for each in INSTRUCTION_SETS:
            products._kernels.choose(each)


def operators_in(call):
    """The names of PyTorch's operators that do any work in a call."""
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True
    ) as run:
        call()
    idle = {"aten::empty_strided", "aten::as_strided", "aten::detach", "detach"}
    return {event.name for event in run.events() if event.cpu_parent is None} - idle


def check_replays(function, make_arguments, calls=3, **tolerances):
    """All calls but the first are replays, with the function's results and its writes."""
    captured = dtensor.capture(function)
    kept = []
    for seed in range(calls):
        torch.manual_seed(seed)
        given = make_arguments()
        twins, state = copy.deepcopy(given), torch.get_rng_state()
        expected, after = function(*twins), torch.get_rng_state()
        torch.set_rng_state(state)
        kept.append((captured(*given), expected, given, twins))
        assert torch.equal(torch.get_rng_state(), after)
    for found, expected, given, twins in kept:  # Later calls have left them alone.
        assert_close((found, given), (expected, twins), equal_nan=True, **tolerances)
    assert captured.counts == (1, calls - 1, 0, 1)
    return captured
