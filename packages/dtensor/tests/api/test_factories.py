"""The functions that make DTensors, and `distribute_module`."""

import copy

import pytest
import torch
from oracle import (
    S0,
    S1,
    R,
    arrangements,
    assert_same,
    check,
    device_type,
    here,
    on_every_device,
    on_mesh,
    place,
    sample,
)
from torch import nn

import dtensor
import funcol
from dtensor import DTensor, ShardingError, distribute_module, distribute_tensor

pytestmark = on_every_device


@pytest.mark.parametrize("mesh_shape", [(3,), (2, 2)])
def test_factories_give_the_plain_values(mesh_shape):
    options = arrangements((2, 5), mesh_shape, ("sum", "product", "max"))[::3]

    def make(library, **where):
        torch.manual_seed(1)
        return [
            *(library.zeros(2, 5, **where), library.ones([2, 5], dtype=torch.int32, **where)),
            *(library.full((2, 5), 3, **where), library.full(torch.Size([2, 5]), 0.5, **where)),
            *(library.rand(2, 5, **where), library.randn((2, 5), dtype=torch.float64, **where)),
            library.empty(2, 5, **where).fill_(2),
        ]

    def rank(mesh):
        for placements, _ in options:
            made = make(dtensor, device_mesh=mesh, placements=placements)
            assert_same(made, make(torch, device=device_type()), exact=True)
            assert {x.placements for x in made} == {
                place(made[0].full_tensor(), mesh, placements).placements
            }

    on_mesh(rank, mesh_shape)


def test_factories_forward_and_backward_in_strict_mode():
    def program(x):
        torch.manual_seed(1)
        return x * torch.full_like(x, 2) + x.new_ones(x.shape) * torch.rand_like(x) + x.new_ones(6)

    assert check(program, sample(5, 6), placements=[S0], strict=True) == (S0,)

    def rank(mesh):
        with mesh, dtensor.strict():
            w = dtensor.randn(5, 6, requires_grad=True, placements=[S1])
            x = dtensor.rand(5, 6, placements=[S1])
            (w * x).backward(dtensor.ones(5, 6, placements=[S1]))
            assert dtensor.zeros(()).placements == (R,)
        assert w.is_leaf
        assert_same(w.grad, x.full_tensor())

    on_mesh(rank)


def test_bad_arguments_of_factories():
    def rank(mesh):
        for message, size, options in [
            ("global sizes", (2, -1), {}),
            ("global sizes", (2.5,), {}),
            ("out of range", (2,), {"placements": [S1]}),
            ("strided", (2,), {"layout": torch.sparse_coo}),
        ]:
            with pytest.raises(ShardingError, match=message):
                dtensor.zeros(*size, device_mesh=mesh, **options)
        with pytest.raises(ShardingError, match="with mesh"):
            dtensor.ones(2)

    on_mesh(rank)


def tied_model():
    model = here(nn.Sequential(nn.Embedding(7, 4), nn.BatchNorm1d(4), nn.Linear(4, 7)))
    model[2].weight = model[0].weight
    model[2].register_buffer("mean", model[1].running_mean, persistent=False)
    model[1].bias.requires_grad_(False)
    return model


@pytest.mark.parametrize("sharded", [(), ("0",), ("2",), ("0", "2")])
def test_distribute_module_keeps_ties(sharded):
    def partition(name, module, mesh):
        if name in sharded:
            module.weight = nn.Parameter(distribute_tensor(module.weight, mesh, [S0]))

    def rank(mesh):
        torch.manual_seed(0)
        plain, tokens = tied_model(), here(torch.tensor([1, 6, 3]))
        torch.manual_seed(funcol.get_rank())
        model = distribute_module(
            tied_model(),
            mesh,
            partition,
            lambda module, inputs, mesh: distribute_tensor(inputs[0], mesh, [S0]),
            lambda module, output, mesh: output.full_tensor(),
        )
        assert model[2].weight is model[0].weight
        assert model[2].mean is model[1].running_mean
        assert model[0].weight.placements == (S0 if sharded else R,)
        assert all(isinstance(x, DTensor) for x in (*model.parameters(), *model.buffers()))
        assert list(model.state_dict()) == list(plain.state_dict())
        results = model(tokens), plain(tokens)
        assert type(results[0]) is torch.Tensor
        assert_same(*results)
        for result in results:
            result.sin().sum().backward()
        assert_same([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])
        assert_same(list(model.buffers()), list(plain.buffers()))

    on_mesh(rank)


def test_distribute_module_checks_its_arguments_first():
    def rank(mesh):
        model = nn.Linear(2, 2)
        with pytest.raises(ShardingError, match="3 arguments"):
            distribute_module(model, mesh, input_fn=lambda x: x)
        assert not isinstance(model.weight, DTensor)
        with pytest.warns(FutureWarning, match="deprecated"):
            older = distribute_module(copy.deepcopy(model), mesh, output_fn=lambda y, mesh: mesh)
        assert older(here(torch.ones(2))) == mesh
        with pytest.raises(ShardingError, match="once"):
            distribute_module(older, mesh)

    on_mesh(rank, (1,))


def test_new_strides_for_an_empty_tensor():
    def rank(mesh):
        for shape, dim in [((0,), 0), ((1, 0, 3), 1), ((1, 0, 3), 2)]:
            plain = torch.ones(shape)
            x = dtensor.distribute_tensor(plain, mesh, [dtensor.Shard(dim)])
            assert_same(x.new_empty_strided(shape, plain.stride()), plain)

    on_mesh(rank)
