"""`ShardParameters`, the style that only places parameters."""

import copy
import io
from typing import NamedTuple

import pytest
import torch
from compiling import compilers
from oracle import S0, S1, P, R, assert_same, collectives, device_type, here, on_mesh, place
from torch import nn

import dtensor
from dtensor import DTensor, Replicate, Shard, ShardingError, init_device_mesh
from dtensor.parallel import ShardParameters, parallelize_module

CHANNELS = ShardParameters({"weight": S0, "bias": S0})
PLAN = {"[02]": CHANNELS, "3": ShardParameters({"weight": S1}, output_layouts=R)}


def convolutions():
    layers = (
        nn.Conv1d(2, 5, 3),
        nn.ReLU(),
        nn.Conv1d(5, 5, 2, groups=5),
        nn.Conv1d(5, 2, 3, bias=False),
    )
    return here(nn.Sequential(nn.Conv1d(2, 2, 1), nn.Sequential(*layers)).double())


def sharded(model, mesh):
    model = copy.deepcopy(model)
    parallelize_module(model[1], mesh, PLAN)
    return model


def signals():
    return here(torch.randn(2, 2, 9, dtype=torch.float64))


def step(model, x):
    model.zero_grad()
    y, forward = collectives(lambda: model(x))
    backward = collectives(lambda: y.backward(y.detach().cos()))[1]
    return [y, *(p.grad for p in model.parameters())], forward, backward


@pytest.mark.parametrize("ways", [2, 4])
def test_convolutions_take_one_all_reduce_each_way(ways):
    model, x = convolutions(), signals()
    expected = step(copy.deepcopy(model), x)[0]

    def rank(mesh):
        original = sharded(model, mesh)
        for each in (original, original, copy.deepcopy(original)):
            found, forward, backward = step(each, x)
            assert_same(found, expected)
            assert type(found[0]) is torch.Tensor
            assert forward == backward == {"all_reduce": 1}
        with torch.no_grad():
            captured = dtensor.capture(original)
            for shift in range(3):
                assert_same(captured(x + shift), model(x + shift))

    on_mesh(rank, (ways,))


def test_a_sharded_batch_stays_one():
    model, x = convolutions(), signals()
    expected = step(copy.deepcopy(model), x)[0]

    def rank(mesh):
        found, forward, _ = step(sharded(model, mesh["tp"]), place(x, mesh, [S0, R]))
        assert_same(found, expected)
        assert (found[0].placements, forward) == ((S0, R), {"all_reduce": 1})

    on_mesh(rank, (2, 2), ("dp", "tp"))


class Results(NamedTuple):
    scaled: torch.Tensor
    others: list


class Scaling(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.inner = nn.Parameter(torch.arange(4.0)), nn.Module()
        self.inner.scale = self.scale

    def forward(self, x):
        return Results(x * self.scale, [x, None, (x + self.inner.scale,)])


@pytest.mark.parametrize(("layout", "kind"), [(None, DTensor), (R, torch.Tensor), (S0, DTensor)])
def test_ties_and_nested_outputs(layout, kind):
    x = torch.randn(3, 4)

    def rank(mesh):
        style = ShardParameters({"inner.scale": S0}, output_layouts=layout)
        model = parallelize_module(Scaling(), mesh, style)
        assert model.scale is model.inner.scale
        assert_same(found := model(x), Scaling()(x))
        assert type(found.scaled) is type(found.others[2][0]) is kind
        assert found.others[0] is x

    on_mesh(rank)


def test_the_last_style_places_the_output():
    def rank(mesh):
        model = parallelize_module(
            Scaling(), mesh, ShardParameters({"scale": S0}, output_layouts=R)
        )
        parallelize_module(model, mesh, ShardParameters({}, output_layouts=S0))
        return model(torch.ones(3, 4)).scaled.placements

    assert on_mesh(rank)[0] == (S0,)


@compilers("aot_eager")
def test_compiled_and_pickled(on_ranks, compiler, backend):
    on_ranks(compiled_and_pickled, compiler, backend=backend)


def compiled_and_pickled(compiler):
    torch.manual_seed(0)
    model, x = convolutions(), signals()
    torch.save(sharded(model, init_device_mesh(device_type(), (2,))), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    outputs = [torch.compile(loaded, backend=compiler, fullgraph=True)(x), model(x)]
    sum(y.sin().sum() for y in outputs).backward()
    assert_same(*outputs)
    assert_same([p.grad for p in loaded.parameters()], [p.grad for p in model.parameters()])


def test_its_text_is_source():
    style = ShardParameters({"a.b": (Shard(0, unit=2), R), "c": S1}, output_layouts=R, group_size=2)
    names = {"Shard": Shard, "Replicate": Replicate, "ShardParameters": ShardParameters}
    assert vars(eval(repr(style), names)) == vars(style)


@pytest.mark.parametrize("placements", [[S0], {"scale": P}, {"scale": (S0, R)}, {0: S0}], ids=str)
def test_malformed_placements(placements):
    with pytest.raises(ShardingError, match="Give a dictionary from parameter names"):
        ShardParameters(placements)


@pytest.mark.parametrize(
    ("placements", "message"),
    [
        ({"scale": S0, "gain": S0}, "no parameter 'gain'.*scale, inner.scale"),
        ({"scale": S1}, "'scale'.*out of range"),
        ({"scale": Shard(0, unit=3)}, "'scale'.*must divide"),
        ({"scale": S0, "inner.scale": R}, "one tied parameter"),
    ],
)
def test_a_style_that_does_not_fit_leaves_the_model_unchanged(placements, message):
    def rank(mesh):
        with pytest.raises(ShardingError, match=message):
            parallelize_module(model := Scaling(), mesh, ShardParameters(placements))
        assert type(model.scale) is nn.Parameter

    on_mesh(rank)
