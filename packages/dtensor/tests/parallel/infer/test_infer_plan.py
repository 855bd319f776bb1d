"""`infer_plan` on modules whose names and classes tell nothing."""

import copy
import functools
import pickle
import re
import types

import pytest
import torch
import torch.nn.functional as F
from inferring import Net, X, attend, heads, sharded_run, texts
from oracle import on_mesh
from torch import nn

import dtensor.parallel
from dtensor import DTensor, Replicate, ShardingError
from dtensor.parallel import ColwiseParallel, RowwiseParallel, infer_plan, parallelize_module


def by_hand(q, k, v):
    weights = torch.einsum("bhld,bhmd->bhlm", q, k).softmax(-1)
    return (F.dropout(weights, 0.2) @ v).transpose(1, 2).flatten(2)


def llama_block(x, up, out, k, down, q, gate, v):
    normed = F.rms_norm(x, [12])
    x = x + out(attend(heads(q(normed)), heads(k(normed)), heads(v(normed))))
    normed = F.rms_norm(x, [12])
    return x + down(F.silu(gate(normed)) * up(normed))


def nameless_llama():
    sizes = [(12, 20), (36, 12), (12, 12), (20, 12), (12, 36), (12, 20), (12, 12)]
    blocks = [Net(llama_block, *sizes) for _ in range(2)]
    return nn.Sequential(nn.Embedding(61, 12), *blocks, nn.Linear(12, 61))


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_llama_with_meaningless_names(ranks):
    model, tokens = nameless_llama(), torch.randint(61, (2, 7))
    plan = infer_plan(model, ranks, (tokens[:1, :3],))
    counts, share = sharded_run(model, plan, tokens, ranks, lambda own: own[1:3])
    assert counts == [{"all_reduce": 2}] * 2
    assert share > 0.98
    assert texts(plan).items() >= {"0": "Row()", "1.e": "Col(unit=12)", "3": "Col()"}.items()


def gated(x, up, down):
    gate, value = up(x).chunk(2, -1)
    return down(gate.sigmoid() * value)


def side_by_side(x, both, out):
    qkv, hidden = both(x).split([36, 10], -1)
    return out(torch.cat([attend(*map(heads, qkv.chunk(3, -1))), hidden.relu()], -1))


def modulated(x, modulation, up, down):
    scale, gate = modulation(x.mean(1, keepdim=True)).chunk(2, -1)
    return x + gate * down(up(x * scale).relu())


def with_residuals(x, first, up, down, last):
    x = first(x)
    return last(x + down(up(x).relu()))


CASES = {
    "fused heads": (
        lambda x, a, b: b(attend(*map(heads, a(x).split([24, 12, 12], -1)))),
        [(12, 48), (24, 12)],
        {"a": "Col(unit=(8, 4, 4), period=(24, 12, 12))", "b": "Row(unit=8)"},
    ),
    "fused by role": (
        lambda x, a, b: b(by_hand(*a(x).view(2, 5, 3, 3, 4).permute(2, 0, 3, 1, 4))),
        [(12, 36), (12, 12)],
        {"a": "Col(unit=4, period=12)", "b": "Row(unit=4)"},
    ),
    "fused by head": (
        lambda x, a, b: b(by_hand(*heads(a(x), 12).chunk(3, -1))),
        [(12, 36), (12, 12)],
        {"a": "Col(unit=12)", "b": "Row(unit=4)"},
    ),
    "one key head": (
        lambda x, *m: m[3](attend(*(heads(layer(x)) for layer in m[:3]))),
        [(12, 24), (12, 4), (12, 4), (24, 12)],
        {"a": "Col(unit=4)", "d": "Row(unit=4)"},
    ),
    "only values": (
        lambda x, a, b: b(by_hand(heads(x), heads(x), heads(a(x)))),
        [(12, 12), (12, 12)],
        {"a": "Col(unit=4)", "b": "Row(unit=4)"},
    ),
    "gate and value": (gated, [(12, 22), (11, 12)], {"a": "Col(period=11)", "b": "Row()"}),
    "attention beside an MLP": (
        side_by_side,
        [(12, 46), (22, 12)],
        {
            "a": "Col(unit=(4, 4, 4, 1), period=(12, 12, 12, 10))",
            "b": "Row(unit=(4, 1), period=(12, 10))",
        },
    ),
    "a plain tensor of the same dtype": (
        lambda x, a, b: b((h := a(x)) * h.new_ones(20).cumsum(0)),
        [(12, 20), (20, 12)],
        {"a": "Col()", "b": "Row()"},
    ),
    "called twice": (
        lambda x, a, b: b(a(b(a(x).relu())).relu()),
        [(12, 20), (20, 12)],
        {"a": "Col()", "b": "Row()"},
    ),
    "a residual stream": (
        with_residuals,
        [(12, 8), (8, 20), (20, 8), (8, 3)],
        {"b": "Col()", "c": "Row()"},
    ),
    "modulation": (modulated, [(12, 24), (12, 20), (20, 12)], {"b": "Col()", "c": "Row()"}),
    "an adapter": (
        lambda x, a, b, c, d: d((a(x) + c(b(x))).relu()),
        [(12, 40), (12, 2), (2, 40), (40, 12)],
        {"a": "Col()", "c": "Col()", "d": "Row()"},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_units_periods_and_pairs(case):
    function, sizes, expected = CASES[case]
    model = Net(function, *sizes)
    plan = infer_plan(model, 3, (X,))
    assert texts(plan) == expected
    counts, _ = sharded_run(model, plan, X)
    assert counts == [{"all_reduce": 2 if case == "called twice" else 1}]


@pytest.mark.parametrize(
    ("function", "name", "reason"),
    [
        (lambda x, a, b: b(F.layer_norm(a(x), [12])), "a", "native_layer_norm in the model needs"),
        (lambda x, a, b: b(a(x).softmax(-1)), "a", "_softmax"),
        (lambda x, a, b: b(a(x).flip(-1)), "a", "flip"),
        (lambda x, a, b: b(torch.zeros(2, 5, 12).add_(a(x))), "a", "add_ .* would communicate"),
        (lambda x, a, b: a(x), "a", "no linear layer follows"),
        (lambda x, a, b: a(x), "b", "does not use it"),
        (lambda x, a, b: a(x) + b.weight.sum(), "b", "read outside"),
        (lambda x, a, b: b(a(x)) @ b.weight, "a", "b, has a weight that is also read outside"),
        (lambda x, a, b: a(a(x).relu()), "a", "need different splits"),
    ],
)
def test_it_says_why_a_weight_is_whole(function, name, reason):
    plan = infer_plan(Net(function, (12, 12), (12, 12)), 2, X)
    assert not plan
    assert list(plan.left_whole) == ["a.weight", "b.weight"]
    assert re.search(f"# +{name}.weight: .*{reason}", str(plan))


def test_a_stock_transformer_layer_without_gradients():
    model = nn.TransformerEncoderLayer(12, 3, 20, batch_first=True).eval().requires_grad_(False)
    with torch.inference_mode():
        plan = infer_plan(model, 2, (X,))
    heads = "Shard(dim=0, unit=4, period=12)"
    assert texts(plan) == {
        "self_attn": f"ShardParameters({{'in_proj_weight': {heads}, 'in_proj_bias': {heads}}}, "
        "output_layouts=Replicate())",
        "self_attn.out_proj": "ShardParameters({'weight': Shard(dim=1, unit=4)})",
        "linear1": "Col()",
        "linear2": "Row()",
    }
    assert not plan.left_whole


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.kinds = (nn.Embedding(n, 8) for n in (90, 90, 10))
        self.scores = nn.Linear(8, 90, bias=False)
        self.scores.weight = self.words.weight

    def forward(self, tokens):
        x = self.words(tokens) + self.places((tokens > 0).cumsum(1)) + self.kinds(tokens % 10)
        return self.scores(x)


def test_only_a_long_table_of_tokens_is_a_vocabulary():
    model, tokens = Tables(), torch.randint(90, (2, 7))
    plan = infer_plan(model, 3, (tokens,))
    assert texts(plan) == {"words": "Row()", "scores": "Col()"}
    assert "not chosen by tokens" in plan.left_whole["places.weight"]
    assert "too few rows" in plan.left_whole["kinds.weight"]
    assert sharded_run(model, plan, tokens)[0] == [{"all_reduce": 1}]


class Remembering(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(12, 20), nn.Linear(20, 12))
        self.scale, self.seen = torch.ones(12), []
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.last = x.mul_(self.scale)
        self.seen.append(x)
        return super().forward(x)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_model_and_the_example_stay_as_they_were(device):
    with torch.device(device):
        model, x = Remembering(), torch.ones(2, 12)
    before, state = [dict(vars(module)) for module in model.modules()], torch.get_rng_state()
    tensors = [*model.parameters(), *model.buffers()]
    assert texts(infer_plan(model, 2, (), {"x": x})) == {"0": "Col()", "1": "Row()"}
    for module, attributes in zip(model.modules(), before, strict=True):
        assert {k: id(v) for k, v in vars(module).items()} == {
            k: id(v) for k, v in attributes.items()
        }
    assert list(map(id, [*model.parameters(), *model.buffers()])) == list(map(id, tensors))
    assert (model.seen, model.calls._version, x._version) == ([], 0, 0)
    assert torch.equal(torch.get_rng_state(), state)


class Holding(nn.Module):
    def __init__(self, held, read):
        super().__init__()
        self.up, self.down, self.held, self.read = nn.Linear(8, 16), nn.Linear(16, 8), held, read

    def forward(self, x):
        return self.down(self.up(x).relu()) + self.read(self.held)


@pytest.mark.parametrize(
    ("device", "hold", "read"),
    [
        ("meta", lambda x: (1, (x, x)), lambda held: held[1][0]),
        ("meta", lambda x: functools.partial(torch.neg, input=x), lambda held: held()),
        ("meta", lambda x: x.mul, lambda held: held(2)),
        ("cpu", lambda x: nn.Parameter(x.diag().to_sparse()), lambda held: 0),
    ],
    ids=["tuple", "partial", "method", "sparse parameter"],
)
def test_a_model_may_hold_a_tensor_in_any_way(device, hold, read):
    with torch.device(device):
        model = Holding(held := hold(torch.ones(8)), read)
    assert list(infer_plan(model, 2, (torch.ones(3, 8),))) == ["up", "down"]
    assert model.held is held


def test_an_object_among_the_arguments_is_copied():
    def appending(state, a, b):
        state.seen.append(b(a(state.seen[0])))

    state = types.SimpleNamespace(seen=[X * torch.ones(12, requires_grad=True)])
    assert len(infer_plan(Net(appending, (12, 20), (20, 12)), 2, (state,))) == 2
    assert len(state.seen) == 1


def test_a_branch_on_positions_is_followed():
    def by_length(x, a, b, c):
        return (b if torch.arange(x.size(1))[None].max() + 1 > 3 else c)(a(x).relu())

    def after_a_write(x, a, b, c):
        positions = torch.arange(5.0)
        positions[:2].add_(c(x).sum())
        return b(a(x)) if positions.max() > 3 else x

    model = Net(by_length, (12, 20), (20, 12), (20, 12))
    assert list(infer_plan(model, 2, X)) == ["a", "b"]
    assert list(infer_plan(model, 2, X[:, :3])) == ["a", "c"]
    plan = infer_plan(Net(after_a_write, (12, 20), (20, 12), (12, 2)), 2, X)
    assert not plan
    assert "depends on values" in plan.left_whole["a.weight"]


def test_a_plan_prints_as_python():
    model, tokens = nameless_llama(), torch.randint(61, (2, 7))
    model = nn.Sequential(model[0], model[1:3], model[3])
    plan = infer_plan(model, 2, (tokens,))
    pasted = eval(str(plan), vars(dtensor.parallel))
    assert texts(pasted)["1.*.b"] == "Row(unit=12)"
    assert sharded_run(model, pasted, tokens, 2) == sharded_run(model, plan, tokens, 2)


def test_editing():
    blocks = nn.Sequential(*(Net(gated, (12, 22), (11, 12)) for _ in range(3)))
    plan = infer_plan(blocks, 2, (X,))
    assert (
        str(plan) == "{\n    '*.a': ColwiseParallel(period=11),\n    '*.b': RowwiseParallel(),\n}"
    )
    assert texts(pickle.loads(pickle.dumps(plan))) == texts(copy.deepcopy(plan)) == texts(plan)
    assert isinstance(plan["*.b"], RowwiseParallel)
    plan["*.a"] = ColwiseParallel(output_layouts=Replicate())
    del plan["*.b"], plan["1.a"]
    assert texts(plan) == dict.fromkeys(["0.a", "2.a"], "Col(output_layouts=Replicate())")
    assert "*" not in str(plan)
    assert sharded_run(blocks, plan, X)[0] == [{"all_gather_into_tensor": 2}]
    with pytest.raises(KeyError):
        del plan["*.b"]


def test_on_a_grid_the_plan_is_for_one_dimension():
    def rank(mesh):
        model = Net(gated, (12, 22), (11, 12))
        plan = infer_plan(model, mesh, (X,))
        assert isinstance(parallelize_module(model, mesh["tp"], plan).a.weight, DTensor)
        with pytest.raises(ShardingError, match=r"'a\.weight' is sharded already"):
            infer_plan(model, mesh, (X,))
        return texts(plan)

    assert on_mesh(rank, (2, 2), ("tp", "dp")) == [{"a": "Col(period=11)", "b": "Row()"}] * 4


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((F.relu, 2, (X,)), "needs an nn.Module"),
        ((nn.Linear(12, 2), 0, (X,)), "1 or more ranks"),
        ((nn.Linear(12, 2), 2, {"input": X}), "Give a tuple and a dictionary"),
        ((nn.LazyLinear(2), 2, (X,)), "no shape yet"),
        ((nn.Linear(11, 2), 2, (X,)), "If the example arguments are right"),
    ],
)
def test_bad_input(arguments, cause):
    with pytest.raises(ShardingError, match=cause):
        infer_plan(*arguments)
