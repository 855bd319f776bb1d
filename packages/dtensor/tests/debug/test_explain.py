"""The bytes that `explain` reports, against those that reach the transports."""

import functools
from collections import defaultdict

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from explaining import NAMES, PLAN, WIDTH, Block, Model, opaque, sent, tokens
from torch import nn
from torch.utils.checkpoint import checkpoint

import dtensor
import funcol
from dtensor import DTensor, Replicate, Shard, distribute_tensor
from dtensor.debug import explain, pretended_mesh
from dtensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    fully_shard,
    parallelize_module,
)
from funcol._world.groups import Group

pytestmark = pytest.mark.timeout(200)


# Each of these lays out its tensors on `mesh`, and gives the function to explain.


def training(mesh, data_parallel=True, global_batch=True, recompute=False):
    model, batch = parallelize_module(Model(1), mesh["tp"], PLAN), tokens()
    if data_parallel:
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh["dp"])
    if global_batch:
        batch = distribute_tensor(batch, mesh["dp"], [Shard(0)])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        logits = checkpoint(model, batch, use_reentrant=False) if recompute else model(batch)
        loss = F.cross_entropy(logits.flatten(0, 1), batch.flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.item()

    return step


def sequence_parallel(mesh):
    plan = {
        "norm": SequenceParallel(),
        "up": ColwiseParallel(input_layouts=Shard(1)),
        "down": RowwiseParallel(output_layouts=Shard(1)),
    }
    block = parallelize_module(Block(), mesh["tp"], plan)
    x = distribute_tensor(torch.ones(2, 5, WIDTH, requires_grad=True), mesh["tp"], [Shard(1)])
    return lambda: block(x).full_tensor().sum().backward()


def operators(mesh):
    x = distribute_tensor(torch.rand(5, 7, requires_grad=True), mesh, [Shard(0), Shard(1)])
    even = torch.ones(2, 3)

    def run():
        x.redistribute(mesh, [Shard(1), Shard(0)]).softmax(1).sum().full_tensor().backward()
        torch.multinomial(opaque(x.detach()), 1)
        torch.poisson(x.detach())
        DTensor.from_local(even, mesh, [Shard(0), Replicate()], run_check=True)
        funcol.wait_tensor(funcol.all_reduce(even, "sum", (mesh, "dp")))

    return run


def hybrid(mesh):
    model = Model(1)
    model.unused = nn.Linear(5000, 1)  # One rank has it all, which is too much to pad.
    fully_shard(model, mesh=mesh, reshard_after_forward=True)
    return lambda: model(tokens()).sum().backward()


@pytest.fixture
def wire(monkeypatch):
    """By rank: each call that reaches a transport, which is below every mode and operator."""
    calls = defaultdict(list)
    kinds = {
        "all_gather": "all_gather_into_tensor",
        "reduce_scatter": "reduce_scatter_tensor",
        "all_to_all": "all_to_all_single",
    }

    def tapped(method, group, request, tensor, *out):
        name = request[0].__name__
        if not out or funcol.native_funcol_enabled():  # A legacy flight goes on to `start`.
            calls[group.world.rank].append((kinds.get(name, name), tensor.nbytes, group.ranks))
        return method(group, request, tensor, *out)

    for name in ("run", "start", "launch"):
        monkeypatch.setattr(
            Group,
            name,
            functools.partialmethod(lambda g, m, *a: tapped(m, g, *a), getattr(Group, name)),
        )
    monkeypatch.setitem(funcol._collectives._RUN, "native", lambda g, *a: g.run(*a))
    return calls


def slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("build", "backend"),
    [
        pytest.param(training, "native", id="training"),
        pytest.param(operators, "legacy", id="operators-legacy"),
        pytest.param(sequence_parallel, "legacy", id="sequence-legacy"),
        pytest.param(hybrid, "native", id="hybrid"),
        slow(training, "legacy", id="training-legacy"),
        slow(operators, "native", id="operators"),
        slow(functools.partial(training, global_batch=False), "native", id="own-batches"),
        pytest.param(functools.partial(training, data_parallel=False), "native", id="mixed"),
        slow(functools.partial(training, recompute=True), "native", id="recomputed"),
    ],
)
def test_predicted_bytes_are_those_of_a_real_run(build, backend, wire):
    def real():
        rank = funcol.get_rank()
        with funcol.use_backend(backend):
            mesh = dtensor.init_device_mesh("cpu", (2, 3), mesh_dim_names=NAMES)
            step = build(mesh)
            wire[rank].clear()
            step()
            passed, step = list(wire[rank]), build(mesh)
            return passed, explain(step)

    results = funcol.simulate(real, 6)
    assert len({sum(size for _, size, _ in passed) for passed, _ in results}) > 1  # Uneven.
    for passed, measured in results:
        assert not measured.is_predicted
        assert sent(measured) == passed
    for rank in (0, 5):
        passed, measured = results[rank]
        with pretended_mesh("cpu", (2, 3), rank, NAMES) as mesh, funcol.use_backend(backend):
            predicted = explain(build(mesh))
        assert predicted.is_predicted
        assert sent(predicted) == passed
        assert predicted.total_bytes == sum(size for _, size, _ in passed)
        causes = [
            [(c.mesh_dim, c.operator, c.module, c.stack[:-1]) for c in r.collectives]
            for r in (predicted, measured)
        ]
        assert causes[0] == causes[1]


def with_torch_distributed():
    mesh, x = dtensor.init_device_mesh("cpu", (2,)), torch.ones(4)

    def run():
        dist.all_reduce(x)
        dist.all_gather([torch.empty(4), torch.empty(4)], x)
        return funcol.wait_tensor(funcol.all_reduce(x[:3], "sum", mesh))

    report = explain(run)
    return sent(report), report.output.tolist()


@pytest.mark.exhaustive
def test_on_real_processes():
    calls = [("allreduce_", 16, (0, 1)), ("allgather_", 16, (0, 1)), ("all_reduce", 12, (0, 1))]
    assert funcol.spawn(with_torch_distributed, 2) == [(calls, [4.0] * 3)] * 2
