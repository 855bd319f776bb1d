"""A DTensor passes the checks that any wrapper subclass should."""

import pytest
import torch
from compiling import DEFAULT_BACKEND
from oracle import device_type, here, on_every_device

import funcol
from dtensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from subclass_core.testing import CHECKS, check_subclass

pytestmark = on_every_device


def example():
    return here((torch.arange(24.0) * 7 % 24 - 11.5).view(4, 6) / 8)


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
        mesh = init_device_mesh(device_type(), shape)
        check_subclass(
            lambda tensor: distribute_tensor(tensor, mesh, placements),
            matrix,
            unwrap=DTensor.full_tensor,
            skip=("compile", "export"),
        )

    matrix = example()
    funcol.simulate(rank, ranks)


def every_check(placement):
    mesh = init_device_mesh(device_type(), (2,))
    return check_subclass(
        lambda tensor: distribute_tensor(tensor, mesh, [placement]),
        example(),
        unwrap=DTensor.full_tensor,
    )


@pytest.mark.parametrize(
    ("placement", "backend", "device"),
    [
        pytest.param(
            placement,
            backend,
            "cpu",
            marks=()
            if (placement, backend) == (Shard(0), DEFAULT_BACKEND)
            else pytest.mark.exhaustive,
        )
        for placement in (Shard(0), Shard(1), Replicate(), Partial())
        for backend in ("native", "legacy")
    ]
    + [pytest.param(Shard(0), DEFAULT_BACKEND, "cuda", marks=pytest.mark.gpu)],
    indirect=["device"],
    ids=str,
)
def test_compiling_and_exporting_too(on_ranks, placement, backend):
    assert on_ranks(every_check, placement, backend=backend) == [CHECKS] * 2
