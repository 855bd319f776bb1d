"""Random operators give the plain tensor's values, and leave the generator where it would."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from drawing import (
    ELEMENTWISE,
    EVERY_DRAW,
    FILLS,
    SAMPLES,
    SEQUENTIAL,
    UNREAD,
    compare,
    probabilities,
)
from oracle import (
    S0,
    S1,
    P,
    R,
    arrangements,
    check,
    on_every_device,
    on_mesh,
    place,
    sample,
    seeded_product,
)
from torch import nn

import dtensor
import funcol
from dtensor import Shard, distribute_tensor


def test_the_halves_of_a_normal_fill_differ():
    def rank(mesh):
        x = distribute_tensor(torch.empty(4, 6), mesh, [S0])
        torch.manual_seed(1)
        return x.normal_().full_tensor()

    torch.manual_seed(1)
    expected = torch.empty(4, 6).normal_()
    assert not torch.equal(expected[:2], expected[2:])
    assert all(torch.equal(whole, expected) for whole in on_mesh(rank))


@on_every_device
@pytest.mark.parametrize("name", EVERY_DRAW)
def test_values_and_generator(name):
    torch.manual_seed(list(EVERY_DRAW).index(name))
    x, reductions = probabilities(4, 6), ("sum", "max") if name in UNREAD else ()
    fn, strict = EVERY_DRAW[name], name in UNREAD or name in ELEMENTWISE
    own = "dropout" not in name and name != "rrelu_off"

    def rank(mesh):
        (a,), (b,), (c,) = cases
        result = compare(mesh, fn, x, a, strict=strict)
        compare(mesh, fn, x.double(), b, strict=strict, own_generator=own)
        compare(mesh, fn, x, c, strict=strict, view=torch.t)
        if name in (*SEQUENTIAL, *FILLS, "dropout", "bernoulli", "normal_std"):
            assert result.placements == place(x, mesh, a).placements

    for mesh_shape in [(3,), (2, 2)]:
        cases = seeded_product([arrangements(x.shape, mesh_shape, reductions)], 3)
        on_mesh(rank, mesh_shape)


@on_every_device
def test_partial_operands():
    x = probabilities(4, 6)

    def rank(mesh):
        for name in ("bernoulli", "normal_std", "normal_both_out"):
            compare(mesh, ELEMENTWISE[name], x, P, strict=False)
        for fn in (*SEQUENTIAL.values(), *SAMPLES.values()):
            compare(mesh, fn, x, P, strict=False)
        assert compare(mesh, lambda x: F.dropout(x, 0.5), x, P).placements == (P,)
        assert compare(mesh, lambda x: torch.normal(x, 2.0), x, P, strict=False).placements == (R,)

    on_mesh(rank)


@on_every_device
def test_rows_are_sampled_where_they_lie():
    x = probabilities(4, 6)

    def rank(mesh):
        for fn in SAMPLES.values():
            for where in (S0, Shard(0, period=2)):
                assert compare(mesh, fn, x, where).placements == (where,)

    on_mesh(rank, (3,))


@on_every_device
def test_dtypes_views_and_tiny_tensors():
    halves = probabilities(9, 7, dtype=torch.bfloat16)

    def rank(mesh):
        for dtype in (torch.float16, torch.bfloat16, torch.complex64):
            for name in ("uniform_", "normal_", "randn_like"):
                compare(mesh, UNREAD[name], torch.zeros(5, 7, dtype=dtype), S1)
        for name in ("native_dropout", "dropout", "normal_std", "bernoulli"):
            compare(mesh, ELEMENTWISE[name], halves, S1)
        for dtype in (torch.bool, torch.uint8, torch.int64):
            for name in ("bernoulli_", "random_"):
                compare(mesh, FILLS[name], torch.zeros(5, 7, dtype=dtype), S0)
        for view in (lambda x: x[1:4], lambda x: x[:, ::2], lambda x: x[:, 3], torch.diagonal):
            for where in (S0, S1, P):
                compare(mesh, FILLS["normal_"], torch.zeros(20, 18), where, strict=False, view=view)
        for shape, where in [((), R), ((), P), ((0, 3), S1), ((1, 20), S0)]:
            for fn in (FILLS["normal_"], torch.bernoulli, ELEMENTWISE["native_dropout"]):
                compare(mesh, fn, torch.zeros(shape), where, strict=where != P)

    on_mesh(rank)


@on_every_device
@pytest.mark.parametrize("name", FILLS)
def test_large_tensors(name):
    def rank(mesh):
        compare(mesh, FILLS[name], torch.zeros(263, 251), Shard(0, period=1))
        compare(mesh, FILLS[name], torch.zeros(264, 251), Shard(0, period=8), view=torch.t)
        if name == "normal_":
            compare(mesh, FILLS[name], torch.zeros(2, 2**16 + 3), S1)
            compare(mesh, FILLS[name], torch.zeros(2**16 + 3, dtype=torch.complex64), S0)
            compare(mesh, FILLS[name], torch.zeros(300, 500), S0, view=lambda x: x[:, 1::2])

    on_mesh(rank)


@on_every_device
@pytest.mark.parametrize("name", ["normal_", "dropout", "bernoulli"])
def test_more_elements_than_a_gpu_has_threads(name):
    x = probabilities(1204, 1002)
    on_mesh(lambda mesh: compare(mesh, EVERY_DRAW[name], x, S1))


@on_every_device
def test_init_functions(device):
    init = nn.init
    functions = [
        *(init.uniform_, init.normal_, init.xavier_uniform_, init.xavier_normal_),
        *(init.kaiming_uniform_, init.kaiming_normal_, init.orthogonal_, init.eye_, init.ones_),
        lambda x: init.trunc_normal_(x, a=-1, b=1),
        lambda x: init.trunc_normal_(x, a=0.5, b=1),
    ]
    if device == "cpu":  # It picks rows with the CPU's generator, which only such a mesh shares.
        functions.append(lambda x: init.sparse_(x, 0.4))

    def rank(mesh):
        for fn in functions:
            for where in (S0, S1):
                compare(mesh, fn, torch.zeros(5, 6), where, strict=False)

    on_mesh(rank)


@on_every_device
@pytest.mark.parametrize("where", [[S0, S1], [R, S0], [S1, S1]])
def test_dropout_forward_and_backward_in_strict_mode(where):
    def program(x):
        torch.manual_seed(3)
        return F.dropout(x, 0.3), torch.native_dropout(x, 0.5, True)[0], x * torch.randn_like(x)

    found = check(program, sample(5, 6), mesh_shape=(2, 2), placements=[where], strict=True)
    assert found == [tuple(where)] * 3


@on_every_device
def test_gradients_of_other_random_operators():
    def program(x):
        torch.manual_seed(3)
        return F.rrelu(x - 0.5, training=True), F.rrelu(x - 0.5), torch._standard_gamma(x)

    check(program, probabilities(5, 6, dtype=torch.float64), placements=[S1])


@on_every_device
def test_attention():
    def attend(q, p):
        torch.manual_seed(3)
        return F.scaled_dot_product_attention(q, q, q, dropout_p=p)

    check(lambda q: attend(q, 0.4), sample(2, 2, 3, 4) / 8, placements=[S0])

    def rank(mesh):
        q = place(torch.ones(2, 2, 3, 4), mesh, S1)
        torch.manual_seed(funcol.get_rank())
        assert F.scaled_dot_product_attention(q, q, q).placements == (S1,)
        return torch.initial_seed()

    assert on_mesh(rank) == [0, 1]


@on_every_device
@pytest.mark.parametrize("context", [contextlib.nullcontext, dtensor.counter_based_rng])
def test_every_rank_raises_what_one_device_raises(context):
    def rank(mesh):
        bad = place(torch.tensor([[0.5, 0.5], [0.5, -1]]), mesh, S0)
        # An accelerator asserts these, which ends the process's use of it.
        asserted = [
            ("0 <= p <= 1", lambda: torch.bernoulli(bad)),
            ("element < 0", lambda: torch.multinomial(bad, 1)),
        ]
        for message, fn in [
            *(asserted if bad.is_cpu else []),
            ("std >= 0", lambda: torch.normal(0.0, bad)),
            ("std >= 0", lambda: bad.normal_(0, -1)),
            ("without replacement", lambda: torch.multinomial(bad.abs(), 3)),
            ("not implemented", lambda: bad.long().uniform_()),
            ("single memory location", lambda: bad[:, :1].expand(2, 3).uniform_()),
        ]:
            with context(), pytest.raises(RuntimeError, match=message):
                fn()

    on_mesh(rank)


def draw_with_a_bad_probability(name, device):
    mesh = dtensor.init_device_mesh(device, (2,))
    bad = place(torch.tensor([[0.5, 0.5], [0.5, -1]]), mesh, S0)
    return getattr(torch, name)(bad, *[1] * (name == "multinomial")).tolist()


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["bernoulli", "multinomial"])
def test_a_bad_probability_ends_a_job_on_any_device(name, device):
    with pytest.raises(funcol.RankFailedError, match=r"0 <= p <= 1|element < 0|device-side assert"):
        funcol.spawn(draw_with_a_bad_probability, 2, args=(name, device), timeout=120)
