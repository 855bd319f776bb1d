"""`explain`: its bytes against those that reach the transports, its causes, and its reports."""

import copy
import functools
import html.parser
import inspect
import json
import math
import threading
from collections import defaultdict

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import dtensor
import funcol
from dtensor import DeviceMesh, DTensor, Replicate, Shard, ShardingError, distribute_tensor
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

NAMES = ("dp", "tp")
VOCABULARY, WIDTH, HIDDEN = 11, 6, 7


@torch.library.custom_op("explain_test::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x * 2


opaque.register_fake(torch.empty_like)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        hidden = self.up(self.norm(x))
        hidden = F.dropout(hidden, 0.1)
        return x + self.down(hidden)


class Model(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens, scale=1.0):
        return self.head(self.blocks(self.embed(tokens))) * scale


PLAN = {
    "embed": RowwiseParallel(),
    "blocks.*.up": ColwiseParallel(),
    "blocks.*.down": RowwiseParallel(),
    "head": ColwiseParallel(),
}


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)


def absent_mesh(*shape):
    grid = torch.arange(math.prod(shape)).view(shape)
    return DeviceMesh("cpu", grid, mesh_dim_names=NAMES[-len(shape) :])


def tokens(batch=3):
    return torch.arange(batch * 5).view(batch, 5) % VOCABULARY


def meta_model(mesh, depth=2):
    with torch.device("meta"):
        return parallelize_module(Model(depth), mesh["tp"], PLAN)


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
    model.unused = nn.Linear(3, 3)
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

    def tapped(method, group, request, tensor):
        name = request[0].__name__
        calls[group.world.rank].append((kinds.get(name, name), tensor.nbytes, group.ranks))
        return method(group, request, tensor)

    for name in ("run", "start"):
        monkeypatch.setattr(
            Group,
            name,
            functools.partialmethod(lambda g, m, *a: tapped(m, g, *a), getattr(Group, name)),
        )
    monkeypatch.setitem(funcol._collectives._RUN, "native", lambda g, *a: g.run(*a))
    return calls


def sent(report):
    return [(c.kind, c.bytes, c.ranks) for c in report.collectives]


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
        slow(functools.partial(training, data_parallel=False), "native", id="no-fully-shard"),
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


def test_each_collective_has_its_cause():
    model = meta_model(absent_mesh(2, 3), depth=1)
    report = explain(lambda batch: model(batch).full_tensor().sum().backward(), tokens())
    here, up = (
        line_of(test_each_collective_has_its_cause, "explain("),
        line_of(Block.forward, "self.up"),
    )
    outer, down = line_of(Model.forward, "return"), line_of(Block.forward, "self.down")
    assert [(c.phase, c.kind, c.operator, c.module, c.line) for c in report.collectives] == [
        ("forward", "all_reduce", "embedding (RowwiseParallel)", "embed", outer),
        ("forward", "broadcast", "aten.bernoulli_.float", "blocks.0", up + 1),
        ("forward", "all_reduce", "linear (RowwiseParallel)", "blocks.0.down", down),
        ("forward", "all_gather_into_tensor", "full_tensor", None, here),
        ("backward", "all_reduce", "linear (ColwiseParallel)", "head", outer),
        ("backward", "all_reduce", "linear (ColwiseParallel)", "blocks.0.up", up),
    ]
    places = {(c.file, c.mesh_dim, c.mesh_dims, c.ranks) for c in report.collectives}
    assert places == {(__file__, "tp", (1,), (0, 1, 2))}
    assert [c.upkeep for c in report.collectives if c.upkeep] == ["generator state"]


def test_fully_shard_is_charged_to_its_unit():
    mesh = absent_mesh(4)
    with torch.device("meta"):
        model = Model(1)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    report = explain(lambda: model(tokens()).sum().backward())
    assert [(c.phase, c.kind, c.operator, c.module) for c in report.collectives] == [
        ("forward", "all_gather_into_tensor", "fully_shard", ""),
        ("forward", "all_gather_into_tensor", "fully_shard", "blocks.0"),
        ("backward", "all_gather_into_tensor", "fully_shard", "blocks.0"),
        ("backward", "reduce_scatter_tensor", "fully_shard", "blocks.0"),
        ("backward", "reduce_scatter_tensor", "fully_shard", ""),
    ]


def test_only_last_resorts_are_marked():
    x = distribute_tensor(torch.empty(8, 4, device="meta"), absent_mesh(2, 2), [Shard(0), Shard(1)])
    report = explain(lambda: (opaque(x), x.full_tensor(), x.softmax(0)))
    marked = [(c.operator, c.kind) for c in report.collectives if c.is_last_resort]
    assert marked == [("explain_test.opaque.default", "all_gather_into_tensor")] * 2
    assert {c.mesh_dim for c in report.collectives[:2]} == {"dp", "tp"}
    assert len(report.collectives) > 4
    assert "explain_test.opaque.default LAST RESORT" in str(report)


def test_parameter_bytes_are_what_each_rank_holds():
    def build(mesh):
        model = parallelize_module(Model(1), mesh["tp"], PLAN)
        fully_shard(model.blocks[0], mesh=mesh["dp"])
        return model

    def held():
        model = build(dtensor.init_device_mesh("cpu", (2, 3), mesh_dim_names=NAMES))
        return sum(p.to_local().nbytes for p in model.parameters())

    expected, model, bystander = funcol.simulate(held, 6), build(absent_mesh(2, 3)), Model()
    report = explain(lambda: (model(tokens()), bystander))
    assert list(report.parameter_bytes_by_rank.values()) == expected
    assert report.parameter_bytes == expected[0] > expected[5]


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
    assert "test_explain.py" in report.notes[0]
    for needs_values in (lambda: bool(x.sum() > 0), lambda: x[x > 0]):
        with pytest.raises(ShardingError, match=r"test_explain\.py:\d+ needs values.*simulate"):
            explain(needs_values)
    with pytest.raises(ShardingError, match="needs a function or a module"):
        explain(x)


def test_a_model_out_of_reach_is_refused_and_unchanged():
    models = iter([model := meta_model(absent_mesh(2), depth=1)])
    with pytest.raises(ShardingError, match=r"no fake stand-in.*as an argument"):
        explain(lambda batch: next(models)(batch).sum().backward(), tokens().to("meta"))
    assert all(parameter.grad is None for parameter in model.parameters())


def test_repeats_are_folded_and_data_is_plain():
    report = explain(meta_model(absent_mesh(3), depth=4), tokens())
    (row,) = [line for line in str(report).splitlines() if "down" in line]
    assert row.split()[:8] == ["forward", "all_reduce", "tp", "4", "1.4", "KiB", "360", "B"]
    assert "blocks.*.down" in row
    assert "2 more rows" in report.table(max_rows=1)
    data = report.to_dict()
    assert json.loads(json.dumps(data)) == data
    assert [c["bytes"] for c in data["collectives"]] == [c.bytes for c in report.collectives]


def test_names_stay_text():
    name, dim = '<script>alert("&")</script>\x1b[2J\nx', "<img src=x>\r"
    model = nn.Sequential()
    model.add_module(name, nn.Linear(4, 4, device="meta"))
    mesh = DeviceMesh("cpu", [0, 1], mesh_dim_names=(dim,))
    parallelize_module(model[0], mesh, RowwiseParallel(input_layouts=Replicate()))
    report = explain(model, torch.ones(4))
    assert (report.collectives[0].module, report.collectives[0].mesh_dim) == (name, dim)
    assert all(line.isprintable() for line in str(report).split("\n"))
    assert len(str(report).split("\n")) == 9
    tags, texts, parser = set(), [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(report._repr_html_())
    assert tags == {"div", "p", "table", "thead", "tbody", "tr", "th", "td"}
    assert r'<script>alert("&")</script>\x1b[2J\nx' in texts
