"""Reshaping, slicing, splitting and joining, forward and backward."""

import itertools

import pytest
import torch
from oracle import S0, S1, S2, P, check, check_all, on_every_device, sample

from dtensor import Shard

pytestmark = on_every_device

FUSED = Shard(1, unit=(6, 2, 2), period=(18, 6, 6))


@pytest.mark.parametrize(
    ("shape", "placement", "new_shape", "result"),
    [
        ((5, 3), S0, (15,), Shard(0, unit=3)),
        ((4, 6), S0, (24,), S0),
        ((2, 5, 3), S1, (30,), Shard(0, unit=3, period=15)),
        ((2, 5, 3), S1, (10, 3), Shard(0, period=5)),
        ((30,), Shard(0, unit=3, period=15), (2, 5, 3), S1),
        ((2, 12), Shard(1, unit=4), (2, 3, 4), S1),
        ((2, 12), Shard(1, period=4), (2, 3, 4), S2),
        ((4, 6), S1, (4, 2, 3), S1),
        ((4, 6), P, (3, 8), P),
    ],
    ids=str,
)
def test_views_without_communication(shape, placement, new_shape, result):
    found = check(lambda x: x.view(new_shape), sample(*shape), placements=[placement], strict=True)
    assert found == (result,)


@pytest.mark.parametrize("mesh_shape", [(2,), (2, 2)], ids=str)
def test_reshapes_between_any_shapes(mesh_shape):
    shapes = [(24,), (4, 6), (6, 4), (4, 3, 2), (1, 8, 1, 3)]
    for before, after in itertools.permutations(shapes, 2):
        check_all(
            lambda x, to=after: x.reshape(to), sample(*before), mesh_shape=mesh_shape, limit=8
        )


MOVES = {
    "transposed reshape": lambda x: x.T.reshape(5, 6),
    "slice": lambda x: x[1:4, -4:],
    "strided slice": lambda x: x[::2, 1::3],
    "one of each run": lambda x: (x[:, ::2], x[:, 1::2], x[:, 2:6:3], x[:0, 1::2], x[:0][::2]),
    "empty slice": lambda x: x[3:1, 9:].reshape(0, 2),
    "select": lambda x: x[-1, 2],
    "squeeze": lambda x: x[None, :1, None].squeeze(),
    "expand": lambda x: x[:1].expand(2, 3, 6),
    "split": lambda x: x.split([4, 0, 2], 1),
    "half of chunk": lambda x: x.chunk(2, 1)[1],
    "unbind": lambda x: x.unbind(1),
    "diagonal": lambda x: x.diagonal(1),
    "unfold": lambda x: x.unfold(1, 3, 2),
}


@pytest.mark.parametrize("mesh_shape", [(3,), (2, 2)], ids=str)
@pytest.mark.parametrize("fn", MOVES.values(), ids=MOVES)
@pytest.mark.sampled
def test_moving_elements_about(fn, mesh_shape):
    check_all(fn, sample(5, 6), mesh_shape=mesh_shape, reductions=("sum", "max"), limit=14)


@pytest.mark.parametrize("mesh_shape", [(2,), (2, 2)], ids=str)
@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (lambda *parts: torch.cat(parts, 1), [(3, 6), (3, 1), (3, 4)]),
        (lambda *parts: torch.cat(parts, 0), [(0,), (4, 2), (0, 2)]),
        (lambda *parts: torch.stack(parts, -1), [(3, 4), (3, 4)]),
    ],
)
def test_joining(fn, shapes, mesh_shape):
    check_all(fn, *(sample(*shape) for shape in shapes), mesh_shape=mesh_shape, limit=25)


def test_cuts_between_sections_need_no_communication():
    x, options = sample(2, 30), {"placements": [FUSED], "strict": True}
    queries, keys = (Shard(1, unit=6),), (Shard(1, unit=2),)
    assert check(lambda x: x.split([18, 6, 6], 1), x, **options) == [queries, keys, keys]
    assert check(lambda x: x[:, 18:24], x, **options) == keys
    assert check(lambda x: x[:, 18:], x, **options) == (Shard(1, unit=2, period=6),)


@pytest.mark.parametrize("mesh_shape", [(2,), (3,), (4,)], ids=str)
def test_interleaved_pairs_come_apart_where_they_lie(mesh_shape):
    options = {"placements": [Shard(1, unit=2)], "strict": True, "mesh_shape": mesh_shape}
    assert check(lambda x: x[:, ::2] * x[:, 1::2], sample(2, 10), **options) == (S1,)


def test_parts_are_written_into_a_wider_tensor_where_they_lie():
    def joined(x):
        wide = x.new_empty(5, 7)
        wide[:, :4], wide[:, 4:] = x, x[:, :3]
        return wide

    assert check(joined, sample(5, 4), placements=[S0], strict=True) == (S0,)


def test_joining_shards_makes_sections():
    parts = [sample(2, 18), sample(2, 6), sample(2, 6)]
    placements = [Shard(1, unit=6), Shard(1, unit=2), Shard(1, unit=2)]
    found = check(lambda *xs: torch.cat(xs, 1), *parts, placements=placements, strict=True)
    assert found == (FUSED,)


def test_repeated_joining_keeps_the_placement_small():
    def grow(x):
        y = x
        for step in range(20):
            y = torch.cat([y, x[: 1 + step % 3]])
        return y

    (placement,) = check(grow, sample(3), placements=[S0])
    assert not placement.is_shard() or len(placement.sections(1)) <= 16


def test_tensor_split_takes_sharded_indices():
    tensors = sample(5, 6), torch.tensor([1, 2, 4])
    check(lambda x, at: x.tensor_split(at.cpu(), dim=1), *tensors, placements=[S0, S0])
