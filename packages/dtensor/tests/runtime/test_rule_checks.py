"""A user's rule is tried on values before it is believed."""

import itertools
import random

import pytest
import torch
from compiling import compilers
from oracle import S0, S1, P, R, assert_same, check, check_all, on_mesh, place, sample

import funcol
from dtensor import (
    JOINT,
    SEPARATE,
    Partial,
    Shard,
    ShardingError,
    init_device_mesh,
    register_sharding,
    rule,
)
from dtensor.debug import CommDebugMode
from proxy_trace import make_fx

_numbers = itertools.count()
WRONG = "sharding rule of .* is wrong.*one device gives"


def operator(fn, arguments="Tensor x", fake=None):
    name, schema = f"rule_checks::op{next(_numbers)}", f"({arguments}) -> Tensor"
    op = torch.library.custom_op(name, fn, mutates_args=(), schema=schema)
    op.register_fake(fake or fn)
    return op


def like(x, *_):
    return torch.empty_like(x)


def assert_refused(op, *tensors, placements, mesh_shape=(2,)):
    def rank(mesh):
        operands = [place(x, mesh, p) for x, p in zip(tensors, placements, strict=True)]
        for _ in range(2):
            with pytest.raises(ShardingError, match=WRONG):
                op(*operands)

    on_mesh(rank, mesh_shape)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "fn",
    [
        torch.square,
        torch.relu,
        torch.sqrt,
        torch.round,
        lambda x: x + 0.01,
        lambda x: x.clamp(-100, 100),
        lambda x: x + x.square() / 1000,
    ],
    ids=["square", "relu", "sqrt", "round", "offset", "clamp", "curve"],
)
def test_a_false_linearity_is_refused(fn, dtype):
    rule(op := operator(lambda x: fn(x), fake=like), "... -> ...", linear="x")
    assert_refused(op, sample(3, 4, dtype=dtype), placements=[P])
    check(op, sample(3, 4, dtype=dtype).abs(), placements=[S0], strict=True, grad=False)


@pytest.mark.parametrize("shape", [(), (2,)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
def test_also_on_very_few_numbers(shape, dtype):
    rule(op := operator(lambda x: x.relu()), "... -> ...", linear="x")
    assert_refused(op, torch.ones(shape, dtype=dtype), placements=[P])


FALSE = {
    "a product as a sum": (torch.mul, "m n, m n -> m n", {"linear": JOINT}, [P, P]),
    "a sum as a product": (torch.add, "m n, m n -> m n", {"linear": SEPARATE}, [P, R]),
    "a divisor": (torch.div, "m n, m n -> m n", {"linear": SEPARATE}, [R, P]),
    "a maximum through a sign": (
        lambda x, y: -x,
        "m n, m n -> m n",
        {"linear": "x", "commutes": "max"},
        [Partial("max"), R],
    ),
    "a bias on each rank": (lambda x, y: x.sum(1) + y[:, 0], "m k, m _ -> m", {}, [S1, R]),
    "a mean as a sum": (lambda x, y: (x * y).mean(1), "m k, m k -> m", {}, [S1, S1]),
    "a scan": (lambda x, y: (x + y).cumsum(0), "m n, m n -> m n", {}, [S0, S0]),
    "a local function": (torch.add, "m n, m n -> m n", {"local": lambda _, x, y: x - y}, [S0, S0]),
}


@pytest.mark.parametrize(("fn", "text", "options", "placements"), FALSE.values(), ids=FALSE)
def test_other_false_claims_are_refused(fn, text, options, placements):
    rule(op := operator(lambda x, y: fn(x, y), "Tensor x, Tensor y"), text, **options)
    assert_refused(op, sample(5, 4), sample(5, 4), placements=placements)


@pytest.mark.parametrize("placement", [P, S0], ids=str)
@pytest.mark.parametrize(
    ("shape", "dtype", "mesh_shape"),
    [
        ((6, 2), torch.int64, (2,)),
        ((6, 2), torch.complex64, (3,)),
        ((6, 2), torch.float16, (2, 2)),
        ((24, 2), torch.float32, (12,)),
        ((2051, 64), torch.float32, (2,)),
        pytest.param((50257, 4096), torch.float32, (2,), marks=pytest.mark.exhaustive),
    ],
    ids=["integers", "complex", "two dimensions", "many ranks", "large", "huge"],
)
def test_pytorchs_form_is_checked_on_any_tensor(placement, shape, dtype, mesh_shape):
    op = operator(lambda x: (x * x).cumsum(0))
    register_sharding(op)(lambda x: [([S0], [S0]), ([P], [P])])
    x = torch.empty(shape, dtype=dtype, device="meta")
    assert_refused(op, x, placements=[[placement] * len(mesh_shape)], mesh_shape=mesh_shape)


@pytest.mark.exhaustive
def test_a_size_among_the_arguments_shrinks_with_its_tensor():
    op = operator(lambda x, width: x.view(-1, width).relu(), "Tensor x, int width")
    rule(op, "m n -> m n", linear="x")
    x = torch.empty(3, 2**24, device="meta")
    assert_refused(lambda x: op(x, 2**24), x, placements=[P])


def test_a_rule_that_held_for_one_length_is_checked_for_the_next():
    op = operator(lambda x: x[torch.arange(len(x)).bitwise_xor(1).clamp(max=len(x) - 1)], fake=like)
    rule(op, "n -> n")
    check(op, sample(8), placements=[S0], strict=True, grad=False)
    assert_refused(op, sample(6), placements=[S0])


def test_a_write_is_checked():
    @torch.library.custom_op("rule_checks::accumulate", mutates_args=["total"])
    def accumulate(x: torch.Tensor, total: torch.Tensor) -> None:
        total.add_(x.cumsum(1))

    rule(accumulate, "m n, m n ->")
    assert_refused(accumulate, sample(4, 4), sample(4, 4), placements=[S1, S1])

    def rank(mesh):
        total = place(torch.zeros(4, 4), mesh, S0)
        accumulate(place(torch.ones(4, 4), mesh, S0), total)
        assert_same(total, torch.ones(4, 4).cumsum(1))

    on_mesh(rank)


def refused_in_graphs(compiler):
    rule(op := operator(lambda x: x.relu()), "... -> ...", linear="x")
    x = place(sample(3, 4), init_device_mesh("cpu", (2,)), P)
    for dynamic in (False, True):
        with pytest.raises(Exception, match=WRONG):
            torch.compile(lambda x: op(x), backend=compiler, fullgraph=True, dynamic=dynamic)(x)
    with pytest.raises(ShardingError, match=WRONG):
        make_fx(lambda x: op(x))(x)


@compilers("aot_eager")
def test_real_ranks_refuse_it_in_graphs_too(on_ranks, compiler, backend):
    on_ranks(refused_in_graphs, compiler, backend=backend)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(1, 2, 1), (3, 500, 2), (512, 2048, 512)], ids=str)
def test_rounding_does_not_count_against_a_rule(shape, dtype):
    op = operator(lambda x, w: (x.float() @ w.float()).to(x.dtype), "Tensor x, Tensor w")
    rule(op, "m k, k n -> m n", linear=SEPARATE)
    x, w = (torch.empty(size, dtype=dtype, device="meta") for size in (shape[:2], shape[1:]))

    def rank(mesh):
        assert op(place(x, mesh, S1), place(w, mesh, S0)).placements == (P,)

    on_mesh(rank)


def test_a_kernel_may_be_particular_about_its_values():
    op = operator(lambda x, index: x[index], "Tensor x, Tensor index")
    rule(op, "_ d, n -> n d", linear="x")
    check_all(op, sample(2, 3), torch.tensor([1, 0, 1]), grad=False, limit=10)
    rule(op := operator(lambda x: torch.linalg.cholesky(x)), "b _ _ -> b _ _")
    check(op, torch.eye(3).expand(4, 3, 3) * 4, placements=[S0], strict=True, grad=False)


def test_a_rule_need_only_hold_for_the_sizes_that_it_is_used_with():
    op = operator(lambda x: x.flip(0) if len(x) < 2**15 else x.clone())
    rule(op, "n -> n")
    check(op, sample(2**16), placements=[Shard(0)], strict=True, grad=False)


def test_the_check_can_be_turned_off():
    op = operator(lambda x: x.abs())
    rule(op, "n -> n", linear="x", check=False)

    def rank(mesh):
        assert op(place(sample(4), mesh, P)).placements == (P,)

    on_mesh(rank)


def test_the_check_leaves_no_trace_and_is_made_once():
    calls = []
    op = operator(lambda x: calls.append(x) or x * 2, fake=like)
    rule(op, "... -> ...", linear="x")

    def rank(mesh):
        x, state = place(sample(3, 4), mesh, P), torch.get_rng_state()
        with CommDebugMode() as counts:
            op(x)
        assert counts.get_total_counts() == 0
        assert torch.equal(state, torch.get_rng_state())
        before = len(calls)
        op(x)
        assert len(calls) == before + 1

    on_mesh(rank)


def test_a_kernel_that_draws_is_stopped_first():
    generator = torch.Generator().manual_seed(0)
    op = operator(lambda x: x * random.random() * torch.rand((), generator=generator), fake=like)
    rule(op, "n -> n")
    before = generator.get_state().tolist(), random.getstate()
    on_mesh(lambda mesh: op(place(torch.empty(4, device="meta"), mesh, S0)).shape)
    assert (generator.get_state().tolist(), random.getstate()) == before


def communicating_kernels():
    def by_funcol(x):
        return x - funcol.wait_tensor(funcol.all_reduce(x.sum(), "sum", (0, 1)))

    def by_pytorch(x):
        torch.distributed.all_reduce(total := x.sum())
        return x - total

    mesh, x = init_device_mesh("cpu", (2,)), sample(4)
    for kernel in (by_funcol, by_pytorch):
        rule(op := operator(kernel, fake=like), "n -> n")
        if funcol.get_rank() == 0:  # The other rank has yet to plan the call.
            op(place(x.to("meta"), mesh, S0))
        assert_same(op(place(x, mesh, S0)), x - x.sum())


def test_a_kernel_that_communicates_sends_nothing_for_the_check(on_ranks):
    on_ranks(communicating_kernels)
