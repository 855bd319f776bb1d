"""Writes to DTensors and through their views."""

import pytest
import torch
from oracle import (
    S0,
    S1,
    S2,
    P,
    R,
    arrangements,
    assert_same,
    check,
    check_all,
    collectives,
    device_type,
    here,
    on_every_device,
    on_mesh,
    place,
    sample,
)

import dtensor
import funcol
from dtensor import ShardingError, distribute_tensor, init_device_mesh

pytestmark = on_every_device

WRITES = {
    "a slice": lambda x: x[1:3].zero_(),
    "a row": lambda x: x[2].add_(x[0]),
    "a flat view": lambda x: x.view(-1)[5:17].mul_(2),
    "a mask": lambda x: x.masked_fill_(x > 0, 7),
    "indices": lambda x: x.index_add_(
        0, here(torch.tensor([3, 0, 3])), here(torch.ones(3, 6).double())
    ),
    "an expanded view": lambda x: x.expand(3, 4, 6)[2, 1:3].add_(1),
    "the repeats of an expanded view": lambda x: x[1:2].expand(3, 6).fill_(2),
    "overlapping windows": lambda x: x.unfold(0, 2, 1)[1].add_(1),
    "raw strides": lambda x: x[1:].as_strided((3, 2), (7, 2), 1).neg_(),
    "another dtype": lambda x: x.view(torch.int32)[1].zero_(),
    "data": lambda x: x.data[1:3].add_(1),
    "a transposed tensor": lambda x: x.t_()[1:4].add_(1),
    "two outputs": lambda x: torch.aminmax(x[2:] * 2, dim=0, out=(x[0], x[1])),
    "several views at once": lambda x: torch._foreach_add_([x[0], x[3], x[1:3, :2]], 1),
    "a pending sum": lambda x: x.sum(0).clamp_(-0.5, 0.5),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_reaches_the_base(write):
    check_all(write, sample(4, 6), reductions=("sum", "max"), grad=False)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.conj()[1].add_(1j),
        lambda x: x.conj().imag[1:3].add_(1),
        lambda x: x.expand(2, 4, 3).conj()[1].add_(1j),
        lambda x: x.unfold(0, 2, 1).conj()[1].add_(1j),
        lambda x: x[1:].conj().as_strided((2, 2), (3, 1), 0).add_(1j),
    ],
)
def test_a_write_through_a_conjugate_reaches_the_base(write):
    check_all(write, sample(4, 3, dtype=torch.complex128), grad=False)


def test_several_direct_and_mirrored_views_written_at_once():
    def write(x):
        torch._foreach_mul_([x[0], x[:, 2:][1:], x[2, :2]], [2, 3, 4])

    check_all(write, sample(4, 6), grad=False)


def test_a_write_keeps_the_placement():
    x = sample(4, 6)

    def rank(mesh):
        for where in arrangements(x.shape, mesh.shape):
            y, other = place(x, mesh, where), place(x, mesh, S1)
            before = y.placements
            assert y.add_(other).abs_() is y
            assert torch.mul(y, other, out=y) is y
            assert y.placements == before
            assert_same(y, (2 * x).abs() * x)

    on_mesh(rank)


def test_local_writes_need_no_communication():
    def write(x, y):
        x.mul_(2).add_(y)[:, 1:3].neg_()
        x.t()[0].zero_()

    for placement in (R, P, S0):
        check(write, sample(3, 4), sample(3, 4), placements=[placement, R], strict=True, grad=False)


def test_a_view_is_refreshed_only_when_it_is_stale_and_read():
    x = sample(4, 6)

    def rank(mesh):
        base = place(x, mesh, S0)
        view = base[2]
        assert collectives(lambda: view + 1)[1] == {}
        assert collectives(lambda: base.add_(1).add_(1))[1] == {}
        assert collectives(view.__repr__)[1] == {}
        assert sum(collectives(lambda: view + view + view)[1].values()) == 1
        assert_same(view, x[2] + 2)

    on_mesh(rank)


def test_a_write_that_strict_mode_refuses_changes_nothing():
    x = sample(4, 6)

    def rank(mesh):
        base = place(x, mesh, P)
        with pytest.raises(ShardingError, match="clamp_"), dtensor.strict():
            base.clamp_(0, 1)
        assert_same(base, x)

    on_mesh(rank)


@pytest.mark.parametrize("placement", [P, S0, S1], ids=str)
def test_aliases_cross_the_edge_of_inference_mode(placement):
    def program(x):
        outside = x[1]
        with torch.inference_mode():
            inside = x[1:3]
            outside.add_(1)
            inside.mul_(2)
        x.add_(1)
        return outside, inside

    check(program, sample(4, 6), placements=[placement], grad=False)


def test_assigning_data_keeps_the_parameter():
    x = sample(4, 6)

    def rank(mesh):
        parameter = torch.nn.Parameter(place(x, mesh, S0))
        old = parameter.detach()[1:3]
        parameter.data = parameter.data * 2
        assert_same([parameter, old], [2 * x, x[1:3]])
        parameter.data = x[:3].float()
        (parameter * parameter).sum().backward()
        assert_same(parameter.grad, 2 * x[:3].float())

    on_mesh(rank)


def test_outputs_are_resized_and_converted():
    def program(x):
        empty, wide = x.new_empty(0), torch.empty_like(x, dtype=torch.float64)
        return torch.mm(x, x.T, out=empty), torch.add(x, 1, out=wide), x.clone().resize_(2, 5)

    check_all(program, sample(4, 3, dtype=torch.float32), grad=False)


@pytest.mark.parametrize("placement", [R, S0])
def test_an_empty_out_gets_memory_of_its_own_where_the_result_would_be_the_input(placement):
    def program(x):
        return torch.conj_physical(x, out=x.new_empty(0)).add_(1), x

    check(program, sample(4, 3), placements=[placement], grad=False)


def test_autograd_notices_a_write_through_a_view_that_took_communication():
    def rank(mesh):
        y = place(sample(4, 6).requires_grad_(), mesh, S0).exp()
        with torch.no_grad():
            for _ in range(2):
                y[1:3].zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()

    on_mesh(rank)


@pytest.mark.parametrize("placement", [R, S0, S1, P])
def test_kron_writes_its_out_through_an_undeclared_view(placement):
    tensors = sample(2, 3), sample(3, 2), sample(6, 6)
    placements = [S0, S1, placement]
    check(lambda a, b, out: torch.kron(a, b, out=out), *tensors, placements=placements, grad=False)


def test_addbmm_resizes_a_tensor_that_broadcasts():
    tensors = sample(1), sample(3, 2, 4), sample(3, 4, 5)
    for placement in (R, S0, P):
        check(torch.Tensor.addbmm_, *tensors, placements=[placement, S0, S2], grad=False)


def test_an_out_over_an_input_is_accepted_or_refused_as_on_one_device():
    check(lambda x: torch.cumsum(x, 0, out=x), sample(5, 2), placements=[S0], grad=False)
    check(lambda x: torch.neg(x, out=x), sample(5), placements=[S0], grad=False, strict=True)
    check(
        lambda x: torch.cat([x[0], x[1, :0]], out=x[1]), sample(2, 4), placements=[S1], grad=False
    )

    def rank(mesh):
        x = place(torch.arange(6.0), mesh, S0)
        with pytest.raises(RuntimeError, match="single memory location"):
            torch.gather(x, 0, here(torch.arange(6)), out=x)
        with pytest.raises(RuntimeError, match="single memory location"):
            torch.neg(x[1:], out=x[:-1])
        empty = x.new_empty(0)
        with pytest.raises(RuntimeError, match="single memory location"):
            torch.cat([empty, x], out=empty)
        with pytest.raises(RuntimeError, match="single memory location"):
            torch.index_select(x, 0, here(torch.arange(3)), out=x.clone()[:1].expand(3))

    on_mesh(rank)


@pytest.mark.parametrize("other", [S0, S1])
def test_autograd_notices_a_write_to_a_list_of_tensors(other):
    def run():
        mesh = init_device_mesh(device_type(), (2,))
        x, y = (distribute_tensor(torch.ones(4, 6), mesh, [p]) for p in (S0, other))
        loss = (x * torch.ones((), requires_grad=True)).sum()
        torch._foreach_add_([x], [y])
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    funcol.simulate(run, 2)


def test_a_write_through_a_repeated_undeclared_view():
    def rank(mesh):
        plain = sample(4, 6)
        for has_mirror in (False, False, True):
            x, expected = place(plain, mesh, S0), plain.clone()
            rows = x[1:3] if has_mirror else x.clone()[1:3]
            torch.ops.aten._unsafe_view(x, [4, 2, 3]).mul_(2)
            assert_same(rows, (expected * (1 + has_mirror))[1:3])

    on_mesh(rank)
