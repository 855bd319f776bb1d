"""What `ExpertParallel` refuses, on every rank."""

import copy

import pytest
import torch
import torch.nn.functional as F
from expert_layers import SETUPS, WIDTH, NormedExperts, call_of, layer_of, step, tracked
from oracle import assert_same, on_mesh
from torch import nn

import funcol
from dtensor import DTensor, Partial, Shard, ShardingError
from dtensor.parallel import ColwiseParallel, ExpertParallel, fully_shard, parallelize_module


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"experts": 0}, "Give each True, False or the name"),
        ({"hidden": None}, "Give each True, False or the name"),
        ({"experts": False}, "Pass hidden=True"),
        ({"hidden_splits": {}}, "Pass hidden=True"),
        ({"hidden": True, "hidden_splits": {"up": 1}}, "Give a Shard for each"),
        ({"input_layouts": Partial()}, r"Give Replicate\(\) or Shard\(0\)"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ShardingError, match=message):
        ExpertParallel(**options)


@pytest.mark.parametrize(
    ("key", "style", "message"),
    [
        ("2", ExpertParallel(experts="pp"), r"no dimension 'pp'. Name one of \('ep', 'tp'\)"),
        ("2", ExpertParallel(hidden="pp"), "no dimension 'pp'"),
        ("2", ExpertParallel(experts=True, hidden="ep"), "along one mesh dimension"),
        ("2", ExpertParallel(hidden=True, input_layouts=Shard(0)), "splits no experts"),
        ("2", ExpertParallel(hidden=True, hidden_splits={"w": Shard(1)}), r"one of \['up', 'down'"),
        ("2", ExpertParallel(hidden=True, hidden_splits={"up": Shard(0)}), "a dimension after"),
        ("2", ExpertParallel(hidden=True, hidden_splits={"up": Shard(4)}), "Cannot shard '2'"),
        ("1", ExpertParallel(), "this Linear has none. Name the module that holds"),
        ("", ExpertParallel(), "for one number of experts"),
    ],
    ids=str,
)
def test_a_style_that_does_not_fit_leaves_the_model_unchanged(key, style, message):
    def rank(mesh):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), NormedExperts(4), NormedExperts(3))
        with pytest.raises(ShardingError, match=message):
            parallelize_module(model, mesh["ep"], {"0": ColwiseParallel(), key: style})
        assert not any(isinstance(parameter, DTensor) for parameter in model.parameters())

    on_mesh(rank, (2, 1), ("ep", "tp"))


def test_meshes_that_do_not_fit():
    def rank(mesh):
        for style in (ExpertParallel(), ExpertParallel(hidden=True)):
            with pytest.raises(ShardingError, match="1-D mesh"):
                parallelize_module(layer_of("normed"), mesh, style)
        with pytest.raises(ShardingError, match="Call parallelize_module first"):
            parallelize_module(
                fully_shard(layer_of("normed"), mesh=mesh), mesh["ep"], ExpertParallel()
            )
        layer = parallelize_module(layer_of("normed"), mesh["ep"], ExpertParallel(hidden=True))
        with pytest.raises(ShardingError, match="already sharded along"):
            fully_shard(layer, mesh=mesh["ep"])

    on_mesh(rank, (2, 1), ("ep", "tp"))


def changed(change):
    """A layer whose forward is `change(layer, its usual forward, *arguments)`."""

    class Changed(NormedExperts):
        def forward(self, *args):
            return change(self, super().forward, *args)

    layer = Changed(4).double()
    layer.load_state_dict(layer_of("normed").state_dict())
    return layer


NO_SUM = "is not the weighted sum"
FAULTS = {
    "residual": (lambda _, f, x, ids, w: f(x, ids, w) + x, NO_SUM),
    "small bias": (lambda _, f, *args: f(*args) + 1e-6, NO_SUM),
    "normalized weights": (lambda _, f, x, ids, w: f(x, ids, w.softmax(1)), NO_SUM),
    "weighted inputs": (lambda _, f, x, ids, w: f(x * w[:, :1], ids, w * 0 + 1), NO_SUM),
    "activated sum": (lambda _, f, *args: f(*args).relu(), NO_SUM),
    "mixed tokens": (lambda _, f, x, ids, w: f(x - x.mean(0), ids, w), NO_SUM),
    "dropout": (lambda _, f, *args: F.dropout(f(*args), 0.01), "draws random numbers"),
    "counter": (lambda m, f, *args: (m.scale.add_(0), f(*args))[1], "writes to its buffer 'scale'"),
    "two slots": (lambda _, f, x, ids, w: f(x, ids.view(-1, 2), w), "fails on a token with one"),
    "reduction": (lambda m, f, *args: f(*args) * m.up.norm(), "uses 'up' in norm"),
    "arithmetic": (lambda m, f, *args: (m.up * 2, f(*args))[1], "uses 'up' in arithmetic"),
    "product": (lambda m, _, x, *args: torch.matmul(m.up, x.T), "uses 'up' in matmul"),
    "slice": (lambda m, *_: m.up[:2], "uses 'up' in the index"),
    "tuple": (lambda _, f, *args: (f(*args),), "one row for each token"),
}


@pytest.mark.parametrize("setup", ["replicated on 3", "sharded on 2"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_forward_that_cannot_be_split(fault, setup):
    (change, message), setup = FAULTS[fault], SETUPS[setup]
    layer = changed(change)
    call = call_of(layer)

    def rank(mesh):
        sharded = setup.shard(layer, mesh)
        for _ in range(2):
            with pytest.raises(ShardingError, match=message):
                sharded(*setup.place(call, mesh))
        assert isinstance(sharded.up, DTensor)

    setup.run(rank)


@pytest.mark.parametrize("fault", ["residual", "activated sum", "mixed tokens", "dropout"])
def test_a_hidden_split_takes_such_a_forward(fault):
    layer, setup = changed(FAULTS[fault][0]), SETUPS["hidden on 2"]
    call = call_of(layer, tokens=40)

    def seeded(module):
        torch.manual_seed(1)
        return step(module, tracked(call))

    expected = seeded(copy.deepcopy(layer))
    setup.run(lambda mesh: assert_same(seeded(setup.shard(layer, mesh)), expected))


def test_dropout_is_refused_once_it_draws():
    layer = changed(lambda m, f, *args: F.dropout(f(*args), m.rate, m.training))
    call, setup = call_of(layer), SETUPS["replicated on 2"]

    def rank(mesh):
        sharded = setup.shard(layer, mesh)
        for sharded.rate, is_training in ((0.5, False), (0, True)):
            sharded.train(is_training)(*call)
        sharded.rate = 0.5
        with pytest.raises(ShardingError, match="draws random numbers"):
            sharded(*call)

    setup.run(rank)


def test_a_stack_that_is_computed():
    layer, setup = layer_of("normed"), SETUPS["replicated on 2"]
    call = call_of(layer)

    def rank(mesh):
        sharded = setup.shard(layer, mesh)
        nn.utils.parametrize.register_parametrization(sharded, "down", nn.Tanh())
        with pytest.raises(ShardingError, match="'down' is no parameter"):
            sharded(*call)

    setup.run(rank)


def test_a_call_of_another_form():
    layer, setup = layer_of("normed"), SETUPS["replicated on 2"]
    x, ids, weights = call_of(layer)

    def rank(mesh):
        sharded = setup.shard(layer, mesh)
        for call in [(x,), (x[None], ids, weights), (x, ids.float(), weights), (x, ids[:, 0])]:
            with pytest.raises(ShardingError, match=r"got \(torch.float64.* takes \(tokens"):
                sharded(*call)
        with pytest.raises(ShardingError, match=r"Use torch\.autograd\.grad"):
            torch.func.grad(lambda x: sharded(x, ids, weights).sum())(x)

    setup.run(rank)


@pytest.mark.parametrize(
    "setup", ["replicated on 2", "sharded on 3", "sharded across", "sharded along and across"]
)
def test_bad_routing_raises_on_every_rank(setup):
    routed, by_counts, setup = (
        layer_of("mixtral grouped_mm"),
        layer_of("sorted grouped_mm"),
        SETUPS[setup],
    )
    x, ids, weights = call_of(routed)
    bad = [(routed, (x, ids.index_fill(0, torch.tensor(6), n), weights)) for n in (-1, 5)]
    for count in (-1, 8, torch.nan, 0.5):
        bad.append((by_counts, (x, torch.tensor([1, count, 2, 0]))))

    def rank(mesh):
        for layer, call in bad:
            with pytest.raises(IndexError, match="an expert that does not exist"):
                setup.shard(layer, mesh)(*setup.place(call, mesh))
        assert_same(setup.shard(routed, mesh)(*setup.place((x, ids, weights), mesh)), expected)

    expected = routed(x, ids, weights)
    setup.run(rank)


@pytest.mark.parametrize("differing", range(3))
def test_plain_arguments_that_differ_between_ranks(differing):
    layer, setup = layer_of("mixtral grouped_mm"), SETUPS["replicated on 2"]
    first, second = call_of(layer), call_of(layer)

    def rank(mesh):
        call = list(first)
        call[differing] = (first, second)[mesh.get_rank()][differing]
        with pytest.raises(funcol.CollectiveError, match="ExpertParallel"):
            assert setup.shard(layer, mesh)(*call).shape[1] == WIDTH

    setup.run(rank)
