"""Meshes, their sub-meshes, and calls whose operands lie on different ones."""

import copy
import pickle

import pytest
import torch
from oracle import S0, S1, P, R, assert_same, collectives, on_mesh, place, sample

import funcol
from dtensor import DeviceMesh, DTensor, distribute_tensor, init_device_mesh

NAMES = ("dp", "tp")


def test_each_rank_knows_its_place():
    def rank(mesh):
        assert (mesh.ndim, mesh.shape, mesh.size(), mesh.size("tp")) == (2, (2, 3), 6, 3)
        assert mesh.mesh.tolist() == [[0, 1, 2], [3, 4, 5]]
        assert mesh.get_coordinate() == (mesh.get_local_rank(0), mesh.get_local_rank("tp"))
        return mesh.get_rank(), mesh.get_coordinate()

    assert on_mesh(rank, (2, 3), NAMES) == [(rank, divmod(rank, 3)) for rank in range(6)]


def test_a_sub_mesh_is_the_callers_slice_of_the_grid():
    def rank(mesh):
        grid, (a, b, c) = torch.arange(12).view(2, 3, 2), mesh.get_coordinate()
        assert mesh["b"].mesh.tolist() == grid[a, :, c].tolist()
        assert mesh["a", "c"].mesh.tolist() == grid[:, b].tolist()
        assert mesh["c", "a"].mesh.tolist() == grid[:, b].T.tolist()
        assert mesh["a", "c"]["c"] == mesh["c"]
        assert mesh["c", "a"]["a", "c"] == mesh["a", "c"]
        assert mesh["c", "b", "a"]["a", "b", "c"] == mesh
        assert mesh["a", "b", "c"] == mesh

    on_mesh(rank, (2, 3, 2), ("a", "b", "c"))


def test_a_mesh_is_a_value():
    def rank(mesh):
        same = DeviceMesh("cpu", torch.arange(4).view(2, 2), mesh_dim_names=NAMES)
        assert len({mesh, same, copy.deepcopy(mesh)}) == 1
        assert pickle.loads(pickle.dumps(mesh["tp"])) == mesh["tp"]
        assert mesh != DeviceMesh("cpu", [[0, 2], [1, 3]], mesh_dim_names=NAMES)
        assert repr(mesh) == "DeviceMesh('cpu', [[0, 1], [2, 3]], mesh_dim_names=('dp', 'tp'))"

    on_mesh(rank, (2, 2), NAMES)


def test_ranks_may_come_in_any_order_and_leave_some_out():
    def rank():
        mesh = DeviceMesh("cpu", [2, 0])
        x = distribute_tensor(torch.arange(3) + 10 * funcol.get_rank(), mesh, [S0])
        return mesh.get_coordinate(), x.shape, x.to_local().tolist()

    assert funcol.simulate(rank, 3) == [
        ((1,), (3,), [22]),
        (None, (3,), []),
        ((0,), (3,), [20, 21]),
    ]


def test_a_with_block_supplies_the_mesh():
    def rank(mesh):
        with mesh:
            with mesh["tp"]:
                assert DTensor.from_local(torch.ones(2)).device_mesh == mesh["tp"]
            assert distribute_tensor(torch.ones(2)).device_mesh == mesh

    on_mesh(rank, (2, 2), NAMES)


def test_sub_meshes_may_hold_different_tensors():
    def rank(mesh):
        x = torch.arange(5.0) * (1 + mesh.get_local_rank("dp"))
        return (place(x, mesh["tp"], S0) * 2).sum().item()

    assert on_mesh(rank, (2, 2), NAMES) == [20, 20, 40, 40]


def test_operands_on_two_sub_meshes_meet_on_their_root_for_free():
    x, w = sample(3, 4), sample(4, 5)

    def rank(mesh):
        rows, columns = place(x, mesh["dp"], S0), place(w, mesh["tp"], S1)
        y, counts = collectives(lambda: rows @ columns)
        assert (y.device_mesh, y.placements, counts) == (mesh, (S0, S1), {})
        assert_same(y, x @ w)

    on_mesh(rank, (2, 2), NAMES)


@pytest.mark.parametrize("placement", [R, P, S0, S1], ids=str)
@pytest.mark.parametrize(("first", "second"), [([0, 1], [2, 3]), ([0, 1, 2, 3], [3, 1])])
def test_operands_on_unrelated_meshes_give_the_plain_result(first, second, placement):
    x, y = sample(3, 4).requires_grad_(), sample(3, 4).requires_grad_()
    (x * y).sum().backward()

    def rank():
        a = place(x, DeviceMesh("cpu", first), S0)
        b = place(y, DeviceMesh("cpu", second), placement)
        assert_same(a * b, x * y)
        (a * b).sum().backward()
        assert_same([a.grad, b.grad], [x.grad, y.grad])
        with torch.no_grad():
            assert_same(b.add_(a), x + y)

    funcol.simulate(rank, 4)


def test_a_rank_outside_the_mesh_follows_the_metadata():
    x = sample(5, 4).requires_grad_()

    def program(t):
        y = (t @ t.T).reshape(-1)[3:9].cumsum(0)
        y[1:3].mul_(2)
        return y

    program(x).sum().backward()

    def rank():
        t = place(x, init_device_mesh("cpu", (2,)), S0)
        for _ in range(2):
            with torch.no_grad():
                assert_same(program(t), program(x))
        program(t).sum().backward()
        assert_same(t.grad, x.grad)

    funcol.simulate(rank, 3)
