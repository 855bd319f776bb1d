"""Inputs on which PyTorch's DTensor gives a wrong answer, raises or hangs."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from oracle import S0, S1, S2, R, assert_same, check, here, on_every_device, on_mesh, place, sample
from torch import nn

pytestmark = on_every_device


def value_of(fn, *tensors, placement=S0):
    """The Python value of `fn`, which must be the same on both ranks."""
    first, second = on_mesh(lambda mesh: fn(*(place(x, mesh, placement) for x in tensors)).tolist())
    assert repr(first) == repr(second)
    return first


def test_the_gradient_of_a_mean_loss():
    check(F.mse_loss, sample(4, 6), sample(4, 6), placements=[S0, S0], strict=True)


def test_a_mean_loss_over_uneven_shards():
    assert value_of(F.mse_loss, torch.arange(5.0), torch.zeros(5)) == pytest.approx(6)


@pytest.mark.parametrize("labels", [[2, -100, 4, 5], [-100, -100, 4, 5], [-100] * 4], ids=str)
def test_cross_entropy_with_padding(labels):
    check(F.cross_entropy, sample(4, 6), torch.tensor(labels), placements=[S0, S0])


def test_python_values_are_global():
    def rank(mesh):
        x, b = torch.arange(4.0), torch.tensor([False, False, False, True])
        return place(x, mesh, S0).sum().item(), bool(place(b, mesh, S0).any())

    assert on_mesh(rank) == [(6, True), (6, True)]


def test_a_sum_of_norms():
    check(lambda x: x.norm(dim=0).sum(), sample(4, 6), placements=[S0])


def test_an_integer_sum_plus_a_replicated_integer():
    check(lambda x, y: x.sum() + y, torch.arange(5), torch.tensor(7), placements=[S0, R])


def test_clamping_a_pending_sum_in_place():
    check(lambda x: x.sum(0).clamp_(-0.5, 0.5), sample(4, 6), placements=[S0])


def test_the_first_of_equal_maxima_wins():
    assert value_of(torch.argmax, torch.tensor([[0, 1], [1, 0]]), placement=S1) == 1


def test_nan_is_the_maximum():
    assert math.isnan(value_of(torch.max, torch.tensor([1, 2, math.nan, 3])))


def test_the_maximum_where_a_rank_holds_nothing():
    check(torch.max, sample(1, 4), placements=[S0])


def test_attention_on_a_rank_with_no_head():
    tensors = [sample(2, 1, 3, 4) for _ in range(3)]
    check(F.scaled_dot_product_attention, *tensors, placements=[S1] * 3, strict=True)


def test_a_window_across_two_shards():
    x, weight = sample(1, 2, 8), sample(3, 2, 2)
    assert len(value_of(lambda x: F.conv1d(x, weight)[0, 0], x, placement=S2)) == 7
    check(F.conv1d, x, weight, placements=[S2, R])


def test_batch_norm_updates_its_running_statistics():
    x, plain = sample(4, 3), here(nn.BatchNorm1d(3).double())

    def rank(mesh):
        module = copy.deepcopy(plain)
        module(place(x, mesh, S0))
        return list(module.buffers())

    found = on_mesh(rank)
    plain(x)
    assert plain.running_mean.any()
    for buffers in found:
        assert_same(buffers, list(plain.buffers()))
