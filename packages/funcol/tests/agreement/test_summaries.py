"""Summaries and labels: what they tell apart, and that the engine and its twin agree."""

import math
import random

import pytest
import torch

from funcol._agreement import labels, summaries
from funcol._agreement.ledger import Ledger
from funcol._agreement.summaries import Summary
from funcol._agreement.verdict import COARSE, FINE
from funcol._check import LEEWAY, stamps_agree

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64)
SHAPES = ((), (1,), (31,), (32,), (5, 13), (3, 11_000))


def sample(shape, dtype, seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return values.to(dtype) if dtype.is_floating_point else (values > 0).to(dtype)


def of(tensor):
    return Summary.of(summaries.of_tensor(tensor))


def by_operators(tensor):
    return Summary.of(summaries.finished(summaries.begun(tensor)))


def share(one, other):
    return of(one).distance(of(other)) / of(one).norm


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_the_engine_and_its_twin_agree(dtype, shape):
    x = sample(shape, dtype)
    assert summaries.quickly(x) is not None
    assert of(x).distance(by_operators(x)) <= 1e-5 * of(x).norm
    if dtype.is_floating_point:
        assert of(x).norm == pytest.approx(x.double().norm().item(), rel=1e-5)


@pytest.mark.parametrize("odd", [math.nan, math.inf, -3e38, 1e-40, 0.0])
@pytest.mark.parametrize("everywhere", [False, True])
def test_extreme_values(odd, everywhere):
    x = sample((70,), torch.float32)
    x[slice(None) if everywhere else 40] = odd
    assert of(x).distance(of(x.clone())) == 0
    assert of(x).distance(by_operators(x)) <= 1e-5 * of(x).norm
    assert everywhere or of(x).distance(of(x.roll(1))) > 0.01 * of(x).norm


def test_any_form_of_a_tensor_has_its_summary():
    x = sample((6, 7), torch.float32)
    assert of(x.T.contiguous().T) == of(x.clone().requires_grad_()) == of(x)
    assert of(torch.cat([x, x], 1)[:, 7:]) == of(x)
    z = torch.complex(x, x.flip(0))
    assert of(z.conj()) == of(z.conj().resolve_conj()) != of(z)
    assert share(x.to(torch.float8_e4m3fn), x.flip(0).to(torch.float8_e4m3fn)) > 0.1
    assert of(x[0].expand(2**40, 7)).norm == pytest.approx(x[0].norm().item())
    assert of(x[:0]).distance(of(x[:0, :3])) == math.inf


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_last_bits_are_near_and_rows_in_another_order_are_not(dtype):
    precision = FINE if dtype == torch.float32 else COARSE
    for seed in range(200):
        x = sample((8, 64), dtype, seed)
        noise = sample(x.shape, torch.float64, seed + 1000).sign() * torch.finfo(dtype).eps
        assert share(x, (x * (1 + noise)).to(dtype)) < precision.tolerated / 2
        if dtype == torch.float32:
            order = list(range(8))
            first, second = random.Random(seed).sample(order, 2)
            order[first], order[second] = second, first
            assert share(x, x[order]) > 10 * precision.tolerated


def test_a_shift_of_one_row_shows_about_as_large_as_it_is():
    x = sample((64, 64), torch.float32)
    for row in range(64):
        shifted = x.index_add(0, torch.tensor([row]), torch.full((1, 64), 0.125))
        assert 0.15 < of(x).distance(of(shifted)) < 3


@pytest.mark.parametrize("dtype", INTEGERS)
def test_every_integer_counts_and_so_does_its_place(dtype):
    found = {of(row.to(dtype)).exact for row in torch.eye(70)}
    assert len(found) == 70


def test_labels_are_derived_alike_and_stay_apart():
    rng = random.Random(0)
    for _ in range(100):
        given = [rng.randbytes(24) for _ in range(rng.randrange(4))]
        salt = rng.randrange(2**32)
        assert labels.derive(salt, *given) == labels.derive_in_python(salt, *given)
    pair = labels.pack(1, 1, 1, 0, 0), labels.pack(2, 2, 2, 0, 0)
    for _ in range(1000):  # As a residual stream meets itself.
        pair = [labels.derive(7, each, each) for each in pair]
    assert all(a != b for a, b in list(zip(*map(labels.unpack, pair), strict=True))[:3])
    assert labels.derive(7, *pair) != labels.derive(7, *pair[::-1])


def test_the_engine_makes_a_claim_as_its_twin_does():
    def state(ledger, claim):
        ledger.clock, label = 10**6, labels.ANONYMOUS  # The engine leaves the first ones alone.
        for value in (0.5, *(sample((5, 13), dtype) for dtype in (*FLOATS, *INTEGERS)), -3.0):
            label = claim(value, (0, 1), "a test", label)
        account = ledger.accounts[0, 1]
        return label, ledger.clock, bytes(account), list(account.claims)

    one, other = Ledger(0), Ledger(0)
    assert one.claim != one.expect_equal
    assert state(one, one.claim) == state(other, other.expect_equal)


@pytest.mark.parametrize("lane", range(4))
def test_stamps_agree_within_the_leeway_of_each_lane(lane):
    for stamp in (0, 2**64 - 1, 0x1234_FFFF_0000_8000):
        for step in (-LEEWAY - 1, -LEEWAY, LEEWAY - 1, LEEWAY):
            other = (stamp + (step << 16 * lane)) % 2**64
            assert stamps_agree([stamp, stamp, other]) == (-LEEWAY <= step < LEEWAY)
