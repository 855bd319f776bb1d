"""The model and the meshes that the tests of `explain` share."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from dtensor import DeviceMesh
from dtensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    parallelize_module,
)

NAMES = ("dp", "tp")
VOCABULARY, WIDTH, HIDDEN = 11, 6, 7


@torch.library.custom_op("explain_test::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x * 2


opaque.register_fake(torch.empty_like)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        hidden = self.up(self.norm(x))
        hidden = F.dropout(hidden, 0.1)
        return x + self.down(hidden)


class Model(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens, scale=1.0):
        return self.head(self.blocks(self.embed(tokens))) * scale


PLAN = {
    "embed": RowwiseParallel(),
    "blocks.*.up": ColwiseParallel(),
    "blocks.*.down": RowwiseParallel(),
    "head": ColwiseParallel(),
}


def absent_mesh(*shape):
    grid = torch.arange(math.prod(shape)).view(shape)
    return DeviceMesh("cpu", grid, mesh_dim_names=NAMES[-len(shape) :])


def tokens(batch=3):
    return torch.arange(batch * 5).view(batch, 5) % VOCABULARY


def meta_model(mesh, depth=2):
    with torch.device("meta"):
        return parallelize_module(Model(depth), mesh["tp"], PLAN)


def sent(report):
    return [(c.kind, c.bytes, c.ranks) for c in report.collectives]
