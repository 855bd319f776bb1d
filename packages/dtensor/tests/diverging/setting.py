"""The model and the batches that the programs share, and the lists that they join."""

import torch
from torch import nn

from dtensor import DTensor, Shard, distribute_tensor
from dtensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    parallelize_module,
)

PROGRAMS, ON_PROCESSES = [], []
PLAN = {"up": ColwiseParallel(), "down": RowwiseParallel()}


def program(function):
    PROGRAMS.append(function)
    return function


class Model(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.norm, self.drop = nn.Embedding(11, 8), nn.LayerNorm(8), nn.Dropout(dropout)
        self.up, self.down, self.head = nn.Linear(8, 12), nn.Linear(12, 8), nn.Linear(8, 11)
        self.register_buffer("shift", torch.randn(8))

    def forward(self, tokens):
        x = self.drop(self.embed(tokens) + self.shift)
        return self.head(x + self.down(self.up(self.norm(x)).relu()))


def seeded(seed, make):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return make()


def batch(seed):
    return seeded(seed, lambda: torch.randint(11, (4, 5)))


def loss_of(model, tokens, labels=None):
    labels = tokens.roll(1, 1) if labels is None else labels
    return nn.functional.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())


def train(model, seeds):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for seed in seeds:
        optimizer.zero_grad()
        loss_of(model, batch(seed)).backward()
        optimizer.step()
    return model


def assert_same_state(model, wanted):
    state = {
        name: value.full_tensor() if isinstance(value, DTensor) else value
        for name, value in model.state_dict().items()
    }
    torch.testing.assert_close(state, wanted.state_dict())


def split(mesh, plan=PLAN, **options):
    return parallelize_module(seeded(0, lambda: Model(**options)), mesh, plan)


def rows(mesh):
    return distribute_tensor(torch.arange(8.0).view(4, 2), mesh, [Shard(0)])
