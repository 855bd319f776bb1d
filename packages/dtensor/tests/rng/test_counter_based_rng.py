"""Counter-based numbers: the same on every mesh, and well distributed."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from oracle import S0, S1, P, R, arrangements, on_every_device, on_mesh, place, seeded_product
from torch import distributions
from torch.utils.checkpoint import checkpoint

import dtensor
import funcol
from dtensor import Shard, ShardingError, counter_based_rng
from dtensor._rng.counter import philox

COUNT = 100_000


def drawn(fn, dtype=torch.float64):
    def rank(mesh):
        with counter_based_rng(1):
            x = dtensor.empty(COUNT, dtype=dtype, device_mesh=mesh, placements=[S0])
            return fn(x).full_tensor().cpu()

    return on_mesh(rank, (1,))[0]


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        (0, 0, 0x6CD10DF2_FF1DAE59),
        (-1, 0xFFFFFFFF, 0xAB4FD7AD_2C3F628B),
        (0x85A308D3_243F6A88 - 2**64, 0x13198A2E, 0xF62A4C12_DD7CE038),
    ],
)
def test_known_answers_of_philox(counter, key, expected):
    assert philox(torch.tensor(counter), torch.tensor(key)).item() % 2**64 == expected


@on_every_device
def test_values_are_the_same_on_every_mesh():
    def program(mesh, where):
        x = place(torch.full((5, 6), 0.5), mesh, where)
        torch.manual_seed(4 + funcol.get_rank())
        with counter_based_rng():
            results = [
                *(torch.rand_like(x), torch.rand_like(x), torch.randn_like(x.t()), F.dropout(x)),
                *(torch.randn_like(x, dtype=torch.complex64), torch.bernoulli(x)),
                *(torch.multinomial(x, 2), torch.multinomial(x, 4, True), torch.poisson(x)),
                x.random_(100),
            ]
        return [result.tolist() for result in results]

    expected = on_mesh(lambda mesh: program(mesh, R), (1,))[0]
    assert expected[0] != expected[1]
    for shape in [(3,), (2, 2)]:
        cases = [where for (where,) in seeded_product([arrangements((5, 6), shape)], 5)]
        cases += [[P] * len(shape), [S0] * len(shape)]
        found = on_mesh(lambda mesh, cases=cases: [program(mesh, w) for w in cases], shape)
        assert found == [[expected] * len(cases)] * len(found)


@on_every_device
def test_large_tensors_do_not_depend_on_the_pieces():
    def rank(mesh):
        with counter_based_rng(3), dtensor.strict():
            return dtensor.rand(300, 500, device_mesh=mesh, placements=where).full_tensor()

    where = [R]
    expected = on_mesh(rank, (1,))[0]
    for where in ([S1], [Shard(0, period=6)]):
        assert torch.equal(on_mesh(rank)[1], expected), where


@on_every_device
def test_a_seed_holds_for_the_block_only(device):
    def rank(mesh):
        def draw(seed):
            with counter_based_rng(seed):
                return dtensor.rand(4, device_mesh=mesh).tolist()

        state = torch.get_rng_state if device == "cpu" else torch.cuda.get_rng_state
        before = state()
        assert draw(1) == draw(1) != draw(2)
        assert torch.equal(state(), before)
        assert draw(None) != draw(None)
        torch.manual_seed(0)
        after = dtensor.rand(4, device_mesh=mesh).to_local()
        torch.manual_seed(0)
        assert torch.equal(after, torch.rand(4, device=device))
        with pytest.raises(ShardingError, match="integer"):
            draw(0.5)

    on_mesh(rank)


@on_every_device
@pytest.mark.parametrize(
    ("fn", "law"),
    [
        (lambda x: x.uniform_(-1, 3), distributions.Uniform(-1, 3)),
        (lambda x: x.normal_(1, 2), distributions.Normal(1, 2)),
        (lambda x: x.log_normal_(0, 1), distributions.LogNormal(0, 1)),
        (lambda x: x.cauchy_(1, 2), distributions.Cauchy(1, 2)),
        (lambda x: x.exponential_(3), distributions.Exponential(3)),
        (lambda x: x.long().random_().double(), distributions.Uniform(0, 2.0**63)),
        (
            lambda x: x.long().random_(-(2**63), None).double(),
            distributions.Uniform(-(2.0**63), 2.0**63),
        ),
        (
            lambda x: torch.randn_like(x, dtype=torch.complex128).imag,
            distributions.Normal(0, math.sqrt(0.5)),
        ),
    ],
)
def test_continuous_distributions(fn, law):
    quantiles = law.cdf(drawn(fn))
    distance = (quantiles.sort().values - torch.arange(COUNT) / COUNT).abs().max()
    assert distance < 1.95 / math.sqrt(COUNT)  # Kolmogorov's bound at 0.1 %.
    for lag in (1, 2, 256, 2**16):
        pairs = torch.stack([quantiles[lag:], quantiles[:-lag]])
        assert pairs.corrcoef()[0, 1].abs() < 4 / math.sqrt(COUNT - lag)


def rising(x):
    return x.fill_(1)[:, None] * torch.arange(3, device=x.device)


@on_every_device
@pytest.mark.parametrize(
    ("fn", "chances"),
    [
        (lambda x: x.bernoulli_(0.3), [0.7, 0.3]),
        (lambda x: torch.bernoulli(x.fill_(0.1)), [0.9, 0.1]),
        (lambda x: x.bool().random_(), [0.5, 0.5]),
        (lambda x: x.random_(1, 4), [0, 1 / 3, 1 / 3, 1 / 3]),
        (lambda x: x.geometric_(0.4).clamp(max=3), [0, 0.4, 0.24, 0.36]),
        (lambda x: rising(x).multinomial(1), [0, 1 / 3, 2 / 3]),
        (lambda x: rising(x).multinomial(2, True), [0, 1 / 3, 2 / 3]),
    ],
)
def test_discrete_distributions(fn, chances):
    values = drawn(fn).long().flatten()
    found = values.bincount() / len(values)
    torch.testing.assert_close(found, torch.tensor(chances), rtol=0, atol=2 / math.sqrt(COUNT))


@on_every_device
def test_half_precision_stays_below_the_upper_bound():
    assert 0.99 < drawn(lambda x: x.uniform_(), torch.bfloat16).max() < 1


@on_every_device
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("forward", [contextlib.nullcontext, counter_based_rng])
@pytest.mark.parametrize("backward", [contextlib.nullcontext, counter_based_rng])
def test_checkpointing_repeats_the_mask(reentrant, forward, backward):
    def rank(mesh):
        torch.manual_seed(funcol.get_rank())
        x = place(torch.ones(8, 9, requires_grad=True), mesh, S0)
        with forward():
            y = checkpoint(lambda x: F.dropout(F.dropout(x)), x, use_reentrant=reentrant)
        with backward():
            y.sum().backward()
        assert torch.equal(x.grad, y)

    on_mesh(rank)
