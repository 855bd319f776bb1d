"""`copy.deepcopy`, and `torch.save` with `torch.load(weights_only=True)`."""

import copy
import io

import pytest
import torch
from oracle import S0, S1, arrangements, assert_same, on_mesh, place, sample, seeded_product

from dtensor import DTensor


def reloaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


pytestmark = pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])


def test_a_copy_lies_alike_in_memory_of_its_own(duplicate):
    x = sample(5, 6)
    cases = seeded_product([arrangements(x.shape, (2, 2), ("sum", "max"))], 15)

    def rank(mesh):
        for (where,) in cases:
            original = place(x, mesh, where).T
            twin = duplicate(original)
            assert (twin.device_mesh, twin.placements) == (mesh, original.placements)
            assert (twin.split_order, twin.stride()) == (original.split_order, original.stride())
            twin[1:3].zero_()
            assert_same([original, twin], [x.T, x.T.index_fill(0, torch.tensor([1, 2]), 0)])

    on_mesh(rank, (2, 2))


def test_a_stale_view_is_copied_with_the_latest_values(duplicate):
    x = sample(4, 6)

    def rank(mesh):
        base = place(x, mesh, S0)
        view = base[1:3]
        base.add_(1)
        twin = duplicate(view)
        base.add_(1)
        twin[1].neg_()
        assert_same([base, twin], [x + 2, (x[1:3] + 1) * torch.tensor([[1], [-1]])])

    on_mesh(rank)


def test_a_parameter_on_a_sub_mesh_stays_one(duplicate):
    x = sample(3, 4)

    def rank(mesh):
        parameter = torch.nn.Parameter(place(x, mesh["tp"], S1))
        first, second = duplicate([parameter, parameter])
        assert first is second
        assert isinstance(first, torch.nn.Parameter)
        assert isinstance(first, DTensor)
        assert first.device_mesh == mesh["tp"]
        (first * first).sum().backward()
        assert_same([first.grad, parameter.grad], [2 * x, None])

    on_mesh(rank, (2, 2), ("dp", "tp"))
