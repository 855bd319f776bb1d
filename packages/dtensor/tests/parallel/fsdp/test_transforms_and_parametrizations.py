"""`torch.func` around and inside a unit, and weights that are computed, beside one device."""

import copy
import warnings

import pytest
import torch
from oracle import on_mesh, sample, whole
from torch import func, nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

import funcol
from dtensor import Shard, distribute_tensor, init_device_mesh
from dtensor.parallel import (
    ColwiseParallel,
    FSDPModule,
    RowwiseParallel,
    fully_shard,
    parallelize_module,
)

BATCH = sample(4, 5) / 9


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5)).double()


class Forces(nn.Module):
    """It differentiates its own layers, as a model of energies does."""

    def __init__(self):
        super().__init__()
        self.energy = mlp()

    def forward(self, x):
        return func.grad(lambda y: self.energy(y).square().sum())(x)


USES = {
    "vmap": lambda model, x: func.vmap(model)(x),
    "grad": lambda model, x: func.grad(lambda y: model(y).square().sum())(x),
    "Jacobians": lambda model, x: func.vmap(func.jacrev(model))(x),
    "one layer": lambda model, x: func.vmap(model[2])(x.repeat(1, 2)[:, :7]),
    "jvp": lambda model, x: func.jvp(model, (x,), (x.cos(),))[1],
}


def gradients(model):
    return [None if x.grad is None else whole(x.grad) for x in model.parameters()]


def compare(use, is_global):
    mesh, alone = init_device_mesh("cpu", (2,)), Forces() if use == "inside" else mlp()
    model, run = copy.deepcopy(alone), USES.get(use, lambda model, x: model(x))
    for unit in (getattr(model, "energy", model)[0], model):
        fully_shard(unit, mesh=mesh, reshard_after_forward=True)
    rows = distribute_tensor(BATCH, mesh, [Shard(0)])
    for _ in range(2):
        expected, found = run(alone, BATCH), run(model, rows if is_global else rows.to_local())
        assert_close(whole(found), expected if is_global else expected.chunk(2)[funcol.get_rank()])
        expected.sin().mean().backward()
        found.sin().mean().backward()
        assert_close(gradients(model), gradients(alone))


@pytest.mark.parametrize("is_global", [True, False], ids=["one batch", "own batches"])
@pytest.mark.parametrize("use", [*USES, "inside"])
def test_a_transform_gives_one_devices_values_and_gradients(on_ranks, use, is_global):
    on_ranks(compare, use, is_global)


def older_weight_norm(layer):
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.weight_norm(layer)


COMPUTED = {
    "weight_norm": parametrizations.weight_norm,
    "the older weight_norm": older_weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
}


@pytest.mark.parametrize("way", COMPUTED)
def test_a_style_splits_what_a_weight_is_computed_from(way):
    def build():
        model = mlp()
        for layer in model[::2]:
            COMPUTED[way](layer)
        return model

    (expected := (alone := build())(BATCH)).sin().sum().backward()
    models = [build(), build()]

    def rank(mesh):
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        model = parallelize_module(models[funcol.get_rank()], mesh, plan)
        (found := model(BATCH)).sin().sum().backward()
        assert_close((found, gradients(model)), (expected, gradients(alone)))
        return [x.to_local().numel() for x in model.parameters() if x.numel() == 35]

    assert on_mesh(rank) == [[20, 20], [15, 15]]


@pytest.mark.parametrize("is_first", [True, False], ids=["before sharding", "after"])
def test_a_parametrization_is_removed_from_a_unit(is_first):
    (expected := (alone := mlp())(BATCH)).sin().sum().backward()

    def rank(mesh):
        model = mlp()
        steps = [parametrizations.weight_norm, lambda layer: fully_shard(layer, mesh=mesh)]
        for step in steps if is_first else reversed(steps):
            step(model[0])
        assert_close(copy.deepcopy(model)(BATCH), expected)
        parametrize.remove_parametrizations(model[0], "weight")
        assert isinstance(model[0], FSDPModule)
        (found := model(BATCH)).sin().sum().backward()
        assert_close((found, whole(model[0].weight.grad)), (expected, alone[0].weight.grad))
        assert model[0].weight.placements == (Shard(0),)

    on_mesh(rank)
