"""`fully_shard` against one process that trains on the whole batch."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from oracle import (
    S0,
    S1,
    R,
    assert_same,
    collectives,
    device_type,
    here,
    on_every_device,
    on_mesh,
    place,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

from dtensor import DTensor, Shard, init_device_mesh
from dtensor.parallel import (
    ColwiseParallel,
    MixedPrecisionPolicy,
    RowwiseParallel,
    fully_shard,
    parallelize_module,
)

pytestmark = on_every_device

FEEDS = ["global", "own", "same"]
PLAN = {"blocks.*.up": ColwiseParallel(period=6, unit=2), "blocks.*.down": RowwiseParallel(unit=2)}


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(5), nn.Linear(5, 12), nn.Linear(6, 5)
        self.scale, self.shift = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.ones(1))
        self.unused = nn.Parameter(torch.ones(3))
        self.norm.bias.requires_grad_(False)
        self.dropout, self.recompute = dropout, None

    def inner(self, x):
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        return F.dropout(self.down(gate.tanh() * value), self.dropout) * self.scale + self.shift

    def forward(self, x):
        return x + (self.recompute(self.inner, x) if self.recompute else self.inner(x))


class Model(nn.Module):
    """It has tied, frozen, unused, 0-dim and tiny parameters, and calls a block twice."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 5), nn.Linear(5, 7)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(2))
        self.head.weight = self.embed.weight
        self.recompute = None
        self.double()

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in (*self.blocks, self.blocks[0]):
            x = self.recompute(block, x) if self.recompute else block(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), tokens.roll(1, 1).flatten())


def shard(model, mesh, groups=lambda model: model.blocks, **options):
    for group in (*groups(model), model):
        fully_shard(group, mesh=mesh, **options)
    return model


def fed(batch, mesh, feed):
    if feed == "global":
        return place(batch, mesh, [S0] * mesh.ndim)
    return batch.chunk(mesh.size())[mesh.ranks.index(mesh.get_rank())] if feed == "own" else batch


def train(model, batches, before=lambda model, index: None):
    """Two steps of two micro-batches. Returns the losses, the last gradients and the weights."""
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.01), []
    torch.manual_seed(1)
    for _ in range(2):
        optimizer.zero_grad()
        for index, batch in enumerate(batches):
            before(model, index)
            losses.append(model(batch))
            losses[-1].backward()
        optimizer.step()
    return losses, [p.grad for p in model.parameters()], list(model.state_dict().values())


def lies(tensor):
    return tensor.device_mesh, tensor.placements, tensor.split_order


def compare(model, prepare, feed, shape=(2,), names=None, rows=4, data=None, **options):
    model, batches = here(model), here(torch.randint(7, (2, rows, 3)))
    expected = train(copy.deepcopy(model), batches)

    def rank(mesh):
        own = prepare(copy.deepcopy(model), mesh)
        given = [fed(batch, mesh[data] if data else mesh, feed) for batch in batches]
        losses, *state = train(own, given, **options)
        assert list(own.state_dict()) == list(model.state_dict())
        assert own.head.weight is own.embed.weight
        assert all(isinstance(loss, DTensor) == (feed == "global") for loss in losses)
        for p in own.parameters():
            assert p.grad is None or lies(p.grad) == lies(p)
        assert_same(state, expected[1:])
        if feed != "own":
            assert_same(losses, expected[0])

    on_mesh(rank, shape, names)


@pytest.mark.parametrize("feed", FEEDS)
def test_training_gives_one_process_results(feed):
    rows = 6 if feed == "own" else 2  # The last rank has no row of a global batch.
    compare(Model(0.0 if feed == "own" else 0.3), shard, feed, (3,), rows=rows)


@pytest.mark.parametrize("feed", ["global", "own"])
def test_hybrid_sharding(feed):
    compare(
        Model(),
        shard,
        feed,
        (2, 2),
        before=lambda model, index: model.set_requires_all_reduce(index == 1),
    )


@pytest.mark.parametrize(
    ("feed", "names", "data"),
    [("global", ("dp", "tp"), "dp"), ("global", ("tp", "dp"), None), ("own", ("dp", "tp"), "dp")],
)
def test_with_tensor_parallelism(feed, names, data):
    def prepare(model, mesh):
        shard(parallelize_module(model, mesh["tp"], PLAN), mesh["dp"])
        assert model.blocks[0].up.weight.to_local().shape[0] == (4, 2)[mesh.get_local_rank("tp")]
        return model

    compare(Model(0.0 if feed == "own" else 0.3), prepare, feed, (2, 2), names, data=data)


@pytest.mark.exhaustive
def test_hybrid_sharding_with_tensor_parallelism():
    def prepare(model, mesh):
        return shard(parallelize_module(model, mesh["tp"], PLAN), mesh["copies", "dp"])

    compare(Model(), prepare, "own", (2, 2, 2), ("copies", "dp", "tp"), data=("copies", "dp"))


def test_a_batch_that_is_global_along_only_one_dimension():
    compare(Model(), shard, "global", (2, 2), ("copies", "dp"), data="dp")


VARIANTS = {
    "tied units": {"groups": lambda m: [m.embed, *m.blocks, m.head]},
    "tied unit and root": {"groups": lambda m: [m.head]},
    "lists": {"groups": lambda m: [[m.embed, m.head], list(m.blocks)]},
    "one unit": {"groups": lambda m: []},
    "kept": {"reshard_after_forward": False},
    "columns": {"shard_placement_fn": lambda p: S1 if p.ndim == 2 else R},
    "periods": {"shard_placement_fn": lambda p: Shard(0, period=4) if p.numel() == 60 else None},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_ways_to_wrap(variant):
    compare(Model(), functools.partial(shard, **VARIANTS[variant]), "own")


@pytest.mark.parametrize("feed", ["global", "own"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("where", ["around", "inside"])
def test_activation_checkpointing(where, reentrant, feed):
    model = Model(0.0 if feed == "own" else 0.3)
    for module in [model] if where == "around" else model.blocks:
        module.recompute = functools.partial(checkpoint, use_reentrant=reentrant)
    compare(model, shard, feed)


@pytest.mark.parametrize("feed", ["global", "own"])
def test_accumulating_without_communication(feed):
    def before(model, index):
        model.set_requires_gradient_sync(index == 1)
        model.set_reshard_after_backward(False)  # What is kept over a step is stale.

    compare(Model(), shard, feed, before=before)


def on_a_real_rank(feed, reentrant):
    """The model and a rank's own batches start on the CPU. CUDA's backward has its own thread."""
    mesh, model = init_device_mesh(device_type(), (2,)), Model(0.3 if feed == "global" else 0.0)
    model.recompute = functools.partial(checkpoint, use_reentrant=reentrant)
    batches = torch.randint(7, (2, 4, 3))
    expected = train(here(copy.deepcopy(model)), here(batches))
    found = train(shard(model, mesh), [fed(batch, mesh, feed) for batch in batches])
    assert_same(found[1:], expected[1:])


@pytest.mark.parametrize(("feed", "reentrant"), [("global", False), ("own", True)])
def test_real_ranks(on_ranks, feed, reentrant):
    on_ranks(on_a_real_rank, feed, reentrant)


def stack():
    blocks = (nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)) for _ in range(3))
    return here(nn.Sequential(*blocks))


@pytest.mark.parametrize("feed", ["global", "own"])
def test_a_unit_costs_three_collectives(feed):
    model, x = stack(), here(torch.randn(4, 4))

    def rank(mesh):
        own, batch = shard(copy.deepcopy(model), mesh, list), fed(x, mesh, feed)
        output, forward = collectives(lambda: own(batch))
        _, backward = collectives(lambda: output.backward(torch.ones_like(output)))
        assert forward == {"all_gather_into_tensor": 3}
        assert backward == {"all_gather_into_tensor": 3, "reduce_scatter_tensor": 3}
        own.set_requires_gradient_sync(False)
        own.set_reshard_after_forward(False)
        own.set_reshard_after_backward(False)
        for expected in ({"all_gather_into_tensor": 3}, {}):
            assert collectives(lambda: own(batch).backward(torch.ones_like(output)))[1] == expected

    on_mesh(rank)


@pytest.mark.parametrize("feed", ["global", "own"])
@pytest.mark.parametrize("how", ["autocast", "policy"])
def test_bfloat16(how, feed):
    model, x = stack(), here(torch.randn(4, 4))
    autocast = functools.partial(torch.autocast, device_type(), torch.bfloat16)
    reference = copy.deepcopy(model)
    with autocast():
        expected = reference(x)
    expected.float().square().mean().backward()

    def rank(mesh):
        policy = MixedPrecisionPolicy(torch.bfloat16 if how == "policy" else None, torch.float32)
        own = shard(copy.deepcopy(model), mesh, list, mp_policy=policy)
        with autocast(enabled=how == "autocast"):
            output = own(fed(x, mesh, feed))
        assert_same(output, expected if feed == "global" else fed(expected, mesh, feed))
        output.float().square().mean().backward()
        for found, wanted in zip(own.parameters(), reference.parameters(), strict=True):
            assert found.dtype == found.grad.dtype == torch.float32
            # Each rank's term is rounded to 8 bits.
            assert (found.grad.full_tensor() - wanted.grad).norm() < wanted.grad.norm() / 64

    on_mesh(rank)
