"""`infer_plan` beyond pairs of linear layers: any product, and the parameters between two."""

import copy

import pytest
import torch
import torch.nn.functional as F
from inferring import Net, X, attend, heads, sharded_run, texts
from torch import nn

import dtensor
from dtensor.parallel import infer_plan

IMAGES = torch.randn(2, 3, 6, 6, generator=torch.Generator().manual_seed(0))


class Holding(nn.Module):
    """Parameters of these shapes, named a, b, c and so on, and a function that uses them."""

    def __init__(self, function, *shapes):
        super().__init__()
        self.function = function
        for name, shape in zip("abcdefgh", shapes, strict=False):
            self.register_parameter(name, nn.Parameter(torch.randn(shape) / 3))

    def forward(self, x):
        return self.function(x, *self.parameters())


class Attending(nn.MultiheadAttention):
    def __init__(self, call, **options):
        super().__init__(12, 3, **options)
        self.call = call

    def forward(self, x):
        output, weights = self.call(super().forward, x)
        return output if weights is None else output + weights.sum()


class Scaled(nn.Linear):
    def forward(self, x):
        return F.linear(x, 2 * self.weight.float(), self.bias).tanh()


def by_heads(x, inward, outward):
    q, k, v = torch.einsum("bld,dnhe->nbhle", x, inward)
    return torch.einsum("bhle,hed->bld", F.scaled_dot_product_attention(q, k, v), outward)


def scanned(select, x, inward, taps, step, decay, outward):
    hidden, gate = (x @ inward).chunk(2, -1)
    hidden = F.conv1d(hidden.mT, taps, padding=1, groups=20)[..., :-1].mT.sigmoid()
    low, scale = select(hidden).split([2, 1], -1)
    state, states = torch.zeros(len(x), 20), []
    for at in range(x.size(1)):
        kept = (-decay.exp() * F.softplus(low[:, at] @ step)).exp()
        states.append(state := state * kept + hidden[:, at] * scale[:, at])
    return (torch.stack(states, 1) * gate) @ outward


class Mixer(Holding):
    def __init__(self):
        super().__init__(scanned, (12, 40), (20, 1, 2), (2, 20), (20,), (20, 12))
        self.select = nn.Linear(20, 3)

    def forward(self, x):
        return scanned(self.select, x, *self.parameters(recurse=False))


def convolutions(*between, last=nn.Conv2d):
    return nn.Sequential(nn.Conv2d(3, 20, 3, padding=1), *between, last(20, 4, 3))


def normed(norm):
    return nn.Sequential(nn.Linear(12, 20), norm, nn.Linear(20, 12))


# The model, its input, and the all-reduces of its forward pass.
CASES = {
    "matrices": (lambda: Holding(lambda x, a, b: (x @ a).relu() @ b.T, (12, 20), (12, 20)), X, 1),
    "heads as a dimension": (lambda: Holding(by_heads, (12, 3, 3, 4), (3, 4, 12)), X, 1),
    "a subclass": (lambda: nn.Sequential(Scaled(12, 20), Scaled(20, 12)), X, 1),
    "convolutions": (lambda: convolutions(nn.ReLU()), IMAGES, 1),
    "a transposed one": (lambda: convolutions(nn.PReLU(20), last=nn.ConvTranspose2d), IMAGES, 1),
    "a batch norm": (lambda: convolutions(nn.BatchNorm2d(20), nn.MaxPool2d(2)).eval(), IMAGES, 1),
    "a group norm": (lambda: convolutions(nn.GroupNorm(5, 20)), IMAGES, 1),
    "depthwise": (lambda: convolutions(nn.Conv2d(20, 20, 3, groups=20), nn.GELU()), IMAGES, 1),
    "self-attention": (lambda: Attending(lambda f, x: f(x, x, x, need_weights=False)), X, 1),
    "cross-attention": (
        lambda: Attending(lambda f, x: f(x, y := x.flip(0), y, need_weights=False)),
        X,
        1,
    ),
    "keys of another width": (
        lambda: Attending(
            lambda f, x: f(x, x[..., :5], x[..., 5:], need_weights=False), kdim=5, vdim=7
        ),
        X,
        1,
    ),
    "its weights too": (lambda: Attending(lambda f, x: f(x, x, x), batch_first=True), X, 1),
    "an RMS norm": (lambda: normed(nn.RMSNorm(20)), X, 2),
    "a state-space mixer": (Mixer, X, 2),
}


@pytest.mark.parametrize("case", CASES)
def test_every_weight_is_sharded(case):
    build, x, count = CASES[case]
    plan = infer_plan(model := build(), 3, (x,))
    pasted = eval(str(plan), vars(dtensor) | vars(dtensor.parallel))
    counts, share = sharded_run(model, pasted, x)
    assert counts == [{"all_reduce": count}], plan
    assert share > 0.97, plan
    assert not plan.left_whole


def test_a_layer_norm_across_the_features():
    plan = infer_plan(model := normed(nn.LayerNorm(20)), 3, (X,))
    assert texts(plan)["1"] == "ShardParameters({'weight': Shard(dim=0), 'bias': Shard(dim=0)})"
    assert sum(sharded_run(model, plan, X)[0][0].values()) == 2


def test_latent_attention_is_split_by_its_heads():
    def latent(x, q, down, up, out):
        k, v = heads(up(F.rms_norm(down(x), [16])), 8).chunk(2, -1)
        return out(attend(heads(q(x)), k, v))

    model = Net(latent, (12, 12), (12, 16), (16, 24), (12, 12))
    plan = infer_plan(model, 3, (X,))
    assert texts(plan) == {"a": "Col(unit=4)", "c": "Col(unit=8)", "d": "Row(unit=4)"}
    assert sharded_run(model, plan, X)[0] == [{"all_reduce": 1}]


def separate(x, q, k, v, out):
    return out(attend(*(heads(layer(x)) for layer in (q, k, v))))


def fused(x, both, out):
    keys = (both.out_features - out.in_features) // 2
    return out(attend(*map(heads, both(x).split([out.in_features, keys, keys], -1))))


@pytest.mark.parametrize(("queries", "keys", "ranks"), [(4, 2, 4), (6, 2, 4), (6, 3, 6)])
def test_ranks_share_a_key_head(queries, keys, ranks):
    q, k, unit = 4 * queries, 4 * keys, 4 * queries // keys
    plan = infer_plan(model := Net(separate, (12, q), (12, k), (12, k), (q, 12)), ranks, X)
    assert texts(plan) == {
        "a": f"Col(unit={unit}, group_size=2, inner_unit=4)",
        "b": "Col(unit=4, group_size=2)",
        "c": "Col(unit=4, group_size=2)",
        "d": f"Row(unit={unit}, group_size=2, inner_unit=4)",
    }
    assert sharded_run(model, plan, X, ranks)[0] == [{"all_reduce": 1}]


@pytest.mark.parametrize(("queries", "keys", "ranks"), [(4, 2, 4), (8, 2, 4), (5, 1, 3)])
def test_ranks_share_a_key_head_of_a_fused_weight(queries, keys, ranks):
    model = Net(fused, (12, 4 * queries + 8 * keys), (4 * queries, 12))
    plan = infer_plan(model, ranks, X)
    assert (plan["a"].group_size, plan["a"].gathers_group) == (ranks // keys, True)
    counts, share = sharded_run(model, plan, X, ranks)
    assert counts == [{"all_gather_into_tensor": 1, "all_reduce": 1}]
    assert share > 0.97


def test_a_large_layer_with_no_partner_is_gathered():
    with torch.device("meta"):
        model = Net(lambda x, a, b: b(a(x).flip(-1)), (512, 512), (512, 4))
    plan = infer_plan(model, 2, torch.zeros(1, 512))
    assert texts(plan) == {"a": "Col(output_layouts=Replicate())"}


def test_a_module_that_did_not_run_lies_as_its_like():
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.own = Net(separate, *[(12, 12)] * 4)
            self.other, self.alone = copy.deepcopy(self.own), nn.Linear(12, 12)

        def forward(self, x):
            return self.own(x)

    plan = infer_plan(Decoder(), 3, X)
    assert repr(plan["other.d"]) == "RowwiseParallel(unit=4)"
    assert plan.left_whole == {"alone.weight": "the example does not use it"}
