"""Repeated in-place methods skip the dispatcher, and keep its results, versions and errors."""

import pytest
import torch
from oracle import S0, S1, P, assert_same, on_mesh, place, sample

from dtensor import DTensor


def update(x, y, step):
    assert x.mul_(0.5 + step).add_(y, alpha=step / 2).sub_(0.25).lerp_(y, 0.5) is x
    x.addcmul_(y, y, value=step / 4).addcdiv_(y, (y * y).sqrt().add_(1.0), value=-0.5)
    x.lerp_(y, y).div_(2.0).div_(0.125, rounding_mode="floor")


@pytest.mark.parametrize("placements", [(S0, S0), (S0, S1), (P, S0), (S1, None)], ids=str)
def test_values_versions_and_views(placements):
    plain = sample(5, 4), sample(5, 4)

    def rank(mesh):
        expected = plain[0].clone()
        x, y = (place(tensor, mesh, p) for tensor, p in zip(plain, placements, strict=True))
        rows, start = x[1:4], x._version
        for step in range(3):
            update(x, y, step)
            update(expected, plain[1], step)
            assert_same([x, rows], [expected, expected[1:4]])
            assert x._version - start == expected._version

    on_mesh(rank)


def test_errors_after_a_call_has_been_repeated():
    def rank(mesh):
        x, weight = (place(torch.ones(4, 2), mesh, S0) for _ in range(2))
        for _ in range(3):
            x.mul_(2.0)
        with pytest.raises(RuntimeError, match="leaf Variable"):
            weight.requires_grad_().mul_(2.0)
        loss = (x * weight).sum()
        x.mul_(2.0)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        local = torch.ones(2, 2)
        with torch.inference_mode():
            frozen = DTensor.from_local(local, mesh, [S0])
        with pytest.raises(RuntimeError, match="inference tensor"):
            frozen.mul_(2.0)
        counts = place(torch.ones(4, 2, dtype=torch.int64), mesh, S0)
        for _ in range(3):
            counts.mul_(2)
            with pytest.raises(RuntimeError, match="can't be cast"):
                counts.mul_(0.5)

    on_mesh(rank)
