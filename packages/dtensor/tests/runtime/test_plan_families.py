"""A plan that is reused for other sizes gives what planning afresh does, and the plain values."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from oracle import S0, S1, P, assert_same, on_mesh, place, sample

from dtensor import DTensor, Replicate, Shard, Signature, distribute_tensor, rule
from dtensor import _caches as cache
from dtensor._layout import layout
from dtensor._runtime import calls as runtime
from dtensor.debug import pretended_mesh

R, S2 = Replicate(), Shard(2)

CALLS = {
    "add": lambda x: x + x,
    "silu": F.silu,
    "sum": lambda x: x.sum(1),
    "cat": lambda x: torch.cat([x, x], 2),
    "softmax": lambda x: x.softmax(0),
    "bmm": lambda x: x @ x.mT,
    "linear": lambda x: F.linear(x, torch.ones(3, x.size(2), device=x.device, dtype=x.dtype)),
    "flatten": lambda x: x.view(-1),
    "join the first": lambda x: x.view(-1, x.size(2)),
    "join the last": lambda x: x.view(x.size(0), -1),
    "pairs": lambda x: x.view(x.size(0), x.size(1), -1, 2),
    "halves": lambda x: x.view(2, -1, x.size(1), x.size(2)),
    "mixed": lambda x: x.view(x.size(1), -1),
    "squeeze": lambda x: x.unsqueeze(1).squeeze(1).squeeze(0),
    "permute": lambda x: x.permute(2, 0, 1).transpose(0, 1).reshape(x.size(0), -1),
    "expand": lambda x: x[:, None].expand(-1, 3, -1, -1),
    "slice": lambda x: torch.ops.aten.slice(x, 1, 0, 4)[..., x.size(2) // 2 :],
    "select": lambda x: x[:, 1],
}
SHAPES = [(4, 4, 4), (6, 4, 2), (2, 3, 4), (3, 6, 6), (6, 5, 8), (1, 4, 6), (8, 2, 3), (4, 6, 4)]


@pytest.fixture
def plans(monkeypatch):
    """The calls that are planned."""
    calls, make_plan = [], runtime.make_plan
    monkeypatch.setattr(runtime, "make_plan", lambda call: calls.append(call) or make_plan(call))
    cache.forget_all()
    return calls


def outcomes(mesh, placements, shapes):
    """What each call gives on this rank: its layout and local geometry, or its error."""
    found = {}
    for (name, call), shape in itertools.product(CALLS.items(), shapes):
        try:
            whole = torch.empty(shape, device="meta")
            result = call(distribute_tensor(whole, mesh, placements, src_data_rank=None))
            found[name, shape] = result._layout, result._local_tensor.shape, result._mirror is None
        except Exception as error:
            found[name, shape] = type(error), str(error)
    return found


def compare_with_planning(monkeypatch, mesh_shape, rank, placements, shapes):
    with pretended_mesh("cpu", mesh_shape, rank) as mesh:
        cache.forget_all()
        reused = outcomes(mesh, placements, shapes)
        cache.forget_all()
        monkeypatch.setattr(runtime, "family_of", lambda *call: None)
        assert reused == outcomes(mesh, placements, shapes)
    assert sum(len(outcome) == 3 for outcome in reused.values()) > len(shapes)


@pytest.mark.parametrize(
    ("mesh_shape", "placements"), [((2,), [S1]), ((3,), [S0]), ((2, 2), [S2, S0])], ids=str
)
def test_layouts_are_those_of_planning(monkeypatch, mesh_shape, placements):
    compare_with_planning(monkeypatch, mesh_shape, 1, placements, SHAPES)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("mesh_shape", "placements"),
    [
        *(((ways,), [p]) for ways in (2, 3) for p in (S0, S1, S2)),
        *(((2,), [p]) for p in (P, R, Shard(1, unit=2), Shard(2, period=2), Shard(0, period=4))),
        *(((2, 2), pair) for pair in ([S0, S0], [S1, S2], [P, S1])),
        ((1, 2), [S1, S0]),
    ],
    ids=str,
)
def test_layouts_of_many_shapes(monkeypatch, mesh_shape, placements):
    shapes = list(itertools.product((1, 2, 3, 8), (3, 4, 6), (1, 4, 6)))
    compare_with_planning(monkeypatch, mesh_shape, mesh_shape[-1] - 1, placements, shapes)


@pytest.mark.parametrize("placement", [S0, S2, R], ids=str)
def test_values(placement):
    tensors = [sample(*shape) for shape in [(4, 4, 4), (6, 5, 8), (10, 3, 6), (8, 6, 10)]]

    def rank(mesh):
        for x, call in itertools.product(tensors, CALLS.values()):
            assert_same(call(place(x, mesh, placement)), call(x))

    on_mesh(rank)


@pytest.mark.parametrize("name", ["add", "sum", "cat", "bmm", "pairs", "expand", "slice"])
def test_new_sizes_are_not_planned(plans, name):
    with pretended_mesh("cpu", (2,)) as mesh:
        for size in (5, 7, 9):
            plans.clear()
            CALLS[name](DTensor.from_local(torch.ones(size, size + 1, 2 * size + 2), mesh, [S0]))
            assert bool(plans) == (size == 5), [call.op for call in plans]


def test_a_write_through_a_reused_view():
    def rank(mesh):
        for rows in (4, 6, 7):
            x, plain = place(sample(rows, 6), mesh, S0), sample(rows, 6)
            x.copy_(plain)
            for tensor in (x, plain):
                tensor.view(rows, 2, 3).transpose(0, 1)[1].mul_(2)
            assert_same(x, plain)

    on_mesh(rank)


def test_sizes_that_differ_only_globally_raise_on_every_rank():
    def rank(mesh):
        place(sample(4, 3), mesh, S0) + place(sample(4, 3), mesh, S0)
        with pytest.raises(RuntimeError, match=r"\(6\) must match .* \(5\)"):
            place(sample(6, 3), mesh, S0) + place(sample(5, 3), mesh, S0)
        place(sample(4, 3), mesh, S0).view(4, 3, 1)
        with pytest.raises(RuntimeError, match="invalid for input of size 15"):
            place(sample(5, 3), mesh, S0).view(6, 3, 1)

    on_mesh(rank)


@torch.library.custom_op("plan_families::swap_pairs", mutates_args=())
def swap_pairs(x: torch.Tensor) -> torch.Tensor:
    return x.view(-1, 2).flip(1).flatten()


swap_pairs.register_fake(torch.empty_like)


@pytest.mark.parametrize("as_text", [True, False])
def test_a_rule_that_depends_on_a_split_size(as_text):
    if as_text:
        rule(swap_pairs, "(n two) -> (n two)", sizes={"two": 2}, whole="two")
    else:
        rule(swap_pairs)(lambda call: None if call["x"].shape[0] % 4 else Signature("n -> n"))

    def rank(mesh):
        for length in (8, 6):
            x = torch.arange(float(length))
            assert_same(swap_pairs(place(x, mesh, S0)), swap_pairs(x))

    on_mesh(rank)


def test_only_bounded_caches_keep_layouts(monkeypatch):
    monkeypatch.setattr(cache, "LIMIT", 16)

    def layouts_after(sizes):
        for size in sizes:
            x = DTensor.from_local(torch.ones(2, size), mesh, [S0])
            (x + x).view(4, size, 1).sum(1).redistribute(mesh, [P]).t()
        assert max(map(len, cache._tables)) <= 16
        cache.forget_all()
        return len(layout._interned)

    with pretended_mesh("cpu", (2,)) as mesh:
        cache.forget_all()
        before = layouts_after(range(2, 10))
        assert layouts_after(range(10, 200)) < before + 50
    assert all(function.cache_info().maxsize for function in cache._functions)


def test_a_long_periodic_split_is_not_listed():
    periodic = [Shard(0, period=64)]
    with pretended_mesh("cpu", (2,)) as mesh:
        whole = torch.empty(2**30, 2, device="meta")
        x = distribute_tensor(whole, mesh, periodic, src_data_rank=None)
        assert (x * 2).to_local().shape == (2**29, 2)


def test_moves_of_a_long_periodic_split():
    x, periodic = sample(1800, 2), Shard(0, unit=(1, 2), period=(2, 4))

    def rank(mesh):
        y = place(x, mesh, periodic)
        assert_same([y, y.redistribute(mesh, [S1]), y.argmax(0)], [x, x, x.argmax(0)])
        assert_same(place(x, mesh, P).redistribute(mesh, [periodic]), x)
        assert_same(place(x, mesh, R).redistribute(mesh, [periodic]).redistribute(mesh, [P]), x)

    on_mesh(rank, (3,))
