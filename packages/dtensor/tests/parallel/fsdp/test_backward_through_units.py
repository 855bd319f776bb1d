"""Passes through units that return any object, recompute, or are not alike on all ranks."""

import copy
import types

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same, on_mesh, whole
from own_batches import MESHES, Block, Model, batch_of, gradients, llama, loss, shard, train_alike
from torch import nn
from torch.distributed._composable import checkpoint as checkpoint_module
from torch.utils.checkpoint import checkpoint

import dtensor
from dtensor.parallel import (
    fully_shard,
)


class Slotted:
    __slots__ = ("itself", "value")

    def __init__(self, value):
        self.value, self.itself = value, self


OUTPUTS = {
    "distribution": (lambda y: torch.distributions.Normal(y, 1.0), lambda out: out.mean),
    "nested": (lambda y: [types.SimpleNamespace(all={"y": y})], lambda out: out[0].all["y"]),
    "slots": (Slotted, lambda out: out.itself.value),
    "closure": (lambda y: lambda: y, lambda out: out()),
}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", OUTPUTS)
def test_an_output_may_be_any_object(kind, reentrant):
    wrap, unwrap = OUTPUTS[kind]

    class Policy(Block):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.randn(4))

        def forward(self, x):
            def inner(x):
                return Block.forward(self, x * self.scale).sin()

            return wrap(checkpoint(inner, x, use_reentrant=reentrant))

    train_alike(Model(Block(), Policy()), lambda m, ids, _: unwrap(m(ids)).square().mean())


BYPASSES = {"itself": lambda x: x, "scaled": lambda x: x * 2, "zeros": torch.zeros_like}


@pytest.mark.parametrize("mesh", ["2", "tp"])
@pytest.mark.parametrize("case", ["usual", "first", "frozen", "recomputed", "no root"])
@pytest.mark.parametrize("bypass", BYPASSES)
@pytest.mark.sampled
def test_a_rank_may_use_none_of_a_units_parameters(bypass, case, mesh):
    class Skipping(Block):
        def forward(self, x):
            return BYPASSES[bypass](x) if self.skips else super().forward(x)

    model = Model(Block(), Skipping().requires_grad_(case != "frozen"), Block())
    model.embed.requires_grad_(case != "first")
    model.blocks[0].requires_grad_(case != "first")

    def skipping(model, ids, index):
        def run(ids):
            model.blocks[1].skips = index == 1
            return model.head(model.forward(ids) if case == "no root" else model(ids))

        logits = checkpoint(run, ids, use_reentrant=False) if case == "recomputed" else run(ids)
        return F.cross_entropy(logits, ids)

    train_alike(model, skipping, mesh)


def test_autograd_grad_returns_the_mean_on_a_rank_that_skipped():
    class Skipping(nn.Linear):
        def forward(self, x, skips):
            return x if skips else super().forward(x)

    layer, x = Skipping(4, 4), torch.randn(2, 4, requires_grad=True)
    expected = torch.autograd.grad(layer(x, False).sum() / 2, list(layer.parameters()))

    def rank(mesh):
        own = fully_shard(copy.deepcopy(layer), mesh=mesh)
        own.set_requires_gradient_sync(False)
        total = own(x, mesh.get_rank() == 0).sum()
        assert_same(torch.autograd.grad(total, list(own.parameters())), expected)

    on_mesh(rank)


@pytest.mark.parametrize("case", ["routed", "a second output"])
def test_the_output_that_a_rank_uses_may_bypass_the_parameters(case):
    class Routing(Block):
        def forward(self, x):
            scores = self.up(x)
            if not self.skips:
                return self.down(scores), scores
            return (torch.zeros_like(x), None) if case == "routed" else (x, scores)

    class Residual(Model):
        def forward(self, ids):
            hidden = self.embed(ids)
            return hidden + self.blocks(hidden)[0]

    def routed(model, ids, index):
        model.blocks[0].skips = index == 1
        return loss(model, ids, index)

    train_alike(Residual(Routing()), routed, "3")


def test_a_bypassed_unit_returns_the_very_object_that_it_made():
    class Passing(nn.Linear):
        def forward(self, x):
            self.made = Slotted(x)
            for _ in range(2000):
                self.made = Slotted(self.made)
            return self.made

    def rank(mesh):
        own = fully_shard(Passing(4, 4), mesh=mesh)
        output = own(torch.ones(4, requires_grad=True))
        assert output is output.itself is own.made

    on_mesh(rank)


def test_an_output_that_is_meant_to_have_no_gradient_gets_none():
    class Teacher(nn.Linear):
        forward = torch.no_grad(nn.Linear.forward)

    def rank(mesh):
        backbone = Model().requires_grad_(False)
        backbone.head.requires_grad_()
        assert not shard(backbone, mesh)(batch_of(mesh.get_rank())).requires_grad
        x = torch.ones(4, requires_grad=True)
        assert not fully_shard(Teacher(4, 4), mesh=mesh)(x).requires_grad

    on_mesh(rank, *MESHES["2"])


def test_hooks_see_each_gradient_though_the_reduction_is_put_off():
    model = Model().double()

    def accumulate(own, indices):
        seen = []
        own.blocks[0].up.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        own.head.bias.register_hook(lambda grad: seen.append(grad.norm().item()))  # Never used.
        own.embed.weight.register_post_accumulate_grad_hook(
            lambda parameter: seen.append(whole(parameter.grad).clone())
        )
        for step in range(3):
            getattr(own, "set_requires_gradient_sync", id)(step == 2)
            losses = [own(batch_of(index, step)).square().mean() for index in indices]
            (sum(losses) / len(losses)).backward()
        return seen, gradients(own)

    expected = accumulate(copy.deepcopy(model), [0, 1])

    def rank(mesh):
        assert_same(accumulate(shard(copy.deepcopy(model), mesh), [mesh.get_rank()]), expected)

    on_mesh(rank, *MESHES["2"])


@pytest.mark.parametrize("mesh", ["2", "tp"])
@pytest.mark.parametrize("order", ["before", "after"])
def test_the_composable_checkpoint(order, mesh):
    def prepare(model, mesh):
        for block in model.blocks if order == "before" else ():
            checkpoint_module(block)
        shard(model, mesh)
        for block in model.blocks if order == "after" else ():
            checkpoint_module(block)
        return model

    train_alike(Model(), loss, mesh, prepare=prepare)


def _generate_to_different_lengths():
    model, mesh = llama(), dtensor.init_device_mesh("cpu", (2,), mesh_dim_names=["dp"])
    ids = batch_of(mesh.get_rank())[None]
    options = {"max_new_tokens": 2 + 3 * mesh.get_rank(), "eos_token_id": None, "do_sample": False}
    expected = model.generate(ids, **options)
    assert expected.shape[1] == 5 + 4 * mesh.get_rank()
    assert_same(shard(model, mesh).generate(ids, **options), expected)


def test_ranks_may_stop_generating_at_different_lengths(on_ranks):
    on_ranks(_generate_to_different_lengths)
