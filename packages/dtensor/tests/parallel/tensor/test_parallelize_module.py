"""Sharded modules give the outputs and gradients of the modules that they were made from."""

import copy

import pytest
import torch
import torch.nn.functional as F
from oracle import S0, S1, P, R, assert_same, collectives, on_mesh, part, place, sample
from torch import nn

import dtensor
from dtensor import DTensor, Shard
from dtensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

MLP_PLAN = {"0": ColwiseParallel(), "2": RowwiseParallel()}


class Conv1D(nn.Module):
    """Like the layer of GPT-2: linear, with the weight stored transposed."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs))
        self.bias = nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        return torch.addmm(self.bias, x.view(-1, x.size(-1)), self.weight).view(*x.shape[:-1], -1)


class Attention(nn.Module):
    """Heads of size 2, from one fused projection."""

    def __init__(self, heads, key_heads):
        super().__init__()
        self.counts = [heads, key_heads, key_heads]
        self.fused, self.out = nn.Linear(4, 2 * sum(self.counts)), nn.Linear(2 * heads, 4)

    def forward(self, x):
        parts = self.fused(x).split([2 * count for count in self.counts], -1)
        q, k, v = (
            part.unflatten(-1, (count, 2)).transpose(1, 2)
            for part, count in zip(parts, self.counts, strict=True)
        )
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.out(y.transpose(1, 2).flatten(2))


class HandDivided(nn.Module):
    """Heads of size 2, of which the user tells each rank how many it has."""

    def __init__(self, heads):
        super().__init__()
        self.heads, self.up, self.down = heads, nn.Linear(4, 2 * heads), nn.Linear(2 * heads, 4)

    def forward(self, x):
        y = self.up(x)
        assert type(y) is torch.Tensor
        return self.down(y.view(len(x), self.heads, 2).softmax(-1).flatten(1))


def mlp(hidden=5, layer=nn.Linear):
    return nn.Sequential(layer(4, hidden), nn.Tanh(), layer(hidden, 4)).double()


def results(model, x):
    """The output in each mode, twice for the caches' sake, and then all gradients."""
    found = []
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            found += [model(x), model(x)]
    x = x.detach().requires_grad_(x.is_floating_point())
    y = model(x)
    (y * y).sum().backward()
    return [*found, y, x.grad, *(parameter.grad for parameter in model.parameters())]


def compare(model, plan, x, ways=2, then=lambda model, mesh: None):
    expected = results(copy.deepcopy(model), x)

    def rank(mesh):
        sharded = parallelize_module(copy.deepcopy(model), mesh, plan)
        sharded = then(sharded, mesh) or sharded
        with dtensor.strict():
            assert_same(results(sharded, x), expected)
        return sharded

    return on_mesh(rank, (ways,))[0]


@pytest.mark.parametrize("layer", [nn.Linear, Conv1D])
@pytest.mark.parametrize(("hidden", "ways"), [(6, 2), (5, 3), (2, 3), (1, 2), (3, 1)])
def test_columns_then_rows(layer, hidden, ways):
    model = compare(mlp(hidden, layer), MLP_PLAN, sample(2, 3, 4), ways)
    found = [model[0].weight.placements, model[2].weight.placements]
    assert found == ([(S0,), (S1,)] if layer is nn.Linear else [(S1,), (S0,)])


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize("shape", [(4,), (2, 3, 4), (0, 4)], ids=str)
def test_writes_to_outputs_frozen_weights_and_second_derivatives(shape, local):
    model, x = mlp(), sample(*shape)
    model[1] = nn.ELU(inplace=True)
    model[2].weight.requires_grad_(False)

    def derivatives(model):
        given = x.clone().requires_grad_()
        leaves = [given, model[0].weight, model[0].bias, model[2].bias]
        loss = model(given).mul_(2).sin().sum()
        first = torch.autograd.grad(loss, leaves, retain_graph=True)
        (grad,) = torch.autograd.grad(loss, given, create_graph=True)
        return [*first, *torch.autograd.grad(grad.square().sum(), leaves)]

    def rank(mesh):
        plan = MLP_PLAN | {"0": ColwiseParallel(use_local_output=local)}
        sharded = parallelize_module(copy.deepcopy(model), mesh, plan)
        assert_same(derivatives(sharded), derivatives(copy.deepcopy(model)))

    on_mesh(rank)


def test_layers_of_one_shape_keep_their_own_styles_for_every_kind_of_plain_input():
    layer, x = nn.Linear(4, 4).double(), sample(4, 4)
    escaped = []
    torch.func.grad(lambda inner: escaped.append(inner * 2) or inner.sum())(x)
    inputs = [x, x.t(), x[:1].expand(4, 4), x[0], *escaped]
    styles = {
        (S1,): ColwiseParallel(),
        (S0,): ColwiseParallel(output_layouts=S0),
        (R,): ColwiseParallel(output_layouts=R, use_local_output=False),
        None: ColwiseParallel(output_layouts=R),
    }

    def derivatives(layer, given):
        y = layer(given)
        return [y, *torch.autograd.grad(y.sin().sum(), list(layer.parameters()))]

    def rank(mesh):
        plain = copy.deepcopy(layer)
        for placements, style in styles.items():
            sharded = parallelize_module(copy.deepcopy(layer), mesh, style)
            assert getattr(sharded(x), "placements", None) == placements
            for given in inputs:
                assert_same(derivatives(sharded, given), derivatives(plain, given))
            with pytest.raises(RuntimeError, match="dtype"):
                sharded(x.float())

    on_mesh(rank)


def test_a_write_to_a_weight_before_the_backward_pass_raises():
    def rank(mesh):
        model = parallelize_module(mlp(), mesh, MLP_PLAN)
        y = model(sample(3, 4))
        nn.init.zeros_(model[2].weight)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()

    on_mesh(rank)


def test_a_block_costs_one_all_reduce_each_way():
    def rank(mesh):
        model = parallelize_module(mlp(), mesh, MLP_PLAN)
        y, counts = collectives(lambda: model(sample(3, 4).requires_grad_()))
        assert (type(y), counts) == (torch.Tensor, {"all_reduce": 1})
        assert collectives(y.sum().backward)[1] == {"all_reduce": 1}
        assert all(p.grad.placements == p.placements for p in model.parameters())

    on_mesh(rank)


@pytest.mark.parametrize("ways", [2, 4])
@pytest.mark.parametrize(
    ("heads", "key_heads", "fused", "unit"),
    [
        (3, 3, ColwiseParallel(unit=2, period=6), 2),
        (9, 3, ColwiseParallel(unit=(6, 2, 2), period=(18, 6, 6)), 6),
        (2, 1, ColwiseParallel(unit=(4, 2, 2), period=(4, 2, 2)), 4),
    ],
)
def test_fused_attention_with_units_and_periods(heads, key_heads, fused, unit, ways):
    plan = {"fused": fused, "out": RowwiseParallel(unit=unit)}
    compare(Attention(heads, key_heads).double(), plan, sample(2, 3, 4), ways)


@pytest.mark.parametrize(("heads", "ways"), [(4, 2), (3, 2), (2, 3), (1, 2), (1, 3)])
def test_local_outputs_with_heads_divided_by_hand(heads, ways):
    def divide(model, mesh):
        model.heads = len(part(torch.arange(heads), mesh, S0))

    plan = {"up": ColwiseParallel(unit=2, use_local_output=True), "down": RowwiseParallel(unit=2)}
    compare(HandDivided(heads).double(), plan, sample(3, 4), ways, divide)


@pytest.mark.parametrize("style", [RowwiseParallel(), RowwiseParallel(unit=4)], ids=repr)
def test_rows_of_a_replicated_plain_input(style):
    compare(nn.Linear(4, 3).double(), style, sample(2, 4))


@pytest.mark.parametrize("style", [ColwiseParallel(), RowwiseParallel()], ids=["columns", "rows"])
def test_embedding(style):
    compare(nn.Embedding(5, 3, padding_idx=4).double(), style, torch.tensor([[4, 0], [2, 2]]), 4)


@pytest.mark.parametrize("output", [R, P, S0, S1], ids=str)
@pytest.mark.parametrize("style", [ColwiseParallel, RowwiseParallel])
def test_input_and_output_layouts(style, output):
    layer, x = nn.Linear(4, 3).double(), sample(4, 4)

    def rank(mesh):
        plan = style(input_layouts=S0, output_layouts=output, use_local_output=False)
        sharded = parallelize_module(copy.deepcopy(layer), mesh, plan)
        for given in (part(x, mesh, S0), place(x, mesh, P)):
            assert sharded(given).placements == (output,)
            assert_same(sharded(given), layer(x))

    on_mesh(rank)


@pytest.mark.parametrize(
    "plan",
    [
        {"0": RowwiseParallel(), "1": ColwiseParallel()},
        {"0": RowwiseParallel()},
        {"1": ColwiseParallel(output_layouts=R)},
    ],
    ids=["both", "embedding", "head"],
)
def test_tied_weights_stay_tied(plan):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False)).double()
    model[1].weight = model[0].weight
    tokens = torch.tensor([4, 0, 2])
    expected = results(copy.deepcopy(model), tokens)

    def rank(mesh):
        sharded = parallelize_module(copy.deepcopy(model), mesh, plan)
        assert sharded[0].weight is sharded[1].weight
        assert sharded[0].weight.placements == (S0,)
        assert_same(results(sharded, tokens), expected)

    on_mesh(rank)


def test_wildcards_match_one_part_of_a_name_and_a_shared_layer_once():
    block = mlp()
    model = nn.Sequential(block, mlp(), block, nn.Sequential(mlp()))
    sharded = compare(model, {"[012].0": ColwiseParallel(), "?.2": RowwiseParallel()}, sample(3, 4))
    found = [name for name, p in sharded.named_parameters() if isinstance(p, DTensor)]
    assert found == [f"{i}.{j}.{name}" for i in "01" for j in "02" for name in ("weight", "bias")]


def test_the_last_style_of_a_layer_counts():
    plan = {"[02]": RowwiseParallel(), "0": ColwiseParallel(), "2": RowwiseParallel()}
    assert compare(mlp(), plan, sample(3, 4))[0].weight.placements == (S0,)


def test_a_deep_copy_uses_its_own_weights():
    def twin(model, mesh):
        result = copy.deepcopy(model)
        for parameter in model.parameters():
            nn.init.zeros_(parameter)
        return result

    compare(mlp(), MLP_PLAN, sample(3, 4), then=twin)


def test_all_ranks_take_one_ranks_weights_and_frozen_ones_stay_frozen():
    def rank(mesh):
        layer = nn.Linear(2, 4).requires_grad_(False)
        layer.weight.fill_(mesh.get_rank())
        parallelize_module(layer, mesh, ColwiseParallel(period=2), src_data_rank=1)
        assert (layer.weight.placements, layer.bias.requires_grad) == ((Shard(0, period=2),), False)
        assert_same(layer.weight, torch.ones(4, 2))

    on_mesh(rank)


def test_a_sharded_batch_on_the_other_mesh_dimension():
    model, x = mlp(), sample(3, 4)
    expected = results(copy.deepcopy(model), x)

    def rank(mesh):
        sharded = parallelize_module(copy.deepcopy(model), mesh["tp"], MLP_PLAN)
        batch = place(x, mesh["dp"], S0)
        assert collectives(lambda: sharded(batch))[1] == {"all_reduce": 1}
        assert_same(results(sharded, batch), expected)

    on_mesh(rank, (2, 2), ("dp", "tp"))
