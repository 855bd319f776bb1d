"""A slice of the suite on real processes, under both of funcol's back ends."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from oracle import (
    S0,
    S1,
    P,
    R,
    arrangements,
    assert_same,
    check_on,
    collectives,
    here,
    place,
    sample,
    using,
)
from torch import nn

import funcol
from dtensor import DeviceMesh, Shard, ShardingError, distribute_tensor, init_device_mesh
from dtensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def redistribute(mesh):
    x = sample(2, 6)
    options = arrangements(x.shape, mesh.shape, ("sum", "max"))
    for source, target in itertools.islice(itertools.product(options, repeat=2), 0, None, 5):
        y = place(x, mesh, source).redistribute(mesh, target.placements)
        assert_same(y, x, exact=True)
    assert_same(place(x, mesh, S1).redistribute(DeviceMesh(mesh.device_type, [2, 0]), [S0]), x)
    y = place(x, mesh, P)
    assert collectives(lambda: y.redistribute(mesh, [S1]))[1] == {"reduce_scatter_tensor": 1}


def compute(mesh):
    def program(x, w):
        y = x @ w
        y[1:].mul_(2)
        return y.view(-1), y.max(1).values, y.argmax()

    for placements in [(S1, S0), (S0, None), (P, Shard(1, period=2)), (R, S1)]:
        check_on(mesh, program, sample(2, 5), sample(5, 4), placements=placements)
    with_nan = torch.tensor([1, 2, float("nan"), 3])
    check_on(mesh, lambda x: (x.max(), x.argmax()), with_nan, placements=[S0], grad=False)


def train(mesh):
    plain, x = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4)).double(), sample(3, 4)
    plain = here(plain)
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    sharded = parallelize_module(copy.deepcopy(plain), mesh, plan)
    for model in (plain, sharded):
        model(x).square().sum().backward()
    assert_same([p.grad for p in sharded.parameters()], [p.grad for p in plain.parameters()])
    with torch.no_grad():
        assert_same([sharded(x), sharded(x)], [plain(x)] * 2)


def use_process_groups(mesh):
    total = torch.ones(())
    dist.all_reduce(total, group=mesh.get_group())
    assert total == 3
    assert DeviceMesh.from_group(mesh.get_group(), "cpu") == mesh
    theirs = dist.init_device_mesh("cpu", (3,))
    assert distribute_tensor(sample(4), theirs, [S0]).device_mesh == mesh


def job(device):
    torch.manual_seed(0)
    mesh = init_device_mesh(device, (3,))
    with pytest.raises(ShardingError, match="out of range"):
        distribute_tensor(sample(4), mesh, [S1])
    with using(device):
        for step in (redistribute, compute, train):
            step(mesh)
    if device == "cpu":
        use_process_groups(mesh)
    return funcol.native_funcol_enabled(), distribute_tensor(torch.arange(4), mesh, [S0])


@pytest.mark.parametrize("backend", ["native", "legacy"])
@pytest.mark.sampled(1)
def test_three_processes(on_ranks, backend, device):
    native, tensors = zip(*on_ranks(job, device, size=3, backend=backend), strict=True)
    assert native == (backend == "native",) * 3
    assert [x.to_local().tolist() for x in tensors] == [[0, 1], [2, 3], []]
