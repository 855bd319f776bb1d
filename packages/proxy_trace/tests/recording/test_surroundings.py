"""A replay is right or refused when it depends on a setting of PyTorch's, or on unseen work."""

import ctypes
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from replay import assert_replays
from stateful import X
from torch.nn import functional

from proxy_trace import TraceError, make_fx


def test_autocast(mode):
    def function(x):
        with torch.autocast("cpu", enabled=False):
            exact = x @ x.T
        return exact, x @ x.T

    plain = make_fx(function, tracing_mode=mode)(X)
    with torch.autocast("cpu"):
        cast = assert_replays(function, X, tracing_mode=mode)
        with pytest.raises(TraceError, match="traced without it"):
            plain(X)
    with torch.autocast("cpu", torch.float16), pytest.raises(TraceError, match="bfloat16 autocast"):
        cast(X)


def test_the_default_dtype(mode):
    module = make_fx(lambda x: x + torch.tensor(0.1), tracing_mode=mode)(X)
    torch.set_default_dtype(torch.float64)
    try:
        with pytest.raises(TraceError, match="get_default_dtype"):
            module(X)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "function",
    [lambda x: x + torch.is_grad_enabled(), lambda x: x + (x * 2).requires_grad],
)
def test_a_function_that_asks_for_the_grad_mode(mode, function):
    module = assert_replays(function, x := X.clone().requires_grad_(), tracing_mode=mode)
    with torch.no_grad(), pytest.raises(TraceError, match="is_grad_enabled"):
        module(x)


@pytest.mark.parametrize(
    "function", [lambda x, y: x + y.requires_grad, lambda x, y: (x * y).sum().backward()]
)
def test_a_function_that_depends_on_what_requires_grad(mode, function):
    x, y, z = (X.clone().requires_grad_() for _ in range(3))
    module = make_fx(function, tracing_mode=mode)(x, X)
    with pytest.raises(TraceError, match="`y` had requires_grad False"):
        module(y, z)


def seeding(x, seed=7):
    torch.manual_seed(seed)
    return x + torch.rand(3)


def forking(x):
    with torch.random.fork_rng(devices=[]):
        return functional.dropout(x)


def seeding_last(x):
    torch.manual_seed(7)
    return x


@pytest.mark.parametrize(
    "function",
    [
        seeding,
        lambda x: seeding(x, 0),  # The state is that of this seed already.
        forking,
        seeding_last,
        lambda x: x + torch.rand(3, generator=torch.Generator().manual_seed(1)),
        lambda x: x + random.random(),
        lambda x, draw=random.gauss: x + draw(0, 1),
        lambda x: x + np.random.rand(),
        lambda x, generator=np.random.default_rng(0): x + generator.random(),  # noqa: B008
    ],
)
def test_randomness_that_takes_no_operator_is_refused(mode, function):
    module = make_fx(function, tracing_mode=mode)(X)
    with pytest.raises(TraceError, match="generator"):
        module(X)


def test_work_that_the_tracer_cannot_see_is_refused():
    def on_a_thread(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.sin, x).result() + 1

    def through_a_pointer(x):
        y = torch.zeros_like(x)
        ctypes.memmove(y.data_ptr(), x.data_ptr(), x.nbytes)
        return y

    for function, message in [(on_a_thread, "another thread"), (through_a_pointer, "data_ptr")]:
        with pytest.raises(TraceError, match=message):
            make_fx(function)(X)(X + 1)
