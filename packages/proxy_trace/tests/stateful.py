"""A model with state of many kinds, and the comparison of a graph with it."""

import pickle
import types

import numpy as np
import pytest
import torch
from torch import nn

static_sizes = pytest.mark.parametrize("mode", ["real", "fake"])

GAIN = 2.0
X = torch.arange(12.0).view(4, 3).sin()


class Noise(nn.Module):
    """In evaluation mode it calls nothing of PyTorch's."""

    def forward(self, x):
        return x + torch.randn_like(x) if self.training else x


class Model(nn.Module):
    power = 1

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.25))
        self.noise, self.unused = Noise(), nn.Dropout()
        self.config = types.SimpleNamespace(shifts=[1.0], title="a")
        self.table, self.activation, self.w0 = np.ones(3, "float32"), torch.tanh, 1.0
        self.mask, self.calls = None, 0

    def forward(self, x):
        self.calls += 1
        y = self.noise(self.layers(x)) * torch.from_numpy(self.table) * getattr(self, f"w{0}")
        y = y if self.mask is None else y * self.mask
        self.last = self.activation(y * GAIN + sum(self.config.shifts)) ** self.power
        return self.last


def assert_agree(module, function, x=X):
    outcomes = []
    for run in (module, function):
        torch.manual_seed(1)
        outcomes.append([run(x), run(x)])
    torch.testing.assert_close(*outcomes)


def pickled(value):
    return pickle.loads(pickle.dumps(value))


def training_step(model, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, **options)

    def step(x):
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()

    return step, optimizer
