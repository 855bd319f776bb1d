"""A call is planned once, and a cached plan is never used for a call that it does not fit."""

import itertools

import pytest
import torch
from oracle import S0, S1, P, assert_same, on_mesh, place, sample

from dtensor import Signature, rule
from dtensor import _caches as cache


@torch.library.custom_op("plan_cache::scale", mutates_args=())
def scale(x: torch.Tensor, factor: int) -> torch.Tensor:
    return x * factor


scale.register_fake(lambda x, factor: torch.empty_like(x))


@pytest.fixture
def planned():
    """The calls of `scale` that have been planned."""
    calls = []

    @rule(scale)
    def _(call):
        calls.append(call)
        return Signature("... -> ...")

    return calls


def test_a_repeated_call_is_planned_once(planned):
    def rank(mesh):
        for _ in range(3):
            x = sample(3, 4)
            for placement in (S0, S1):
                assert_same(scale(place(x, mesh, placement), 2), x * 2)

    on_mesh(rank)
    assert [call["x"].placements for call in planned] == [(S0,), (S1,)]


def test_the_cache_is_bounded(planned, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT", 8)
    x = sample(3, 4)

    def rank(mesh):
        for factor in [*range(30), 0]:
            assert_same(scale(place(x, mesh, S0), factor), x * factor)

    on_mesh(rank)
    assert 0 < max(map(len, cache._tables)) <= 8
    assert sum(call["factor"] == 0 for call in planned) > 1


def test_the_cache_keeps_no_tensor_alive():
    def rank(mesh):
        x = place(sample(7, 3), mesh, S0)
        alive = torch.multiprocessing.reductions.StorageWeakRef(x.to_local().untyped_storage())
        (x @ x.T)[1].add_(x.sum())
        del x
        return alive.expired()

    assert on_mesh(rank) == [True, True]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_calls_that_differ_in_one_detail_do_not_share_a_plan(mode):
    x = sample(4, 4, dtype=torch.int32)
    others = [1, 1.0, True, 1j, torch.tensor(1.0), torch.ones(4), torch.ones(4, 1).double(), x.T]

    def rank(mesh):
        for placement, other, _ in itertools.product([S0, S1, P], others, range(2)):
            y = place(x, mesh, placement)
            with mode():
                assert_same(
                    [y * other, y + other, y.T + other], [x * other, x + other, x.T + other]
                )

    on_mesh(rank)


def test_the_default_dtype_is_part_of_a_call():
    x = sample(4, dtype=torch.int64)
    try:
        for dtype in (torch.float32, torch.float64):
            torch.set_default_dtype(dtype)
            on_mesh(lambda mesh: assert_same(place(x, mesh, S0) / 2, x / 2))
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("ways", [2, 4])
def test_a_growing_dimension(ways):
    steps = [sample(3, 1, 2) for _ in range(6)]

    def rank(mesh):
        grown, plain = place(steps[0], mesh, S0), steps[0]
        for step in steps:
            grown, plain = torch.cat([grown, place(step, mesh, S0)], 1), torch.cat([plain, step], 1)
            assert_same([grown @ grown.mT, grown.sum(0)], [plain @ plain.mT, plain.sum(0)])

    on_mesh(rank, (ways,))
