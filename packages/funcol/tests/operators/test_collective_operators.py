"""Collectives as `torch.library` operators: what modes see, and what fake tensors get."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import funcol

GROUP = (0, 1)
NAMES = [
    "all_reduce",
    "all_gather_into_tensor",
    "reduce_scatter_tensor",
    "all_to_all_single",
    "broadcast",
]


def call_each(x):
    return [
        funcol.all_reduce(x, "sum", GROUP),
        funcol.all_gather_tensor(x, 1, GROUP),
        funcol.reduce_scatter_tensor(x, "sum", 1, GROUP),
        funcol.all_to_all_single(x, None, None, GROUP),
        funcol.broadcast(x, 0, GROUP),
    ]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func.name())
        return func(*args, **(kwargs or {}))


def record():
    x = torch.arange(12.0).view(4, 3) + funcol.get_rank()
    with Recorder() as recorder:
        observed = call_each(x)
    return recorder.seen, observed, [funcol.wait_tensor(result) for result in call_each(x)]


@pytest.mark.parametrize("backend", ["native", "legacy"])
def test_a_mode_sees_each_collective_and_its_wait_and_nothing_else(run_on, backend):
    expected = [f"funcol_{backend}::{op}" for name in NAMES for op in (name, "wait_tensor")]
    for seen, observed, unobserved in run_on(backend, 2, record):
        assert seen == expected
        torch.testing.assert_close(observed, unobserved, rtol=0, atol=0)


def shapes_without_data():
    with FakeTensorMode():
        fake = [tuple(result.shape) for result in call_each(torch.empty(4, 3))]
    meta = [tuple(result.shape) for result in call_each(torch.empty(4, 3, device="meta"))]
    return fake, meta


def test_fake_and_meta_tensors_get_the_right_shapes(run_processes):
    for rank, (fake, meta) in enumerate(run_processes(2, shapes_without_data)):
        assert fake == meta == [(4, 3), (4, 6), (4, 2 - rank), (4, 3), (4, 3)]


def check_operators():
    ops = torch.ops.funcol_native if funcol.native_funcol_enabled() else torch.ops.funcol_legacy
    name = "ranks:0,1"
    x = torch.arange(12.0).view(4, 3).requires_grad_()
    length = 2 - funcol.get_rank()
    calls = [
        (ops.all_reduce.default, (x, "avg", name)),
        (ops.all_gather_into_tensor.default, (x, 1, [3, 3], name)),
        (ops.reduce_scatter_tensor.default, (x, "sum", 1, [2, 1], length, name)),
        (ops.all_reduce.coalesced, (x, "avg", [0, 1, 5, 0, 1, 7], name)),
        (ops.all_to_all_single, (x, [2, 2], [2, 2], name)),
        (ops.broadcast, (x, 1, name)),
        (ops.wait_tensor, (x,)),
        (torch.ops.funcol.group_rank, (x.detach(), name)),
    ]
    return {outcome for call in calls for outcome in torch.library.opcheck(*call).values()}


def test_operators_pass_opcheck(run_processes):
    assert run_processes(2, check_operators) == [{"SUCCESS"}] * 2


def call_legacy_operators():
    ops = torch.ops.funcol_legacy
    return ops.wait_tensor(ops.all_reduce(torch.ones(2), "sum", "ranks:0,1")).tolist()


def test_an_operator_keeps_its_back_end_whatever_the_switch_says(run_native):
    assert run_native(2, call_legacy_operators) == [[2.0, 2.0]] * 2
