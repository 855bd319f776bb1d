"""Parameters that are added to a fully sharded model, or replaced in it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same, collectives, on_mesh
from own_batches import MESHES, Block, Model, batch_of, gradients, llama, loss, shard, train_alike
from torch import nn
from torch.nn.utils import parametrize, prune

from dtensor import ShardingError
from dtensor.parallel import (
    fully_shard,
)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.a = base.requires_grad_(False), nn.Linear(base.in_features, 2)
        self.b = nn.Parameter(torch.randn(2, base.out_features))

    def forward(self, x):
        return self.base(x) + self.a(x) @ self.b


def grow_vocabulary(model):
    rows = torch.randn(7, 4, dtype=torch.float64)
    rows[:5] = model.embed.weight.detach()
    model.embed.weight.data = rows
    model.head = nn.Linear(4, 7).double()


CHANGES = {
    "head": lambda m: setattr(m, "head", nn.Linear(4, 5).double()),
    "weight": lambda m: setattr(m.blocks[0].up, "bias", nn.Parameter(torch.randn(6).double())),
    "adapter": lambda m: setattr(m.blocks[1], "down", Adapted(m.blocks[1].down).double()),
    "block": lambda m: m.blocks.append(Block().double()),
    "copied block": lambda m: m.blocks.append(copy.deepcopy(m.blocks[0])),
    "copied head": lambda m: setattr(m, "head", copy.deepcopy(m.head)),
    "computed": lambda m: setattr(m.head, "weight", nn.Parameter(m.embed.weight[[4] * 5])),
    "tie": lambda m: setattr(m.head, "weight", m.embed.weight),
    "vocabulary": grow_vocabulary,
    "parametrized": lambda m: parametrize.register_parametrization(m.head, "weight", nn.Tanh()),
    "pruned": lambda m: prune.l1_unstructured(m.blocks[0].up, "weight", 0.5),
}


@pytest.mark.parametrize("mesh", ["2", "tp"])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.sampled
def test_parameters_that_come_later_are_taken_in(change, mesh):
    train_alike(Model(), loss, mesh, change=CHANGES[change])


def test_a_new_head_is_taken_in_though_the_root_is_never_called():
    def change(model):
        model.embed, model.head = nn.Embedding(5, 4).double(), nn.Linear(4, 5).double()

    def inner(model, ids, index):
        return F.cross_entropy(model.head(model.blocks(F.one_hot(ids % 4, 4).double())), ids)

    train_alike(Model(), inner, change=change)


def test_a_parameter_that_a_forward_pass_makes_gets_the_mean_gradient():
    class Growing(nn.Linear):
        def forward(self, x):
            self.gain = nn.Parameter(torch.ones(4))
            return super().forward(x) * self.gain

    layer, x = Growing(4, 4), torch.randn(2, 4)
    (expected := copy.deepcopy(layer))(x).square().mean().backward()

    def rank(mesh):
        own = fully_shard(copy.deepcopy(layer), mesh=mesh)
        own(x[mesh.get_rank()]).square().mean().backward()
        assert_same(gradients(own), gradients(expected))

    on_mesh(rank)


def test_a_parameter_that_the_enclosing_forward_pass_adds_gets_the_mean_gradient():
    class Outer(nn.Sequential):
        def forward(self, x):
            if self[0].bias is None:
                self[0].bias = nn.Parameter(torch.ones(4))
            return super().forward(x)

    model, x = Outer(nn.Linear(4, 4, bias=False), nn.Linear(4, 3)), torch.randn(2, 4)
    expected = copy.deepcopy(model)
    for _ in range(2):
        expected(x).square().mean().backward()

    def rank(mesh):
        own = copy.deepcopy(model)
        for module in (own[0], own):
            fully_shard(module, mesh=mesh)
        for _ in range(2):
            own(x[mesh.get_rank()]).square().mean().backward()
        assert_same(gradients(own), gradients(expected))

    on_mesh(rank)


def test_the_copy_of_a_part_of_a_model_leaves_the_rest_behind():
    def rank(mesh):
        own = shard(Model(), mesh)
        for part in (own.head, own.blocks[0]):
            copy.deepcopy(part, memo := {})
            assert id(own.embed.weight) not in memo

    on_mesh(rank, *MESHES["2"])


def test_a_unit_that_comes_later_joins_its_parent():
    def rank(mesh):
        own = shard(Model(), mesh)
        own.blocks.append(fully_shard(Block(), mesh=mesh))
        own(batch_of(0))
        own.set_requires_gradient_sync(False)
        _, counts = collectives(own(batch_of(0)).sum().backward)
        assert "reduce_scatter_tensor" not in counts

    on_mesh(rank, *MESHES["2"])


def test_ignored_parameters_stay_plain():
    def rank(mesh):
        own = Model()
        shard(own, mesh, ignored_params={own.embed.weight, own.blocks[0].up.bias})
        for model in (own, copy.deepcopy(own)):
            model(batch_of(0))
            assert type(model.embed.weight) is type(model.blocks[0].up.bias) is nn.Parameter

    on_mesh(rank, *MESHES["2"])


def test_a_new_parameter_that_a_graph_holds_is_refused():
    def rank(mesh):
        own = shard(Model(), mesh)
        own.head = nn.Linear(4, 5)
        held = own.head.weight.square()
        with pytest.raises(ShardingError, match=r"Linear\.weight came after fully_shard"):
            own(batch_of(0))
        del held
        own(batch_of(0))
        assert own.head.weight.to_local().shape == (3 - mesh.get_rank(), 4)

    on_mesh(rank, *MESHES["2"])


@pytest.mark.parametrize("tied", [False, True])
def test_resizing_the_embeddings_of_a_transformers_model(tied):
    def causal(model, ids, index):
        return F.cross_entropy(model(ids[None] * 3).logits[0], ids)

    def resize(model):
        model.resize_token_embeddings(14, mean_resizing=False)

    train_alike(llama(tie_word_embeddings=tied), causal, change=resize)
