"""A sum that is split among ranks gives one device's answer, also for extreme values."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from oracle import S0, S1, P, R, assert_same, check, collectives, on_mesh, place
from torch import nn

from dtensor import DTensor, Partial
from dtensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from proxy_trace import make_fx

# Each half of the rows adds up to more than the dtype can hold, or can hold exactly.
ROWS = {
    torch.float16: torch.tensor([[40000, 2048], [40000, 1], [-40000, -2048], [-39968, 0]]),
    torch.bfloat16: torch.tensor([[256, 512], [1, 3], [-256, -512], [0, 0]]),
}


def ones(x, *shape):
    return torch.ones(shape, dtype=x.dtype)


SUMS = {
    "sum": lambda x: x.sum(0),
    "sum of all": lambda x: x.sum(),
    "sum to a dtype": lambda x: x.float().sum(0, dtype=x.dtype),
    "sum into an output": lambda x: torch.sum(x, 0, out=x.new_empty(2)),
    "nansum": lambda x: x.nansum(0),
    "mean": lambda x: x.mean(0),
    "cumsum": lambda x: x.cumsum(0)[3],
    "dot": lambda x: x[:, 0] @ ones(x, 4),
    "norm": lambda x: (x / 4).norm(1, 0),
    "gradient of a bias": lambda x: torch.autograd.grad(
        (bias := ones(x, 2).requires_grad_()) + x * 0, bias, x
    ),
}
PRODUCTS = {
    "mm": lambda x: ones(x, 3, 4) @ x,
    "mv": lambda x: x.t() @ ones(x, 4),
    "bmm": lambda x: ones(x, 1, 3, 4).bmm(x[None]),
    "addmm": lambda x: torch.addmm(ones(x, 2), ones(x, 3, 4), x, beta=2),
    "addmm_": lambda x: x.new_ones(3, 2).addmm_(ones(x, 3, 4), x),
    "linear": lambda x: F.linear(x.t(), ones(x, 3, 4), ones(x, 3)),
    "convolution": lambda x: F.conv1d(x[None], ones(x, 1, 4, 1)),
}
NARROW = [(name, dtype) for name in SUMS for dtype in ROWS]
NARROW += [(name, torch.float16) for name in PRODUCTS]


@pytest.mark.parametrize(("name", "dtype"), NARROW, ids=str)
def test_half_precision_is_rounded_once(name, dtype):
    fn, x = (SUMS | PRODUCTS)[name], ROWS[dtype].to(dtype)
    expected = fn(x.double())
    expected = [y.to(dtype) for y in expected] if type(expected) is tuple else expected.to(dtype)
    assert_same(fn(x), expected, exact=True)

    def rank(mesh, placements):
        for _ in range(3):
            assert_same(fn(place(x, mesh, placements)), expected, exact=True)

    on_mesh(lambda mesh: rank(mesh, [S0]))
    on_mesh(lambda mesh: rank(mesh, [S0]), (3,))
    on_mesh(lambda mesh: rank(mesh, [S0, S1]), (2, 2))


def test_a_product_whose_factors_leave_the_range():
    x = torch.tensor([512, 512, 1 / 512, 1 / 256], dtype=torch.float16)
    assert on_mesh(lambda mesh: place(x, mesh, S0).prod().item()) == [2, 2]


@pytest.mark.parametrize(
    "fn",
    [lambda x: x * 2, lambda x: x + x, lambda x: x.sum(), lambda x: torch._foreach_mul_([x], 2)],
)
def test_given_float16_terms_do_not_overflow(fn):
    terms = torch.tensor([[40000, 40000], [-39968, -40000]], dtype=torch.float16)

    def rank(mesh):
        for _ in range(2):
            x, total = DTensor.from_local(terms[mesh.get_rank()].clone(), mesh, [P]), terms.sum(0)
            assert_same([fn(x), x], [fn(total), total], exact=True)

    on_mesh(rank)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_sharded_float16_layers(mode):
    model = nn.Sequential(nn.Linear(1, 4, bias=False), nn.Linear(4, 1, bias=False)).half()
    with torch.no_grad():
        model[0].weight.fill_(1)
        model[1].weight.copy_(ROWS[torch.float16][:, 0])

    def run(model):
        with mode():
            y = model(x := torch.ones(2, 1, dtype=torch.float16, requires_grad=True))
        return [y, *(torch.autograd.grad(y.sum(), x) if y.requires_grad else ())]

    def rank(mesh):
        plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
        sharded = parallelize_module(copy.deepcopy(model), mesh, plan)
        for _ in range(3):
            assert_same(run(sharded), run(model), exact=True)

    on_mesh(rank)


# The ranks' terms of a column's sum have opposite signs, or one is zero.
X = torch.tensor([[3.0, -3, 2, 1, 1], [-1, 1, 0, -1, 2]])
COUNT = torch.tensor([0.0, 0, 0, 0, 2])
LARGE = 1 / COUNT

SCALINGS = {
    "div": lambda total: total / COUNT,
    "div by integers": lambda total: total / COUNT.long(),
    "div by a number": lambda total: [total / 2.0, total / 0.0, total / 0],
    "div_": lambda total: total.div_(COUNT),
    "mul": lambda total: LARGE * total,
    "mul by a number": lambda total: [total * 2.0, total * 2.0, total * -math.inf],
    "mul_": lambda total: total.mul_(2.0).mul_(2.0).mul_(math.inf),
    "add": lambda total: COUNT.add(total, alpha=math.inf),
    "addcmul": lambda total: total.addcmul(COUNT + 1, LARGE),
    "addcdiv": lambda total: total.addcdiv(total, COUNT),
    "mm": lambda total: total[:, None] @ LARGE[None],
    "lists": lambda total: [torch._foreach_mul_([total], math.inf), total],
    "lists by a tensor": lambda total: [torch._foreach_mul_([total], LARGE[0]), total],
}


@pytest.mark.parametrize("fn", SCALINGS.values(), ids=SCALINGS)
def test_an_infinite_factor_meets_the_total(fn):
    def rank(mesh):
        for _ in range(3):
            assert_same(fn(place(X, mesh, [S0, S1][: mesh.ndim]).sum(0)), fn(X.sum(0)))
        average = DTensor.from_local(
            X[mesh.get_local_rank(0)].clone(), mesh, [Partial("avg"), R][: mesh.ndim]
        )
        assert_same(fn(average), fn(X.mean(0)))

    on_mesh(rank)
    on_mesh(rank, (2, 2))


def test_a_pending_gradient_meets_a_zero_divisor():
    check(lambda w: (w / COUNT) * X, torch.ones(5), placements=[R])
    check(lambda w, x: (w / COUNT) * x, torch.ones(5), X, placements=[R, S0])


def test_a_factor_that_is_pending_itself():
    def rank(mesh):
        factors = torch.stack([LARGE, COUNT])
        first, second = place(X, mesh, [S0, R]).sum(0), place(factors, mesh, [R, S0]).sum(0)
        assert_same(first * second, X.sum(0) * factors.sum(0))

    on_mesh(rank, (2, 2))


def test_finite_factors_leave_a_sum_pending():
    def rank(mesh):
        total = place(X, mesh, S0).sum(0)
        result, counts = collectives(lambda: total * COUNT / (COUNT + 1) * 0.5)
        assert (result.placements, counts) == ((P,), {})

    on_mesh(rank)


def test_a_trace_holds_for_a_zero_divisor():
    def rank(mesh):
        def average(rows, count):
            return (DTensor.from_local(rows, mesh, [S0]).sum(0) / count).full_tensor()

        rows = X[mesh.get_rank()][None]
        assert_same(make_fx(average)(rows, COUNT + 1)(rows, COUNT), X.sum(0) / COUNT)

    on_mesh(rank)
