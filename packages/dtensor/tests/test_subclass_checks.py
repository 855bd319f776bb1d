"""A DTensor passes the checks that any wrapper subclass should."""

import pytest

import funcol
from dtensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from subclass_core.testing import check_subclass


@pytest.mark.parametrize(
    ("ranks", "shape", "placements"),
    [
        (2, (2,), [Replicate()]),
        (3, (3,), [Shard(0)]),
        (2, (2,), [Shard(1)]),
        (2, (2,), [Partial()]),
        (4, (2, 2), [Shard(0), Shard(1)]),
    ],
    ids=str,
)
def test_check_subclass(ranks, shape, placements):
    def rank():
        mesh = init_device_mesh("cpu", shape)
        check_subclass(
            lambda tensor: distribute_tensor(tensor, mesh, placements),
            unwrap=DTensor.full_tensor,
            skip=("compile", "export"),
        )

    funcol.simulate(rank, ranks)
