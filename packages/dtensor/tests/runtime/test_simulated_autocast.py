"""Casts that communicate, on ranks that share autocast's cache and its lock."""

import pytest
import torch
import torch.nn.functional as F
from oracle import P, R, assert_same, on_mesh, place
from torch.utils.checkpoint import checkpoint

import funcol
from funcol._launch import stalls

PRODUCTS = {
    "mm": lambda x, w: x @ w,
    "linear": F.linear,
    "twice": lambda x, w: x @ w @ w,
    "convolution": lambda x, w: F.conv1d(x[None], w[..., None]),
    "checkpointed": lambda x, w: checkpoint(torch.mm, x, w, use_reentrant=False),
}


def leaf():
    """Small whole numbers, whose products every dtype holds exactly."""
    return (torch.arange(9.0).view(3, 3) % 4 - 1).requires_grad_()


def step(product, x, w, **options):
    with torch.autocast("cpu", **options):
        y = product(x, w)
    return [y, *torch.autograd.grad(y.sum(), (x, w))]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("placements", [(R, P), (P, P)], ids=str)
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_partial_leaf_in_a_product(name, placements, dtype):
    expected = step(PRODUCTS[name], leaf(), leaf(), dtype=dtype)

    def rank(mesh):
        x, w = (place(leaf(), mesh, placement) for placement in placements)
        for _ in range(2):
            assert_same(step(PRODUCTS[name], x, w, dtype=dtype), expected, exact=True)

    on_mesh(rank, (2,))
    assert torch.is_autocast_cache_enabled()


def test_insisting_on_the_cache_is_an_error(monkeypatch):
    monkeypatch.setattr(stalls, "_LOOKS", 1)

    def rank(mesh):
        step(torch.mm, place(leaf(), mesh, R), place(leaf(), mesh, P), cache_enabled=True)

    with pytest.raises(funcol.CollectiveError, match=r"waits for a lock.*cache_enabled=False"):
        on_mesh(rank, (2,))
    assert step(torch.mm, leaf(), leaf())[0].dtype == torch.bfloat16
