"""The benchmarks' model: a Llama-like stack of blocks, with a key-value cache."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HIDDEN, HEAD, DEPTH = 512, 1536, 64, 8


def rotate(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x, rotation, past):
        batch, length, _ = x.shape
        normed = self.attention_norm(x)
        q, k, v = (
            layer(normed).view(batch, length, -1, HEAD).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        if rotation is not None:
            q, k = rotate(q, *rotation), rotate(k, *rotation)
        if past is not None:
            k, v = torch.cat((past[0], k), 2), torch.cat((past[1], v), 2)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=past is None)
        x = x + self.o(heads.transpose(1, 2).reshape(batch, length, -1))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed)), (k, v)


class Stack(nn.Module):
    def __init__(self, rotary):
        super().__init__()
        self.rotary = rotary
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))

    def forward(self, x, cache=None):
        """The output and the new cache. With a cache, `x` is one token."""
        rotation, kept = None, []
        if self.rotary:
            start = 0 if cache is None else cache[0][0].size(2)
            rates = 10000 ** -torch.arange(0, 1, 2 / HEAD).repeat(2)
            angles = torch.arange(start, start + x.size(1))[:, None] * rates
            rotation = angles.cos(), angles.sin()
        for block, past in zip(self.blocks, cache or [None] * DEPTH, strict=True):
            x, present = block(x, rotation, past)
            kept.append(present)
        return x, kept


def build(rotary=False):
    torch.manual_seed(0)
    return Stack(rotary)
