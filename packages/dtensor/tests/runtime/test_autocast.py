"""Autocast chooses the dtypes of a program's operators, and has no say in how tensors move."""

import pytest
import torch
from oracle import S0, S1, P, assert_same, part, place, sample

import dtensor
import funcol
from dtensor import Shard

PLACEMENTS = [S0, S1, Shard(1, period=2), P]


def move_under_autocast(values, low):
    mesh = dtensor.init_device_mesh("cpu", (2,))
    with torch.autocast("cpu", low):
        for source in PLACEMENTS * 2:
            x = place(values, mesh, source).requires_grad_()
            x.full_tensor().backward(values)
            assert_same([x, x.grad, x.tolist()], [values, values, values.tolist()])
            for target in PLACEMENTS[:3]:
                assert_same(x.redistribute(mesh, [target]).to_local(), part(values, mesh, target))
            x = x.detach()
            row = x[1]
            x += 1
            assert_same(row, values[1] + 1)
        assert_same(dtensor.distribute_tensor(values, mesh, [S1]), values)


PAIRS = [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)]


@pytest.mark.parametrize(("dtype", "low"), [*PAIRS, (torch.float32, torch.bfloat16)], ids=str)
def test_moves_keep_their_dtype(dtype, low, on_ranks):
    values = sample(3, 4, dtype=dtype)
    funcol.simulate(move_under_autocast, 2, args=(values, low))
    on_ranks(move_under_autocast, values, low)


@pytest.mark.parametrize(("dtype", "low"), PAIRS, ids=str)
def test_random_factories_draw_the_same_numbers(dtype, low):
    def rank():
        mesh = dtensor.init_device_mesh("cpu", (2,))
        torch.manual_seed(1)
        expected = torch.randn(5, 7, dtype=dtype)
        torch.manual_seed(1)
        with torch.autocast("cpu", low):
            drawn = dtensor.randn(5, 7, dtype=dtype, device_mesh=mesh, placements=[S0])
        assert_same(drawn, expected, exact=True)

    funcol.simulate(rank, 2)
