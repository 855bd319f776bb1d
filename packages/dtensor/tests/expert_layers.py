"""Layers of experts in each form that `ExpertParallel` takes, and calls to try them on."""

import copy
from typing import NamedTuple

import torch
from oracle import S0, R, here, on_mesh, place
from torch import nn
from transformers import GptOssConfig, MixtralConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from dtensor.parallel import ExpertParallel, parallelize_module

WIDTH, HIDDEN, TOKENS, CHOICES = 8, 12, 7, 2


class SortedExperts(nn.Module):
    """Takes rows that are sorted by expert, and may be padded, as torchtitan's experts do."""

    def __init__(self, count, is_grouped):
        super().__init__()
        self.w1 = nn.Parameter(torch.empty(count, HIDDEN, WIDTH))
        self.w2 = nn.Parameter(torch.empty(count, WIDTH, HIDDEN))
        self.w3 = nn.Parameter(torch.empty(count, HIDDEN, WIDTH))
        self.is_grouped = is_grouped

    def forward(self, rows, counts):
        if self.is_grouped:
            ends = counts.cumsum(0, dtype=torch.int32)
            gate, up = (
                torch._grouped_mm(rows, w.float().mT, offs=ends) for w in (self.w1, self.w3)
            )
            return torch._grouped_mm(gate.sigmoid() * up, self.w2.transpose(-2, -1), offs=ends)
        used = int(counts.sum())
        results = [
            ((x @ self.w1[e].T).sigmoid() * (x @ self.w3[e].T)) @ self.w2[e].T
            for e, x in enumerate(rows[:used].split(counts.tolist()))
        ]
        return torch.cat([*results, rows.new_zeros(len(rows) - used, WIDTH)])


class NormedExperts(nn.Module):
    """No gate, a norm that all experts share, and a buffer with an entry for each."""

    def __init__(self, count):
        super().__init__()
        self.up = nn.Parameter(torch.empty(count, HIDDEN, WIDTH))
        self.down = nn.Parameter(torch.empty(count, WIDTH, HIDDEN))
        self.norm = nn.LayerNorm(WIDTH)
        self.register_buffer("scale", torch.arange(1.0, count + 1))

    def forward(self, tokens, ids, weights):
        hidden = torch.einsum("tkfh,th->tkf", self.up[ids], tokens).tanh()
        results = self.norm(torch.einsum("tkhf,tkf->tkh", self.down[ids], hidden))
        return (results * (weights * self.scale[ids]).unsqueeze(-1)).sum(1)


def layer_of(kind, count=4):
    """`kind` is "normed", or a family and how it multiplies, as in "mixtral eager"."""
    family, _, way = kind.partition(" ")
    sizes = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_local_experts": count}
    if family == "mixtral":
        layer = MixtralExperts(MixtralConfig(**sizes, experts_implementation=way))
    elif family == "gpt_oss":
        layer = GptOssExperts(GptOssConfig(**sizes, experts_implementation=way))
    elif family == "normed":
        layer = NormedExperts(count).double()
    else:
        layer = SortedExperts(count, way != "eager")
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.3)
    return layer


def call_of(layer, routing="mixed", tokens=TOKENS):
    """The arguments of a call. A `routing` that is a number sends every token to that expert."""
    count, dtype = len(stack := next(layer.parameters())), stack.dtype
    ids = torch.randint(count, (tokens, CHOICES))
    ids = ids if routing == "mixed" else ids.fill_(routing % count)
    if isinstance(layer, SortedExperts):
        return torch.randn(tokens, WIDTH), ids[:, 0].bincount(minlength=count)
    return torch.randn(tokens, WIDTH, dtype=dtype), ids, torch.rand(tokens, CHOICES, dtype=dtype)


class Setup(NamedTuple):
    """A mesh whose dimensions are "ep" and "tp", a style, and how the tokens lie; None is plain."""

    shape: tuple[int, ...]
    style: ExpertParallel
    tokens: list | None = None

    def run(self, fn):
        return on_mesh(fn, self.shape, ("ep", "tp")[: len(self.shape)])

    def shard(self, layer, mesh):
        return parallelize_module(here(copy.deepcopy(layer)), mesh, self.style)

    def place(self, call, mesh):
        return [place(x, mesh, self.tokens if x.ndim == 2 else None) for x in tracked(call)]


BOTH = ExpertParallel(experts="ep", hidden="tp")
SETUPS = {
    "replicated on 2": Setup((2,), ExpertParallel()),
    "replicated on 3": Setup((3,), ExpertParallel(), [R]),
    "sharded on 2": Setup((2,), ExpertParallel(), [S0]),
    "sharded on 3": Setup((3,), ExpertParallel(), [S0]),
    "hidden on 2": Setup((2,), ExpertParallel(hidden=True)),
    "hidden on 3": Setup((3,), ExpertParallel(hidden=True), [R]),
    "hidden, sharded": Setup((2,), ExpertParallel(hidden=True), [S0]),
    "both, replicated": Setup((2, 2), BOTH),
    "both, sharded": Setup((2, 2), BOTH, [S0, R]),
    "both, sharded twice": Setup((2, 2), BOTH, [S0, S0]),
    "sharded across": Setup((2, 2), ExpertParallel(experts="ep"), [R, S0]),
    "sharded along and across": Setup((2, 2), ExpertParallel(experts="ep"), [S0, S0]),
}


def tracked(call):
    return [x.clone().requires_grad_(x.is_floating_point()) for x in call]


def step(layer, call):
    """The result of a call, and the gradients of its arguments and of the parameters."""
    layer.zero_grad()
    result = layer(*call)
    result.square().sum().backward()
    return result, [x.grad for x in (*call, *layer.parameters()) if x.requires_grad]
