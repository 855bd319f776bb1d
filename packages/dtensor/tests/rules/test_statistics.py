"""Norms, variances and the other reductions and products that are more than a sum."""

import math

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
    here,
    on_every_device,
    on_mesh,
    place,
    sample,
)
from torch.linalg import vector_norm

from dtensor import Partial

pytestmark = on_every_device

ORDERS = [0, 1, 2, 3, 0.5, -1, -2.5, math.inf, -math.inf]

OVER_DIMS = {
    "nansum": lambda x, **kw: x.masked_fill(x == 1, math.nan).nansum(**kw),
    "var": torch.var,
    "std": lambda x, **kw: x.std(correction=0, **kw),
    "var_mean": lambda x, **kw: torch.var_mean(x, correction=0.5, **kw),
    "std_mean": torch.std_mean,
    "logsumexp": torch.logsumexp,
    "norms": lambda x, **kw: [vector_norm(x + 0.1, order, **kw) for order in ORDERS],
}


@pytest.mark.parametrize("name", OVER_DIMS)
def test_a_reduction_of_whole_rows_needs_no_communication(name):
    check(lambda x: OVER_DIMS[name](x, dim=1), sample(5, 6), placements=[S0], strict=True)


@pytest.mark.parametrize("name", OVER_DIMS)
@pytest.mark.parametrize("mesh_shape", [(3,), (2, 2)], ids=str)
@pytest.mark.sampled
def test_reductions_in_any_placement(name, mesh_shape):
    def reduce(x):
        return OVER_DIMS[name](x, dim=(0, -1), keepdim=mesh_shape == (3,))

    check_all(reduce, sample(2, 3, 4), mesh_shape=mesh_shape, limit=5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.complex64], ids=str)
def test_other_dtypes(dtype):
    def reduce(x):
        return *torch.var_mean(x, 0), x.std(), x.logsumexp(0), x.norm(), vector_norm(x, 3, 0)

    check(reduce, sample(5, 3, dtype=dtype), placements=[S0], grad=False)


def test_half_precision_squares_do_not_overflow():
    x = torch.tensor([300, 400, 0], dtype=torch.float16)
    check(torch.norm, x, placements=[S0], grad=False)


def test_variance_far_from_zero():
    x = torch.randn(1001) + 1e6

    def rank(mesh):
        assert_same(place(x, mesh, S0).var(), x.double().var().float())

    on_mesh(rank, (3,))


def test_infinities_and_nan():
    x = torch.tensor(
        [[-math.inf, 1, 2, 0], [-math.inf, math.inf, math.nan, 0], [-math.inf, 3, 1, 5]]
    )

    def reduce(x):
        return x.logsumexp(0), *x.aminmax(dim=0), x.var(0), *(vector_norm(x, p, 0) for p in ORDERS)

    check(reduce, x, placements=[S0], mesh_shape=(4,), grad=False)


def test_counts_and_extremes_stay_pending():
    def reduce(x):
        return *x.aminmax(), x.count_nonzero(0), x.trace(), vector_norm(x.double(), 1)

    found = check(reduce, sample(5, 4, dtype=torch.int32), placements=[S0], strict=True)
    assert found == [(Partial("min"),), (Partial("max"),), (P,), (P,), (P,)]
    check_all(reduce, sample(5, 4, dtype=torch.int32), mesh_shape=(2, 2), limit=12)


def test_a_norm_is_one_collective_and_leaves_nothing_pending():
    x = sample(5, 6)

    def rank(mesh):
        norm, counts = collectives(place(x, mesh, S0).norm)
        assert (norm.placements, counts) == ((R,), {"all_reduce": 1})

    on_mesh(rank)


PRODUCTS = {
    "einsum": (lambda a, b: torch.einsum("bik,bjk->bij", a, b), (3, 4, 2), (3, 5, 2)),
    "matmul": (torch.matmul, (3, 2, 4, 2), (3, 1, 2, 5)),
    "cdist": (torch.cdist, (3, 4, 2), (3, 5, 2)),
    "cdist by products": (torch.cdist, (3, 26, 2), (3, 2, 2)),
    "cross": (torch.linalg.cross, (5, 3), (5, 3)),
    "bilinear": (
        lambda a, b: F.bilinear(a, b, here(torch.arange(24.0)).double().view(4, 2, 3)),
        (5, 2),
        (5, 3),
    ),
    "renorm": (lambda a, b: (a + b).renorm(2, 0, 1.5), (5, 3), (5, 3)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products(name):
    fn, *shapes = PRODUCTS[name]
    tensors = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    assert check(fn, *tensors, placements=[S0, S0], strict=True)[0].is_shard(0)
    check_all(fn, *tensors, mesh_shape=(3,), limit=6)


def test_contractions_stay_pending():
    # CUDA's kernel takes these sizes, but not those of the parts.
    a, b = sample(32, 24, dtype=torch.int8), sample(24, 24, dtype=torch.int8)
    for placements, result in [([S1, S1], P), ([S0, R], S0), ([R, S0], S1)]:
        found = check(lambda a, b: torch._int_mm(a, b.T), a, b, placements=placements, strict=True)
        assert found == (result,)

    def contract(a, b):
        return torch.einsum("ihd,jhd->ij", a, b)

    assert check(contract, sample(2, 3, 4), sample(5, 3, 4), placements=[S1, S1], strict=True) == (
        P,
    )


@pytest.mark.parametrize("order", [1, 2, math.inf])
def test_distance(order):
    check_all(lambda a, b: a.dist(b, order), sample(3, 4), sample(4) + 0.1, limit=5)
