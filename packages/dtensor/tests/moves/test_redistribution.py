"""Any layout moves to any other, by the cheapest kind of collective."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import (
    S0,
    S1,
    Arrangement,
    P,
    R,
    arrangements,
    assert_same,
    collectives,
    device_type,
    noting,
    on_every_device,
    on_mesh,
    place,
    sample,
)

import funcol
from dtensor import DeviceMesh, Partial, Shard

pytestmark = on_every_device

INEXACT = ("sum", "avg", "product", "min", "max")


def moved(x, source_mesh, source, target_mesh, target):
    """Check one move, and return the collectives that it ran."""
    with noting(f"From {source} on {source_mesh} to {target} on {target_mesh}."):
        before = place(x, source_mesh, source)
        after, counts = collectives(
            lambda: before.redistribute(target_mesh, target.placements, order=target.order)
        )
        wanted = place(x, target_mesh, target)
        assert (after.placements, after.split_order) == (wanted.placements, wanted.split_order)
        assert after.device_mesh == target_mesh
        assert_same(after, x)
        if after is not before:
            after.to_local().zero_()
        assert_same(before, x, exact=True)
    return counts


def cheapest(source, target):
    """The collectives that one mesh dimension may need."""
    if source == target or source.is_replicate():
        return [{}]
    if source.is_partial():
        return [{"reduce_scatter_tensor" if target.is_shard() else "all_reduce": 1}]
    if target.is_shard():
        return [{"all_to_all_single": 1}, {}]  # Two spellings may give a rank the same part.
    if target.is_partial() and target.reduce_op != "avg":
        return [{}]
    return [{"all_gather_into_tensor": 1}]


@pytest.mark.parametrize(("shape", "ways"), [((5, 6), 2), ((2, 6), 3), ((), 2)])
def test_every_pair_on_one_mesh_dimension(shape, ways):
    x, options = sample(*shape), arrangements(shape, (ways,), INEXACT)

    def rank(mesh):
        for source, target in itertools.product(options, repeat=2):
            counts = moved(x, mesh, source, mesh, target)
            spelled = [place(x, mesh, each).placements[0] for each in (source, target)]
            assert counts in cheapest(*spelled), (source, target)

    on_mesh(rank, (ways,))


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ([S0, R], [S1, R], {"all_to_all_single": 1}),
        ([S0, S1], [S1, S0], {"all_to_all_single": 1}),
        ([S0, S0], Arrangement((S0, S0), (1, 0)), {"all_to_all_single": 1}),
        ([S0, R], [S0, S0], {}),
        ([R, S0], Arrangement((S0, S0), (1, 0)), {}),
        ([S0, S0], [S0, R], {"all_gather_into_tensor": 1}),
        ([S0, S1], [P, P], {}),
        ([S0, S0], [P, P], {}),
        ([P, P], [R, R], {"all_reduce": 1}),
        ([P, S1], [S0, S1], {"reduce_scatter_tensor": 1}),
        ([P, P], [S0, S1], {"reduce_scatter_tensor": 2}),
        ([P, P], [R, S0], {"reduce_scatter_tensor": 1, "all_reduce": 1}),
    ],
    ids=str,
)
def test_collectives_on_two_mesh_dimensions(source, target, expected):
    x, source, target = sample(5, 6), Arrangement.of(source), Arrangement.of(target)
    assert on_mesh(lambda mesh: moved(x, mesh, source, mesh, target), (2, 2)) == [expected] * 4


def test_a_mesh_dimension_of_one_rank_never_communicates():
    x, options = sample(3, 2), arrangements((3, 2), (1,), ("sum", "max"))

    def rank(mesh):
        for source, target in itertools.product(options, repeat=2):
            assert moved(x, mesh, source, mesh, target) == {}

    on_mesh(rank, (1,))


SHAPES = [(5, 6), (7,), (12,), (1, 4), (0, 3), (2, 3, 4)]


@st.composite
def arranged(draw, shape, mesh_shape):
    options = [a.placements[0] for a in arrangements(shape, (1,), [draw(st.sampled_from(INEXACT))])]
    placements = tuple(draw(st.sampled_from(options)) for _ in mesh_shape)
    return Arrangement(placements, tuple(draw(st.permutations(range(len(mesh_shape))))))


@pytest.mark.parametrize(
    "mesh_shape",
    [(2, 2), (3, 2), (1, 3), pytest.param((2, 2, 2), marks=pytest.mark.exhaustive)],
    ids=str,
)
@settings(max_examples=15)
@given(data=st.data())
@pytest.mark.sampled(1)
def test_random_pairs_on_a_grid(mesh_shape, data):
    x = sample(*data.draw(st.sampled_from(SHAPES)))
    stops = data.draw(st.lists(arranged(x.shape, mesh_shape), min_size=7, max_size=7))

    def rank(mesh):
        for source, target in itertools.pairwise(stops):
            counts = moved(x, mesh, source, mesh, target)
            if not any(p.is_partial() for p in source.placements):
                assert not counts.keys() & {"all_reduce", "reduce_scatter_tensor"}

    on_mesh(rank, mesh_shape)


GRIDS = [[0, 1], [3, 2], [1, 2, 4], [4], [[0, 1], [2, 3]], [[4, 2], [1, 0]], [0, 1, 2, 3, 4]]


@settings(max_examples=80)
@given(st.sampled_from(GRIDS), st.sampled_from(GRIDS), st.sampled_from(SHAPES), st.data())
def test_random_pairs_across_meshes(first, second, shape, data):
    x = sample(*shape)
    source, target = (data.draw(arranged(shape, torch.tensor(g).shape)) for g in (first, second))

    def rank():
        old, new = (DeviceMesh(device_type(), grid) for grid in (first, second))
        moved(x, old, source, new, target)

    funcol.simulate(rank, 5)


def test_a_sub_mesh_and_its_root_exchange_nothing_that_they_share():
    x = sample(5, 6)

    def rank(mesh):
        part, whole = Arrangement((S0,)), Arrangement((R, S0))
        assert moved(x, mesh["tp"], part, mesh, whole) == {}
        assert moved(x, mesh, whole, mesh["tp"], part) == {}
        assert moved(x, mesh["tp"], part, mesh["dp"], part) == {"all_to_all_single": 1}

    on_mesh(rank, (2, 2), ("dp", "tp"))


@pytest.mark.parametrize(
    ("dtype", "reductions"),
    [
        (torch.int64, ("sum", "product", "min", "max", "band", "bor", "bxor")),
        (torch.bool, ("sum", "min", "max", "band", "bor", "bxor")),
        (torch.bfloat16, ("sum", "max")),
        (torch.complex64, ("sum", "avg")),
    ],
    ids=str,
)
def test_other_dtypes(dtype, reductions):
    x = sample(6, dtype=dtype)
    options = [Arrangement((p,)) for p in (R, S0, Shard(0, period=3), *map(Partial, reductions))]

    def rank(mesh):
        for source, target in itertools.product(options, repeat=2):
            moved(x, mesh, source, mesh, target)

    on_mesh(rank)


def test_the_order_in_memory_survives():
    x = sample(2, 3, 4)

    def rank(mesh):
        for source, target in itertools.permutations([R, P, S0, S1, Shard(2, period=2)], 2):
            y = place(x, mesh, source).permute(2, 0, 1).redistribute(mesh, [R])
            assert y.stride() == y.to_local().stride() == x.permute(2, 0, 1).stride()
            assert_same(y.permute(1, 2, 0).redistribute(mesh, [target]), x)

    on_mesh(rank)
