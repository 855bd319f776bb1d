"""A parameter's hooks, ties, attributes and optimizer outlast sharding, converting and loading."""

import copy

import pytest
import torch
from oracle import S0, assert_same, on_mesh, place, whole
from own_batches import Block, Model, batch_of, gradients
from torch import nn
from torch.utils.checkpoint import checkpoint

import dtensor
from dtensor import DTensor, ShardingError
from dtensor.parallel import ColwiseParallel, RowwiseParallel, fully_shard, parallelize_module


def by_rows(name, layer, mesh):
    if isinstance(layer, nn.Linear):
        layer.weight = nn.Parameter(dtensor.distribute_tensor(layer.weight, mesh, [S0]))


def with_styles(module, mesh):
    names = [name for name, layer in module.named_modules() if isinstance(layer, nn.Linear)]
    styles = {name: RowwiseParallel() if "down" in name else ColwiseParallel() for name in names}
    return parallelize_module(module, mesh, styles)


WAYS = {
    "styles": with_styles,
    "units": lambda module, mesh: fully_shard(module, mesh=mesh),
    "distributed": lambda module, mesh: dtensor.distribute_module(module, mesh, by_rows),
}
every_way = pytest.mark.parametrize("way", WAYS)


def tied():
    model = Model().double()
    model.head.weight = model.embed.weight
    return model


def backward(model):
    model.head(model(batch_of(0))).square().mean().backward()
    return gradients(model)


def alike(program, way, model=None):
    """`program(model, shard)` gives the same whether `shard(module)` shards or does nothing."""
    model = model or tied()
    expected = program(copy.deepcopy(model), lambda module: module)

    def rank(mesh):
        assert_same(program(copy.deepcopy(model), lambda module: WAYS[way](module, mesh)), expected)

    on_mesh(rank)


def assigning(model):
    state = {name: whole(value) * 2 for name, value in model.state_dict().items()}
    if isinstance(model.embed.weight, DTensor):
        model.load_state_dict(state, assign=True)
    else:  # PyTorch would make new parameters, with neither hooks nor ties.
        model.load_state_dict(state)


CONVERSIONS = {
    "nothing": lambda model: None,
    "to": lambda model: model.to("cpu"),
    "float": lambda model: model.float(),
    "load": lambda model: model.load_state_dict(model.state_dict()),
    "assign": assigning,
}


@every_way
@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("conversion", CONVERSIONS)
@pytest.mark.sampled
def test_hooks_and_ties_stay(conversion, early, way):
    def program(model, shard):
        calls = []
        if not early:
            shard(model)
        handle = model.embed.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        model.blocks[0].up.weight.register_post_accumulate_grad_hook(lambda p: calls.append(1))
        model.head.bias.no_decay = True
        if early:
            shard(model)
        before = list(model.parameters())
        CONVERSIONS[conversion](model)
        assert model.head.weight is model.embed.weight
        assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
        hooked = copy.deepcopy(backward(model))
        handle.remove()
        return hooked, backward(model), calls, model.head.bias.no_decay

    alike(program, way)


@every_way
def test_a_model_converts_while_an_output_and_gradients_are_alive(way):
    def program(model, shard):
        backward(shard(model))
        output = model(batch_of(0))
        return output, backward(model.float())

    alike(program, way)


@every_way
def test_assigning_to_a_meta_model_keeps_ties_hooks_and_shards(way):
    model = tied()
    expected = backward(copy.deepcopy(model))
    expected["embed.weight"] *= 3

    def rank(mesh):
        with torch.device("meta"):
            own = tied()
        WAYS[way](own, mesh).embed.weight.register_hook(lambda grad: grad * 3)
        own.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
        assert own.head.weight is own.embed.weight
        assert own.head.weight.placements == (S0,)
        assert_same(backward(own), expected)

    on_mesh(rank)


@every_way
def test_a_tie_to_a_module_outside_is_kept(way):
    def program(model, shard):
        shard(model.head)
        assert model.head.weight is model.embed.weight
        return backward(model)

    alike(program, way)


def _tied_to_another_model(way):
    mesh, embed, head = dtensor.init_device_mesh("cpu", (2,)), nn.Embedding(5, 4), nn.Linear(4, 5)
    head.weight = embed.weight
    WAYS[way](head, mesh)
    assert isinstance(embed.weight, DTensor)
    assert embed.weight is head.weight


@every_way
def test_a_tie_to_another_model_is_kept(on_ranks, way):
    on_ranks(_tied_to_another_model, way)


@every_way
def test_simulated_ranks_cannot_tell_whose_model_another_is(way):
    shared = nn.Linear(4, 5)

    def rank(mesh):
        own = nn.Linear(4, 5)
        own.weight = shared.weight
        with pytest.raises(ShardingError, match=r"'weight'.*another simulated rank"):
            WAYS[way](own, mesh)
        assert type(own.bias) is type(shared.weight) is nn.Parameter

    on_mesh(rank)


@every_way
def test_a_graph_of_the_model_keeps_its_plain_parameters(way):
    def rank(mesh):
        model, x = Block(), torch.ones(4)
        graph, twin = torch.export.export(model, (x,)).module(), copy.copy(model.up)
        WAYS[way](model, mesh)
        assert {type(parameter) for parameter in graph.parameters()} == {nn.Parameter}
        assert twin.weight is model.up.weight
        assert_same(model(x), graph(x))

    on_mesh(rank)


@every_way
def test_an_optimizer_that_was_made_first_goes_on_training(way):
    def program(model, shard):
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(3):
            backward(model)
            if step == 1:
                shard(model)
            optimizer.step()
            optimizer.zero_grad()
        moment = optimizer.state[model.head.weight]["exp_avg"]
        assert type(moment) is type(model.head.weight.data)
        return model.state_dict(), moment

    alike(program, way)


@pytest.mark.parametrize("stepped", [False, True])
def test_a_whole_optimizer_state_is_cut(stepped):
    def trained(weight, optimizer):
        weight.square().sum().backward()
        optimizer.step()
        return optimizer.state[weight]["exp_avg"]

    start = torch.randn(5, 3)
    weight = nn.Parameter(start.clone())
    trained(weight, optimizer := torch.optim.Adam([weight]))
    state = copy.deepcopy(optimizer.state_dict())
    weight.data, weight.grad = start.clone(), None
    expected = trained(weight, optimizer)

    def rank(mesh):
        weight = nn.Parameter(place(start, mesh, S0))
        optimizer = torch.optim.Adam([weight])
        if stepped:
            optimizer.step()
        optimizer.load_state_dict(copy.deepcopy(state))
        moment = trained(weight, optimizer)
        assert moment.placements == (S0,)
        assert_same(moment, expected)

    on_mesh(rank)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("shape", [(0, 4), (2, 0, 4)])
def test_tensor_parallelism_recomputes_an_empty_batch(shape, reentrant):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))

    def run(model):
        for _ in range(2):
            x = torch.ones(shape, requires_grad=True)
            checkpoint(model, x, use_reentrant=reentrant).sum().backward()
        return x.grad, gradients(model)

    def rank(mesh):
        plan = {"1": ColwiseParallel(), "3": RowwiseParallel()}
        assert_same(run(parallelize_module(copy.deepcopy(model), mesh, plan)), expected)

    expected = run(copy.deepcopy(model))
    on_mesh(rank)


def test_tensor_parallelism_takes_saved_tensors_back_in_any_layout():
    model, x = Block(), torch.randn(3, 4, requires_grad=True)

    def run(model):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: whole(t.detach()), lambda t: t):
            return torch.autograd.grad(model(x).square().sum(), [x, *model.parameters()])

    def rank(mesh):
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        assert_same(run(parallelize_module(copy.deepcopy(model), mesh, plan)), run(model))

    on_mesh(rank)
