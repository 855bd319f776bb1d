"""Products, sums and pointwise operators, forward and backward."""

import pytest
import torch
import torch.nn.functional as F
from oracle import (
    S0,
    S1,
    P,
    R,
    assert_same,
    check,
    check_all,
    collectives,
    on_every_device,
    on_mesh,
    place,
    sample,
)

from dtensor import Partial, Shard

pytestmark = on_every_device

MESHES = pytest.mark.parametrize("mesh_shape", [(3,), (2, 2)], ids=str)


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        (S0, R, S0),
        (R, S1, S1),
        (S1, S0, P),
        (S1, R, P),
        (P, R, P),
        (R, P, P),
        (Shard(1, period=3), Shard(0, period=3), P),
        (R, Shard(1, period=2), Shard(1, period=2)),
    ],
    ids=str,
)
def test_mm_without_communication(left, right, result):
    x, y = sample(5, 6), sample(6, 4)
    assert check(torch.mm, x, y, placements=[left, right], strict=True) == (result,)


def test_mm_on_a_grid_without_communication():
    x, y = sample(5, 3), sample(3, 7)
    options = {"mesh_shape": (2, 2), "strict": True}
    assert check(torch.mm, x, y, placements=[[S0, R], [R, S1]], **options) == (S0, S1)
    assert check(torch.mm, x, y, placements=[[S0, S1], [R, S0]], **options) == (S0, P)


@pytest.mark.parametrize(
    ("left", "right", "result"), [(S0, S0, S0), (S1, R, S1), (P, P, P), (P, R, P)], ids=str
)
def test_add_without_communication(left, right, result):
    x, y = sample(3, 5), sample(3, 5)
    assert check(torch.add, x, y, placements=[left, right], strict=True) == (result,)


@MESHES
@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (torch.mm, [(2, 6), (6, 5)]),
        (torch.mm, [(1, 1), (1, 4)]),
        (torch.matmul, [(2, 3, 4), (4, 2)]),
        (torch.add, [(2, 6), (2, 6)]),
        (torch.add, [(5, 1), (1, 4)]),
        (torch.mul, [(2, 6), (6,)]),
        (torch.mul, [(2, 6), ()]),
        (F.linear, [(2, 3, 4), (2, 4), (2,)]),
        (lambda b, x, y: torch.addmm(b, x, y, beta=2, alpha=3), [(1,), (4, 2), (2, 3)]),
        (torch.addcmul, [(4,), (2, 4), (2, 1)]),
    ],
)
@pytest.mark.sampled
def test_any_placements_give_the_plain_result(fn, shapes, mesh_shape):
    tensors = [sample(*shape) for shape in shapes]
    check_all(fn, *tensors, mesh_shape=mesh_shape, reductions=("sum", "avg", "max"), limit=20)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + 1,
        lambda x: 1 - x,
        lambda x: x * -2,
        lambda x: x * x,
        lambda x: x / 2,
        lambda x: 2 / (x + 0.125),
        lambda x: x.div(2, rounding_mode="floor"),
        lambda x: x.relu(),
        lambda x: x.long(),
        lambda x: x.bool(),
        lambda x: x.sum(),
        lambda x: x.mean(0),
        lambda x: x.amax(1),
        lambda x: x.prod(0),
        lambda x: x.where(x > 0, 1),
        lambda x: x.softmax(0),
        lambda x: x.norm(dim=0).sum(),
        lambda x: torch.ones_like(x) + x.new_ones(x.shape),
    ],
)
def test_a_pending_reduction_never_leaks(fn):
    check_all(fn, sample(2, 3), mesh_shape=(3,), reductions=("sum", "avg", "product", "min", "max"))


def test_an_integer_sum_stays_an_integer():
    x = sample(5, dtype=torch.int64)
    assert check(lambda a, b: a.sum() + b[0], x, x, placements=[S0, R], strict=True) == (P,)


def test_a_narrowing_cast_reduces_first():
    def rank(mesh):
        x = place(sample(4), mesh, P)
        assert not x.float().placements[0].is_partial()
        assert x.to(torch.complex128).placements == (P,)

    on_mesh(rank)


def test_reductions_over_a_sharded_dimension_are_left_pending():
    x = sample(5, 2)
    for fn, reduction in [(torch.sum, "sum"), (torch.mean, "sum"), (torch.amax, "max")]:
        assert check(fn, x, placements=[S0], strict="forward") == (Partial(reduction),)


def test_a_bias_counts_once_and_a_chain_reduces_once():
    x, w, b = sample(3, 4), sample(2, 4), sample(2)

    def rank(mesh):
        inputs = [place(x, mesh, S1), place(w, mesh, S1), place(b, mesh, R)]
        y, counts = collectives(lambda: (F.linear(*inputs) * 2 + b).T.full_tensor())
        assert counts == {"all_reduce": 1}
        assert_same(y, (F.linear(x, w, b) * 2 + b).T)

    on_mesh(rank, (3,))


@pytest.mark.parametrize("bias", [(), (1,)])
@pytest.mark.parametrize(
    ("function", "left", "right", "dims"),
    [
        (torch.addmv, (5, 1), (1,), (S1, S0)),
        (torch.addmm, (5, 1), (1, 3), (S1, S0)),
        (torch.addbmm, (1, 5, 2), (1, 2, 3), (S0, S0)),
        (torch.baddbmm, (2, 5, 1), (2, 1, 3), (Shard(2), S1)),
    ],
)
def test_a_bias_broadcasts_on_a_rank_with_nothing_to_sum(function, left, right, dims, bias):
    check(function, sample(*bias) + 1, sample(*left), sample(*right), placements=[P, *dims])


def test_a_rank_with_nothing_to_add_keeps_its_term_of_a_scalar():
    def put(total, index, source):
        return total.put(index, source, accumulate=True)

    check(put, sample() + 1, torch.tensor([0]), sample(1) + 1, placements=[P, S0, S0])
