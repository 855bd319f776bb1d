"""The models that the tests of exporting share, and how they run each rank's program."""

import collections
import io

import pytest
import torch
from oracle import device_type, here, positions
from torch import nn
from torch.export import export
from torch.nn import functional

import funcol
from dtensor.export import tensor_parallel_transformation
from dtensor.parallel import ColwiseParallel, RowwiseParallel

# PyTorch's own copying of a program warns, and on 2.11 so does its loading.
QUIET = pytest.mark.filterwarnings(
    "ignore:.*LeafSpec:FutureWarning", "ignore:The given buffer is not writable"
)

both_forms = pytest.mark.parametrize("decomposed", [False, True], ids=["plain", "decomposed"])

MLP = {"0": ColwiseParallel, "2": RowwiseParallel}
BLOCK = {"[qkv]": ColwiseParallel, "out": RowwiseParallel}
BLOCK |= {f"mlp.{name}": style for name, style in MLP.items()}


def mlp(width=6, hidden=8, bias=True):
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width, bias=bias))


class Block(nn.Module):
    def __init__(self, heads=4, size=2):
        super().__init__()
        width, self.heads = heads * size, heads
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.first, self.second, self.mlp = nn.LayerNorm(width), nn.LayerNorm(width), mlp(width, 12)

    def forward(self, x):
        (batch, length, width), h = x.shape, self.first(x)
        q, k, v = (
            layer(h).view(batch, length, self.heads, -1).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        h = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(h.transpose(1, 2).reshape(batch, length, width))
        return x + self.mlp(self.second(x))


class Around(nn.Module):
    """Runs `fn(self, ...)` with two layers at hand."""

    def __init__(self, fn):
        super().__init__()
        self.up, self.down, self.fn = nn.Linear(6, 8), nn.Linear(8, 6), fn

    def forward(self, x):
        return self.fn(self, x)


AROUND = {"up": ColwiseParallel, "down": RowwiseParallel}


def exported(model, *args, decomposed=False, **options):
    program = export(model, args, **options)
    return program.run_decompositions() if decomposed else program


def transformed(program, strategies, ranks=2):
    return [
        tensor_parallel_transformation(program, rank, ranks, device_type(), strategies)
        for rank in range(ranks)
    ]


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file)


def collectives_in(program):
    names = (str(node.target) for node in program.graph.nodes)
    return dict(collections.Counter(n.removesuffix(".default") for n in names if "funcol" in n))


def expected_collectives(**counts):
    space = "funcol_native" if funcol.native_funcol_enabled() else "funcol_legacy"
    counts["wait_tensor"] = sum(counts.values())
    return {f"{space}.{name}": count for name, count in counts.items()}


def on_each_rank(programs, fn):
    modules = [program.module() for program in programs]
    return funcol.simulate(lambda: fn(modules[funcol.get_rank()]), len(programs))


def assert_outputs(programs, model, *args, **kwargs):
    expected = model(*args, **kwargs)
    for actual in on_each_rank(programs, lambda module: module(*args, **kwargs)):
        torch.testing.assert_close(actual, expected)


def assert_gradients(programs, model, x, shards):
    """`shards` tells how parameters are split; the others must get the whole gradient."""

    def gradients(module):
        module.zero_grad()
        own = x.clone().requires_grad_(x.is_floating_point())
        module(own).sin().sum().backward()
        return {"x": own.grad} | {name: p.grad for name, p in module.named_parameters()}

    expected = gradients(model)
    for rank, actual in enumerate(on_each_rank(programs, gradients)):
        wanted = dict(expected)
        for name, shard in shards.items():
            held = positions(shard, wanted[name].size(shard.dim), len(programs), rank)
            wanted[name] = wanted[name].index_select(shard.dim, here(torch.tensor(held).long()))
        torch.testing.assert_close(actual, wanted)
