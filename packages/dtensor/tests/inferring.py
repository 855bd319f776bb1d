"""The modules that the tests of inferred plans shard, and what they measure."""

import contextlib
import copy

import torch
import torch.nn.functional as F
from oracle import on_mesh
from torch import nn

from dtensor import DTensor
from dtensor.debug import CommDebugMode
from dtensor.parallel import parallelize_module

X = torch.randn(2, 5, 12, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    """Linear layers of these sizes, named a, b, c and so on, and a function that calls them."""

    def __init__(self, function, *sizes):
        super().__init__()
        self.function = function
        for name, size in zip("abcdefgh", sizes, strict=False):
            self.add_module(name, nn.Linear(*size))

    def forward(self, x):
        return self.function(x, *self.children())


def heads(x, size=4):
    return x.unflatten(-1, (-1, size)).transpose(1, 2)


def rotated(x):
    angles = torch.arange(x.size(2))[:, None] * torch.tensor([1, 0.1, 1, 0.1])
    return x * angles.cos() + torch.cat((-x[..., 2:], x[..., :2]), -1) * angles.sin()


def attend(q, k, v):
    out = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
    return out.transpose(1, 2).flatten(2)


@contextlib.contextmanager
def counting_inside(blocks):
    """Gives a list that gets the collectives of each call of one of these modules."""
    counts, modes = [], []

    def enter(*_):
        modes.append(CommDebugMode().__enter__())

    def leave(*_):
        modes[-1].__exit__(None, None, None)
        counts.append(dict(modes.pop().get_comm_counts()))

    with contextlib.ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(enter))
            hooks.enter_context(block.register_forward_hook(leave, always_call=True))
        yield counts


def share_sharded(blocks):
    """The part of these modules' parameter bytes that no rank holds whole."""
    weights = [weight for block in blocks for weight in block.parameters()]
    split = [w for w in weights if isinstance(w, DTensor) and w.to_local().numel() < w.numel()]
    return sum(w.numel() for w in split) / sum(w.numel() for w in weights)


def largest_error(actual, expected):
    """The largest difference in a list of tensors, as a fraction of the largest expected value."""
    actual = [x.full_tensor() if isinstance(x, DTensor) else x for x in actual]
    differences = [(a - b).abs().max().item() for a, b in zip(actual, expected, strict=True)]
    return max(differences) / max(b.abs().max().item() for b in expected)


def texts(plan):
    return {name: repr(style).replace("wiseParallel", "") for name, style in plan.items()}


def sharded_run(model, plan, x, ranks=3, blocks=lambda model: [model]):
    """Compares with one process. Returns the blocks' collectives and their share of split bytes."""

    def run(module):
        torch.manual_seed(1)
        output = module(x)
        output.sin().sum().backward()
        return [output], [p.grad for p in module.parameters() if p.grad is not None]

    def rank(mesh):
        own = parallelize_module(copy.deepcopy(model), mesh, plan)
        with counting_inside(blocks(own)) as counts:
            found = run(own)
        assert max(map(largest_error, found, expected)) < 1e-5
        return counts, share_sharded(blocks(own))

    expected = run(copy.deepcopy(model))
    return on_mesh(rank, (ranks,))[0]
