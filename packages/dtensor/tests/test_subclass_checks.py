"""A DTensor passes the checks that any wrapper subclass should."""

import pytest
from compiling import DEFAULT_BACKEND

import funcol
from dtensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from subclass_core.testing import CHECKS, check_subclass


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


def every_check(placement):
    mesh = init_device_mesh("cpu", (2,))
    return check_subclass(
        lambda tensor: distribute_tensor(tensor, mesh, [placement]), unwrap=DTensor.full_tensor
    )


@pytest.mark.parametrize(
    ("placement", "backend"),
    [
        pytest.param(
            placement,
            backend,
            marks=()
            if (placement, backend) == (Shard(0), DEFAULT_BACKEND)
            else pytest.mark.exhaustive,
        )
        for placement in (Shard(0), Shard(1), Replicate(), Partial())
        for backend in ("native", "legacy")
    ],
    ids=str,
)
def test_compiling_and_exporting_too(on_ranks, placement, backend):
    assert on_ranks(every_check, placement, backend=backend) == [CHECKS] * 2
