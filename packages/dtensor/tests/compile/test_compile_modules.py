"""Sharded modules, compiled whole and trained, against the same modules on one device."""

import copy

import pytest
import torch
import torch.nn.functional as F
from compiling import compilers
from oracle import device_type, here, whole
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from dtensor import (
    DTensor,
    Replicate,
    Shard,
    distribute_module,
    distribute_tensor,
    init_device_mesh,
)
from dtensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


class Decoder(nn.Module):
    """Three heads and a vocabulary of 11, so that two ranks share neither evenly."""

    def __init__(self, recompute):
        super().__init__()
        self.recompute = recompute
        self.embed, self.norm = nn.Embedding(11, 12), nn.LayerNorm(12)
        self.qkv, self.out = nn.Linear(12, 36), nn.Linear(12, 12)
        self.up, self.down = nn.Linear(12, 7), nn.Linear(7, 12)
        self.head = nn.Linear(12, 11, bias=False)
        self.head.weight = self.embed.weight

    def block(self, x):
        parts = self.qkv(self.norm(x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (3, 4)).transpose(1, 2) for part in parts)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(x)))

    def forward(self, tokens):
        x = self.embed(tokens)
        x = checkpoint(self.block, x, use_reentrant=False) if self.recompute else self.block(x)
        logits = self.head(x)
        return F.cross_entropy(logits.flatten(0, 1), tokens.flatten()), logits


def train_alike(compiled, sharded, plain, inputs, steps=2):
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.05) for model in (sharded, plain)]
    for _ in range(steps):
        got, wanted = compiled(*inputs), plain(*inputs)
        assert_close([whole(y) for y in got], list(wanted), rtol=1e-4, atol=1e-4)
        for outputs, optimizer in zip((got, wanted), optimizers, strict=True):
            optimizer.zero_grad()
            outputs[0].sum().backward()
            optimizer.step()
        for ours, theirs in zip(sharded.parameters(), plain.parameters(), strict=True):
            assert isinstance(ours.grad, DTensor) == isinstance(ours, DTensor)
            assert_close(whole(ours.grad), theirs.grad, rtol=1e-4, atol=1e-4)


def decoder(compiler, recompute=True, lengths=(5,)):
    plain = here(Decoder(recompute))
    plan = {
        "embed": RowwiseParallel(),
        "qkv": ColwiseParallel(unit=4, period=12),
        "out": RowwiseParallel(unit=4),
        "up": ColwiseParallel(),
        "down": RowwiseParallel(),
        "head": ColwiseParallel(),
    }
    sharded = parallelize_module(copy.deepcopy(plain), init_device_mesh(device_type(), (2,)), plan)
    compiled = torch.compile(sharded, backend=compiler, fullgraph=True)
    for length in lengths:
        tokens = here(torch.randint(11, (2, length)))
        if len(lengths) > 1:
            torch._dynamo.mark_dynamic(tokens, 1)
        train_alike(compiled, sharded, plain, [tokens])


def decoder_without_recomputation(compiler):
    decoder(compiler, recompute=False)


def mlp(hidden):
    return here(nn.Sequential(nn.Linear(6, hidden), nn.Tanh(), nn.Linear(hidden, 6)))


def local_activations(compiler):
    """With one hidden unit, the first rank's part looks like a replicated input."""
    mesh = init_device_mesh(device_type(), (2,))
    for hidden in (5, 1):
        plain = mlp(hidden)
        plan = {"0": ColwiseParallel(use_local_output=True), "2": RowwiseParallel()}
        sharded = parallelize_module(copy.deepcopy(plain), mesh, plan)
        compiled = torch.compile(sharded, backend=compiler, fullgraph=True)
        train_alike(compiled, sharded, plain, [here(torch.randn(4, 6))], steps=1)


def split_sequences(compiler):
    mesh, plain, x = init_device_mesh(device_type(), (2,)), mlp(5), here(torch.randn(4, 6))
    plan = {
        "0": ColwiseParallel(input_layouts=Shard(0)),
        "2": RowwiseParallel(output_layouts=Shard(0), use_local_output=True),
    }
    sharded = parallelize_module(copy.deepcopy(plain), mesh, plan)
    part = x.chunk(2)[mesh.get_rank()].requires_grad_()
    y = torch.compile(sharded, backend=compiler, fullgraph=True)(part)
    y.square().sum().backward()
    plain(x.requires_grad_()).square().sum().backward()
    assert_close([y, part.grad], [t.chunk(2)[mesh.get_rank()] for t in (plain(x), x.grad)])


def layers_compiled_one_by_one(compiler):
    plain = mlp(5)
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    sharded = parallelize_module(copy.deepcopy(plain), init_device_mesh(device_type(), (2,)), plan)
    first, last = (torch.compile(sharded[i], backend=compiler, fullgraph=True) for i in (0, 2))
    train_alike(lambda x: last(first(x).tanh()), sharded, plain, [here(torch.randn(4, 6))])


def distributed_module_with_buffers(compiler):
    mesh = init_device_mesh(device_type(), (2,))
    plain = here(nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3)))
    sharded = distribute_module(
        copy.deepcopy(plain),
        mesh,
        input_fn=lambda module, inputs, mesh: distribute_tensor(inputs[0], mesh, [Shard(0)]),
        output_fn=lambda module, y, mesh: y.redistribute(mesh, [Replicate()]).to_local(),
    )
    compiled = torch.compile(sharded, backend=compiler, fullgraph=True)
    train_alike(compiled, sharded, plain, [here(torch.randn(5, 6))])
    assert_close([whole(b) for b in sharded.buffers()], list(plain.buffers()))


def compiled_optimizer(compiler):
    plain, x = mlp(5), here(torch.randn(4, 6))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    sharded = parallelize_module(copy.deepcopy(plain), init_device_mesh(device_type(), (2,)), plan)
    for model in (sharded, plain):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        step = optimizer.step if model is plain else torch.compile(optimizer.step, backend=compiler)
        for _ in range(2):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            step()
    assert_close([whole(p) for p in sharded.parameters()], list(plain.parameters()))


@compilers("aot_eager", cuda=("aot_eager", "inductor"))
def test_a_decoder_trains_as_on_one_device(on_ranks, compiler, backend):
    on_ranks(decoder, compiler, backend=backend)


@compilers("eager", "aot_eager", cuda=["aot_eager"])
@pytest.mark.parametrize(
    "scenario",
    [
        local_activations,
        split_sequences,
        layers_compiled_one_by_one,
        distributed_module_with_buffers,
    ],
)
@pytest.mark.sampled
def test_modules(on_ranks, scenario, compiler, backend):
    on_ranks(scenario, compiler, backend=backend)


@compilers(cuda=("aot_eager", "inductor"))
def test_a_decoder_trains_with_a_second_length(on_ranks, compiler, backend):
    on_ranks(decoder, compiler, False, (5, 9), backend=backend)


@compilers(cuda=["aot_eager"])
@pytest.mark.parametrize("scenario", [decoder_without_recomputation, compiled_optimizer])
def test_slow_modules(on_ranks, scenario, compiler, backend):
    on_ranks(scenario, compiler, backend=backend)


def collectives_of_a_step(compiler):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    sharded = parallelize_module(mlp(8), init_device_mesh(device_type(), (2,)), plan)
    x, graphs = torch.randn(4, 6, requires_grad=True), []

    def note(module, inputs):
        names = [str(node.target).split(".") for node in module.graph.nodes]
        graphs.append([n[1] for n in names if n[0].startswith("funcol") and "wait" not in n[1]])
        return make_boxed_func(module)

    torch.compile(sharded, backend=aot_autograd(fw_compiler=note), fullgraph=True)(
        x
    ).sum().backward()
    assert graphs == [["all_reduce"], ["all_reduce"]]


def test_an_mlp_takes_one_all_reduce_each_way(on_ranks):
    on_ranks(collectives_of_a_step, None)
