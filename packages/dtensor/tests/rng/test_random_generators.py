"""Whose generator counts and when it advances: sub-meshes, idle ranks, traces, real processes."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from drawing import (
    FILLS,
    SAMPLES,
    SEQUENTIAL,
    compare,
    default_generator,
    probabilities,
)
from oracle import (
    S0,
    R,
    assert_same,
    collectives,
    device_type,
    on_every_device,
    on_mesh,
    place,
)
from torch import nn

import dtensor
import funcol
from dtensor import DeviceMesh, DTensor, init_device_mesh
from proxy_trace import make_fx


def test_sub_meshes_follow_their_own_first_rank():
    def rank(mesh):
        torch.manual_seed(funcol.get_rank())
        return dtensor.rand(5, device_mesh=mesh["tp"], placements=[S0]).full_tensor()

    for whole, seed in zip(on_mesh(rank, (2, 2), ("dp", "tp")), (0, 0, 2, 2), strict=True):
        assert torch.equal(whole, torch.rand(5, generator=torch.manual_seed(seed)))


@on_every_device
def test_a_rank_outside_the_mesh_keeps_in_step():
    x = probabilities(4, 6)

    def program(x):
        torch.manual_seed(2)
        results = [fn(x) for fn in (torch.randn_like, torch.bernoulli, *SAMPLES.values())]
        return [*results, F.dropout(x), torch.normal(x, x)], default_generator().get_state()

    def rank():
        results, state = program(place(x, DeviceMesh(device_type(), [2, 0]), S0))
        expected, expected_state = program(x)
        assert_same(results, expected, exact=True)
        assert torch.equal(state, expected_state)

    funcol.simulate(rank, 3)


def test_tensors_without_values_exchange_nothing():
    def rank(mesh):
        torch.manual_seed(funcol.get_rank())
        before = torch.get_rng_state()
        if funcol.get_rank() == 1:
            with torch.device("meta"):
                x = dtensor.randn(2**20, 2**20, device_mesh=mesh, placements=[S0])
            assert F.dropout(x).to_local().is_meta
            with torch._subclasses.FakeTensorMode():
                x = DTensor.from_local(torch.empty(2, 3), mesh, [S0])
                assert torch.bernoulli(x.uniform_()).to_local().shape == (2, 3)
                with dtensor.counter_based_rng():
                    assert x.normal_().to_local().shape == (2, 3)
        assert torch.equal(torch.get_rng_state(), before)

    on_mesh(rank)


@pytest.mark.parametrize("context", [contextlib.nullcontext, dtensor.counter_based_rng])
def test_a_trace_draws_again(context):
    def rank(mesh):
        def program(local):
            return F.dropout(DTensor.from_local(local, mesh, [S0])).to_local()

        with context():
            graph, results = make_fx(program)(torch.ones(4, 6)), []
            for fn in (graph, program):
                torch.manual_seed(5)
                results.append([fn(torch.ones(4, 6)).tolist() for _ in range(2)])
        assert results[0] == results[1]
        assert results[0][0] != results[0][1]

    on_mesh(rank)


def job():
    torch.manual_seed(0)
    mesh, x = init_device_mesh("cpu", (2,)), probabilities(5, 6)
    model = nn.Sequential(nn.Linear(6, 4), nn.Dropout())
    for backend in ("native", "legacy"):
        with funcol.use_backend(backend):
            for fn in (FILLS["normal_"], torch.bernoulli, F.dropout):
                for where in (R, S0):
                    compare(mesh, fn, x, where)
                placed = place(x, mesh, S0)
                assert collectives(lambda fn=fn, placed=placed: fn(placed))[1] == {}
            compare(mesh, SEQUENTIAL["poisson"], x, R, own_generator=True)
    torch.manual_seed(funcol.get_rank())
    return dtensor.distribute_module(copy.deepcopy(model), mesh)(x).to_local().detach(), model, x


def test_real_processes_with_different_seeds(on_ranks):
    (first, model, x), (second, _, _) = on_ranks(job)
    torch.manual_seed(0)
    assert torch.equal(first, model(x))
    assert torch.equal(second, first)
