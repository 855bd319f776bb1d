"""Writes to gathered parameters, while a unit runs or after `unshard()`."""

import copy

import pytest
import torch
from oracle import assert_same, on_mesh, whole
from own_batches import MESHES, Block, Model, batch_of, gradients, loss, shard, train_alike
from torch import nn

from dtensor.parallel import (
    MixedPrecisionPolicy,
    fully_shard,
)


def assign(layer):
    layer.weight.data = layer.weight.data.clamp(-0.1, 0.1)


def without_gradients(layer):
    with torch.no_grad():
        layer.weight.clamp_(-0.1, 0.1)


WRITES = {
    "data": lambda layer: layer.weight.data.clamp_(-0.1, 0.1),
    "a row": lambda layer: layer.weight.data[-1].zero_(),
    "assigned": assign,
    "counted": without_gradients,
}


@pytest.mark.parametrize("mesh", ["3", "tp"])
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.sampled
def test_writes_in_a_forward_pass_are_kept(write, mesh):
    class Clamping(Block):
        def forward(self, x):
            WRITES[write](self.up)
            return super().forward(x)

    def each_in_turn(model, ids, index):
        # In one process, a later call's write would spoil what an earlier one has saved.
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            return loss(model, ids, index)

    train_alike(Model(Block(), Clamping()), each_in_turn if write == "counted" else loss, mesh)


@pytest.mark.parametrize("write", ["a row", "counted", "assigned"])
def test_a_write_in_low_precision_leaves_the_other_elements_exact(write):
    layer = nn.Linear(4, 5)

    @layer.register_forward_pre_hook
    def writing(layer, args):
        WRITES[write](layer)

    rounded = copy.deepcopy(layer).bfloat16()
    before = rounded.weight.detach().clone()
    WRITES[write](rounded)
    expected = torch.where(rounded.weight == before, layer.weight, rounded.weight.float())

    def rank(mesh):
        policy = MixedPrecisionPolicy(torch.bfloat16)
        own = fully_shard(copy.deepcopy(layer), mesh=mesh, mp_policy=policy)
        own(torch.ones(4))
        assert_same(own.weight, expected, exact=True)

    on_mesh(rank)


def test_writes_after_unshard_are_kept():
    layer = nn.Linear(4, 5)

    def edit(layer):
        layer.weight.data.mul_(2)
        layer.bias.data = torch.arange(7.0)
        return layer

    def rank(mesh):
        own = fully_shard(copy.deepcopy(layer), mesh=mesh)
        own.unshard()
        edit(own).reshard()
        assert_same(own.state_dict(), edit(copy.deepcopy(layer)).state_dict())

    on_mesh(rank)


@pytest.mark.parametrize("mesh", ["2", "hybrid"])
def test_ranks_may_write_to_different_rows(mesh):
    table, (shape, names) = nn.Embedding(9, 4, max_norm=0.5), MESHES[mesh]
    rows = [torch.tensor([8 - 2 * rank]) for rank in range(torch.Size(shape).numel())]
    expected = copy.deepcopy(table)
    expected(torch.cat(rows))

    def rank(mesh):
        own = fully_shard(copy.deepcopy(table), mesh=mesh)
        own(rows[mesh.get_rank()]).sum().backward()
        assert_same(own.weight, expected.weight)

    on_mesh(rank, shape, names)


AFTER_UNSHARD = {
    "write": lambda model, optimizer: model.head.weight.data.mul_(2),
    "zero_grad": lambda model, optimizer: model.zero_grad(),
    "clip": lambda model, optimizer: nn.utils.clip_grad_norm_(model.parameters(), 0.01),
    "step": lambda model, optimizer: optimizer.step(),
    "hook": lambda model, optimizer: model.embed.weight.register_hook(lambda grad: grad * 3),
}


@pytest.mark.parametrize("action", AFTER_UNSHARD)
def test_what_unshard_shows_serves_as_the_parameters(action):
    def program(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        loss(model, batch_of(0), 0).backward()
        getattr(model, "unshard", lambda: None)()
        AFTER_UNSHARD[action](model, optimizer)
        seen = model.head(torch.ones(4).double()), whole(model.embed.weight).detach().clone()
        loss(model, batch_of(0), 0).backward()
        return seen, gradients(model)

    model = Model().double()
    expected = program(copy.deepcopy(model))
    on_mesh(
        lambda mesh: assert_same(program(shard(copy.deepcopy(model), mesh)), expected), *MESHES["2"]
    )


def test_kept_parameters_follow_a_write_to_their_parts():
    layer, x = nn.Linear(4, 5), torch.randn(4)

    def rank(mesh):
        own = fully_shard(copy.deepcopy(layer), mesh=mesh)
        own.set_reshard_after_backward(False)
        own(x).sum().backward()
        with torch.no_grad():
            own.weight.to_local().zero_()
        assert_same(own(x), layer.bias)

    on_mesh(rank)


def test_float16_parameters_under_bfloat16_autocast():
    layer, x = nn.Linear(4, 5).half(), torch.randn(4)

    def rank(mesh):
        with torch.autocast("cpu", torch.bfloat16):
            assert_same(fully_shard(copy.deepcopy(layer), mesh=mesh)(x), layer(x))

    on_mesh(rank)
