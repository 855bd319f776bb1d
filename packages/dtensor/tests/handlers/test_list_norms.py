"""Clipping by norm takes lists by default, and their norms share an all-reduce."""

import pytest
import torch
from oracle import S0, S1, R, assert_same, collectives, device_type, here, on_every_device, on_mesh
from oracle import place as placed
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils._python_dispatch import TorchDispatchMode

import funcol
from dtensor import DeviceMesh, distribute_tensor
from dtensor._layout.groups import grouped
from dtensor.debug import CommDebugMode

pytestmark = on_every_device

ORDERS = [2, 1, 3, 0.5, 0, -1, torch.inf, -torch.inf]


def noise(seed, *shape, dtype=torch.float64):
    return here(torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed)))


def homes_on(mesh):
    """Among them are groups of ranks, ranks in another order, and parts with no element."""
    return [
        (mesh, None, (5, 4)),
        (mesh, [R, R], (3,)),
        (mesh["tp"], [S0], (5, 4)),
        (mesh["dp"], [S1], (3, 1)),
        (mesh, [S0, S1], (5, 4)),
        (mesh, [R, S0], (2, 4)),
        (grouped(mesh["tp"], 2), [S0, R], (4, 3)),
        (mesh._flatten(), [S0], (9, 2)),
        (DeviceMesh(device_type(), [3, 1, 2, 0, 7, 6, 5, 4]), [S0], (5, 2, 2)),
    ]


@pytest.mark.parametrize("order", ORDERS)
def test_clipping_a_mix_of_meshes_makes_one_all_reduce(order):
    def rank(mesh):
        results = []
        for sharded in (False, True):
            parameters = []
            for seed, (where, placements, shape) in enumerate(homes_on(mesh)):
                grad = placed(noise(seed, *shape), where, placements if sharded else None)
                parameters.append(nn.Parameter(torch.zeros_like(grad)))
                parameters[-1].grad = grad
            norm, counts = collectives(lambda p=parameters: clip_grad_norm_(p, 1e-4, order))
            results.append([norm, *(parameter.grad for parameter in parameters)])
        assert_same(results[1], results[0])
        return counts

    assert on_mesh(rank, (2, 4), ("dp", "tp")) == [{"all_reduce": 1}] * 8


@pytest.mark.parametrize("order", ORDERS)
def test_norms_of_any_dtype_and_of_special_values(order):
    values = [noise(0, 3, 2, dtype=dtype) for dtype in (torch.bfloat16, torch.complex64)]
    values += [noise(1, 3, 2).fill_diagonal_(x) for x in (0, torch.inf, torch.nan)]

    def rank(mesh):
        tensors = [placed(value, mesh, S0) for value in values]
        norms, counts = collectives(lambda: torch._foreach_norm(tensors, order))
        found = [norm.to_local() for norm in norms]
        expected = [torch.linalg.vector_norm(value, order) for value in values]
        torch.testing.assert_close(found, expected, equal_nan=True)
        return counts

    assert on_mesh(rank, (4,)) == [{"all_reduce": 1}] * 4


def test_a_norm_stays_within_the_ranks_that_split_its_tensor():
    def rank(mesh):
        row = mesh["dp"].get_local_rank()
        values = [noise(row, 4, 2), noise(9, 4, 2)]
        tensors = [placed(values[0], mesh["tp"], S0), placed(values[1], mesh["dp"], S0)]
        with funcol.check_ranks(False):  # The rows differ on purpose.
            found = [norm.to_local() for norm in torch._foreach_norm(tensors)]
        torch.testing.assert_close(found, [value.norm() for value in values])
        # As the stages of a pipeline, the rows need not make the same calls.
        norms = torch._foreach_norm(tensors[:1] * (row + 1))
        torch.testing.assert_close(norms[-1].to_local(), values[0].norm())

    on_mesh(rank, (2, 2), ("dp", "tp"))


@pytest.mark.parametrize("order", ORDERS)
def test_meshes_of_different_ranks_share_one_all_reduce(order):
    def rank():
        homes = [([0, 1], S0), ([2], R), ([2, 1], R), ([1, 2], S0)]
        values = [noise(at, 1 + at, 2) for at in range(len(homes))]
        values[1] = values[1] * (1 + 2j)
        tensors = [
            distribute_tensor(value, DeviceMesh(device_type(), ranks), [where])
            for value, (ranks, where) in zip(values, homes, strict=True)
        ]
        with CommDebugMode() as mode:
            found = torch.stack(torch._foreach_norm(tensors, order)).full_tensor()
        torch.testing.assert_close(found, torch.stack(torch._foreach_norm(values, order)))
        return dict(mode.get_comm_counts())

    assert funcol.simulate(rank, 3) == [{"all_reduce": 1}] * 3


class Names(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.add(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def test_defaults_take_lists_where_they_do_for_plain_tensors():
    def list_operators(mesh, where):
        parameter = nn.Parameter(placed(noise(0, 4, 2), mesh, where))
        parameter.grad = placed(noise(1, 4, 2), mesh, where)
        with Names() as names:
            clip_grad_norm_([parameter], 1.0)
            nn.utils.clip_grad_value_([parameter], 1.0)
            torch.optim.AdamW([parameter]).step()
        return {name for name in names.seen if name.startswith("_foreach")}

    for plain, sharded in on_mesh(lambda m: (list_operators(m, None), list_operators(m, S0))):
        assert sharded == plain >= {"_foreach_norm", "_foreach_mul_", "_foreach_clamp_min_"}
