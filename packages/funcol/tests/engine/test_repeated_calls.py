"""A call that the engine repeats by itself gives the first call's results and errors."""

import gc
import os
import signal
import sys
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from test_engine_faults import pids, wait_until_asleep
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

import funcol
from funcol._world.context import find_group
from funcol._world.groups import _MAX_CACHED_CALLS

GROUP = (0, 1)


def total(x, tag=""):
    return funcol.all_reduce(x, "sum", GROUP, tag)


def ramp(rank, shape=(4, 4), dtype=torch.float32, step=0):
    return (torch.arange(torch.Size(shape).numel()) % 50 + 7 * rank + step).to(dtype).view(shape)


def expected_total(**options):
    return ramp(0, **options) + ramp(1, **options)


# Each call, and its result from the rank and both inputs.
CALLS = [
    (lambda x, group: funcol.all_reduce(x, "sum", group), lambda rank, xs: xs[0] + xs[1]),
    (lambda x, group: funcol.all_reduce(x, "max", group), lambda rank, xs: torch.maximum(*xs)),
    (lambda x, group: funcol.all_gather_tensor(x, 1, group), lambda rank, xs: torch.cat(xs, 1)),
    (lambda x, group: funcol.broadcast(x, 1, group), lambda rank, xs: xs[1]),
    (
        lambda x, group: funcol.reduce_scatter_tensor(x, "sum", 1, group),
        lambda rank, xs: (xs[0] + xs[1]).chunk(2, 1)[rank],
    ),
    (
        lambda x, group: funcol.all_to_all_single(x, None, None, group),
        lambda rank, xs: torch.cat([x.chunk(2)[rank] for x in xs]),
    ),
]


def repeat_every_kind():
    rank = funcol.get_rank()
    cases = [((4, 6), torch.float32), ((4, 6), torch.int32), ((6, 4), torch.int32)]
    cases += [((2, 2, 0), torch.bfloat16), ((2, 2, 1), torch.uint8), ((300, 500), torch.float32)]
    kept = []
    for step, group in enumerate([GROUP, GROUP, list(GROUP), dist.group.WORLD]):
        with mock.patch.dict("funcol._collectives._RUN", {"native": None} if step else {}):
            for call, oracle in CALLS:
                for shape, dtype in cases:
                    xs = [ramp(each, shape, dtype, step) for each in GROUP]
                    # At an offset in its storage.
                    x = torch.stack([xs[rank] + 1, xs[rank]])[1]
                    kept += [(call(x, group), oracle(rank, xs)) for _ in range(2 if step else 1)]
    for result, expected in kept:
        torch.testing.assert_close(result, expected, rtol=0, atol=0)
        assert result.stride() == torch.empty(expected.shape).stride()
        assert result.untyped_storage().resizable()


def test_repeats_skip_the_ordinary_way_and_give_fresh_right_results(run_native):
    run_native(2, repeat_every_kind)


def pass_lookalikes():
    x, expected = ramp(funcol.get_rank()), expected_total()
    total(x), total(x), total(x * 1j), total(x * 1j)
    assert torch.equal(total(x.t()), expected.t())
    assert torch.equal(total(x[:1].expand(4, 4)), expected[:1].expand(4, 4))
    assert torch.equal(total(torch._neg_view(x)), -expected)
    assert torch.equal(total((x * 1j).conj()), expected * -1j)
    assert torch.equal(total(torch._efficientzerotensor(5, 4)[1:]), torch.zeros(4, 4))
    assert total(x.to("meta")).is_meta
    with pytest.raises(TypeError, match="dense"):
        total(x.to_sparse())
    with pytest.raises(TypeError, match="takes a tensor"):
        total(x.tolist())
    funcol.broadcast(x, 1, GROUP)
    with pytest.raises(TypeError, match="not an integer"):
        funcol.broadcast(x, 1.0, GROUP)

    weight = torch.nn.Parameter(x)
    assert torch.autograd.grad(total(weight).sum(), weight)[0].eq(2).all()
    with torch.no_grad():
        assert not total(weight).requires_grad
    with torch.inference_mode():
        assert total(x).is_inference()
    assert not total(x).is_inference()


def test_a_tensor_that_only_looks_the_same_is_treated_as_what_it_is(run_native):
    run_native(2, pass_lookalikes)


class Operators(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(str(func))
        return func(*args, **kwargs or {})


class Functions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(str(func))
        return func(*args, **kwargs or {})


def be_observed():
    x, expected = ramp(funcol.get_rank()), expected_total()
    total(x), total(x)
    for mode in (Operators(), Functions()):
        mode.seen = []
        with mode:
            total(x)
        assert "funcol_native.all_reduce.default" in mode.seen
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as seen:
        total(x)
    assert "funcol::all_reduce" in [event.name for event in seen.events()]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # `jit` is deprecated, and forward mode loads it too.
        assert "all_reduce" in str(torch.jit.trace(lambda x: total(x), x, check_trace=False).graph)
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
            total(forward_ad.make_dual(x, x))
    assert torch.equal(torch.func.functionalize(total)(x), expected)
    functional = total(torch._to_functional_tensor(x))
    assert torch.equal(torch._from_functional_tensor(functional), expected)

    with funcol.use_backend("legacy"):
        result = total(x)
        assert isinstance(result, funcol.AsyncCollectiveTensor)
        result.wait()
    # Only the ordinary way can tell the peers of the change back.
    assert torch.equal(total(x), expected)
    assert find_group(GROUP).backend == "native"
    with funcol.pretend(0, 2), pytest.raises(funcol.CollectiveError, match="pretends"):
        funcol.all_reduce(x, "sum", GROUP)


def test_observers_and_switches_reach_a_known_call(run_native):
    run_native(2, be_observed)


def differ_in_known_calls():
    xs = [torch.ones(2, 3), torch.ones(3, 2)]
    for x in xs * 2:
        total(x, "differ")
    with pytest.raises(funcol.CollectiveMismatchError) as caught:
        funcol.all_reduce(xs[funcol.get_rank()], "sum", GROUP, "differ")
    line = sys._getframe().f_lineno - 1
    assert total(xs[0], "differ").eq(2).all()
    return str(caught.value), line, find_group(GROUP, "differ").begun


def test_known_calls_are_compared_and_counted(run_native):
    for message, line, begun in run_native(2, differ_in_known_calls):
        assert "collective 5 of group [0, 1] differs" in message
        assert f"rank 1: all_reduce(sum) float32[3, 2]    test_repeated_calls.py:{line}" in message
        assert begun == 6


def lose_the_peer(how):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    x = torch.ones(1)
    with mock.patch.dict(os.environ, FUNCOL_TIMEOUT="1" if how == "stalls" else "60"):
        dist.barrier()
        first, _ = pids(how)
    total(x, how), total(x, how)
    if funcol.get_rank() == 1:
        if how == "leaves":
            find_group(GROUP, how).close()
        elif how == "interrupts":
            wait_until_asleep(first)
            os.kill(first, signal.SIGINT)
        return None
    with (
        warnings.catch_warnings(action="ignore", category=funcol.CollectiveWarning),
        pytest.raises((funcol.CollectiveError, KeyboardInterrupt)) as caught,
    ):
        total(x, how)
    with pytest.raises(funcol.CollectiveError, match="out of step"):
        total(x, how)
    return f"{caught.typename}: {caught.value}"


@pytest.mark.parametrize(
    ("how", "error"),
    [
        ("leaves", "PeerLostError: rank 1 ended or left the group before finishing collective 4"),
        ("stalls", "CollectiveTimeoutError: rank 1 did not reach collective 4"),
        ("interrupts", "KeyboardInterrupt"),
    ],
)
def test_a_known_call_does_not_wait_for_ever(run_native, how, error):
    assert run_native(2, lose_the_peer, how)[0].startswith(error)


def destroy_a_process_group():
    process_group, x = dist.new_group(GROUP), torch.ones(2)
    for _ in range(3):
        funcol.all_reduce(x, "sum", process_group)
    alive, group = weakref.ref(process_group), weakref.ref(find_group(process_group))
    dist.destroy_process_group(process_group)
    del process_group
    # The next new group clears up.
    find_group(dist.new_group(GROUP))
    gc.collect()
    return alive() is None, group() is None


def test_repeating_keeps_no_destroyed_group_alive(run_native):
    assert run_native(2, destroy_a_process_group) == [(True, True)] * 2


def count_cached_calls():
    most = 0
    for length in range(_MAX_CACHED_CALLS + 10):
        assert total(torch.empty(length, 0), "shapes").shape == (length, 0)
        most = max(most, len(find_group(GROUP, "shapes")._calls))
    return most


def test_the_table_of_calls_is_bounded(run_native):
    assert run_native(2, count_cached_calls) == [_MAX_CACHED_CALLS] * 2
