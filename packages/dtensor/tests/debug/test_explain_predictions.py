"""`explain` on ranks that do not exist: what it can tell, and that it changes nothing."""

import copy
import math
import threading

import pytest
import torch
from explaining import (
    NAMES,
    PLAN,
    WIDTH,
    Model,
    absent_mesh,
    meta_model,
    sent,
    tokens,
)
from torch import nn
from torch._subclasses import FakeTensorMode

import dtensor
import funcol
from dtensor import DeviceMesh, DTensor, Shard, ShardingError, distribute_tensor
from dtensor.debug import explain, pretended_mesh
from dtensor.parallel import (
    fully_shard,
    parallelize_module,
)

pytestmark = pytest.mark.timeout(200)


@pytest.mark.parametrize(
    "where",
    [torch.device("cpu"), torch.device("meta"), FakeTensorMode()],
    ids=["real", "meta", "fake"],
)
def test_a_mesh_that_does_not_exist(where):
    mesh, batch = absent_mesh(8, 8), tokens()
    with where:
        model = parallelize_module(Model(1), mesh["tp"], PLAN)
        fully_shard(model, mesh=mesh["dp"])
        alike = torch.zeros(3, 5, dtype=torch.long)
        inside = explain(model, alike, scale=2.0)
    report = explain(model, tokens=batch)
    assert sent(report) == sent(inside)
    assert [(c.mesh_dim, len(c.ranks)) for c in report.collectives] == [("dp", 8)] + [("tp", 8)] * 3
    assert report.collectives[-1].bytes == 3 * 5 * WIDTH * 4
    assert len(report.parameter_bytes_by_rank) == 64
    assert not funcol.is_initialized()


def test_a_function_may_make_the_mesh_and_shard_the_model():
    model = Model(1)

    def run():
        fully_shard(model, mesh=dtensor.init_device_mesh("cpu", (512,)))
        return model(tokens())

    assert [len(c.ranks) for c in explain(run).collectives] == [512]
    assert (type(model), type(model.embed.weight)) == (Model, nn.Parameter)


def test_a_mesh_of_gpus_needs_none():
    def kinds(device_type):
        mesh = DeviceMesh(device_type, [[0, 1], [2, 3]], mesh_dim_names=NAMES)
        model = fully_shard(meta_model(mesh, depth=1), mesh=mesh["dp"])
        report = explain(lambda batch: model(batch).sum().backward(), tokens().to("meta"))
        return [(c.kind, c.bytes) for c in report.collectives if not c.upkeep]

    assert kinds("cuda") == kinds("cpu") != []
    with pretended_mesh("xla", (2,)) as mesh, pytest.raises(ShardingError, match="no 'xla' device"):
        explain(lambda: mesh)


def test_without_ranks_collectives_still_raise_outside_explain():
    x = distribute_tensor(torch.ones(4), absent_mesh(2), [Shard(0)])
    with pytest.raises(funcol.NotInitializedError, match="no process group"):
        x.full_tensor()
    with pytest.raises(funcol.NotInitializedError, match=r"DeviceMesh\(\).*explain"):
        dtensor.init_device_mesh("cpu", (2,))
    with torch.device("meta"):
        assert dtensor.init_device_mesh("cpu", (8, 8)).size() == 64


def test_a_thread_that_made_no_mesh_is_no_rank():
    mesh, errors = absent_mesh(2), []

    def ask():
        with pytest.raises(funcol.NotInitializedError) as caught:
            mesh.get_rank()
        errors.append(caught.value)

    thread = threading.Thread(target=ask)
    thread.start()
    thread.join()
    assert errors


@pytest.mark.parametrize("fails", [False, True])
def test_a_prediction_changes_nothing(fails):
    model = parallelize_module(Model(1), absent_mesh(3), PLAN)
    model.register_buffer("calls", torch.zeros(2))
    optimizer, before = (
        torch.optim.AdamW(model.parameters()),
        dict(model.state_dict(keep_vars=True)),
    )
    values, generator = copy.deepcopy(before), torch.get_rng_state()

    def step():
        model.calls += 1
        model.cache = model(tokens())
        model.cache.sum().backward()
        optimizer.step()
        assert len(optimizer.state) == len(list(model.parameters()))
        if fails:
            raise KeyError

    if fails:
        with pytest.raises(KeyError):
            explain(step)
    else:
        explain(step)
    after = model.state_dict(keep_vars=True)
    assert all(after[name] is tensor and tensor.grad is None for name, tensor in before.items())
    for name, tensor in after.items():
        pair = [t.to_local() if isinstance(t, DTensor) else t for t in (tensor, values[name])]
        assert torch.equal(*pair)
    assert not optimizer.state
    assert not hasattr(model, "cache")
    assert optimizer.param_groups[0]["params"][0] is model.embed.weight
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_real_run_has_its_effects():
    layer, x = nn.Linear(3, 2), torch.ones(3)
    (report,) = funcol.simulate(explain, 1, args=[lambda: layer(x).sum().backward() or "done"])
    assert (report.output, report.collectives, report.parameter_bytes) == ("done", (), 32)
    assert torch.equal(layer.bias.grad, torch.ones(2))


def test_what_fake_tensors_cannot_tell():
    x = distribute_tensor(torch.empty(4, device="meta"), absent_mesh(2), [Shard(0)])
    report = explain(lambda: x.sum().item())
    assert math.isnan(report.output)
    assert "test_explain_predictions.py" in report.notes[0]
    for needs_values in (lambda: bool(x.sum() > 0), lambda: x[x > 0]):
        with pytest.raises(ShardingError, match=r"_predictions\.py:\d+ needs values.*simulate"):
            explain(needs_values)
    with pytest.raises(ShardingError, match="needs a function or a module"):
        explain(x)


def test_a_model_out_of_reach_is_refused_and_unchanged():
    models = iter([model := meta_model(absent_mesh(2), depth=1)])
    with pytest.raises(ShardingError, match=r"no fake stand-in.*as an argument"):
        explain(lambda batch: next(models)(batch).sum().backward(), tokens().to("meta"))
    assert all(parameter.grad is None for parameter in model.parameters())
