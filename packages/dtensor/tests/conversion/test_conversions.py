"""The ways into a DTensor and out of it, with their first and second gradients."""

import itertools

import pytest
import torch
from oracle import (
    S0,
    S1,
    Arrangement,
    P,
    R,
    arrangements,
    assert_same,
    collectives,
    device_type,
    here,
    noting,
    on_every_device,
    on_mesh,
    part,
    place,
    sample,
    seeded_product,
    term,
    thinned,
)

import funcol
from dtensor import DeviceMesh, DTensor, Partial, Shard, distribute_tensor

pytestmark = on_every_device


def two_gradients(loss, x):
    """The gradient of `loss`, and that of the gradient's square."""
    (first,) = torch.autograd.grad(loss, x, create_graph=True)
    return first, torch.autograd.grad((first * first).sum(), x)[0]


def cubed(x):
    return (x * x * x).sum()


@pytest.mark.parametrize("mesh_shape", [(3,), (2, 2)], ids=str)
def test_distribute_tensor_cuts_the_first_ranks_values(mesh_shape):
    x = sample(5, 6)
    cases = seeded_product([arrangements(x.shape, mesh_shape, ("sum", "max"))], 40)

    def rank(mesh):
        for ((placements, order),) in cases:
            own = x + mesh.get_rank()
            y = distribute_tensor(own, mesh, placements, order=order)
            own.zero_()
            assert_same(y, x, exact=True)

    on_mesh(rank, mesh_shape)


def test_src_data_rank():
    def rank(mesh):
        own = torch.full((2,), mesh.get_rank())
        assert distribute_tensor(own, mesh, [S0], src_data_rank=1).tolist() == [1, 1]
        y, counts = collectives(lambda: distribute_tensor(own, mesh, [S0], src_data_rank=None))
        own.fill_(7)
        assert (y.tolist(), counts) == ([0, 1], {})

    on_mesh(rank)


def test_distribute_tensor_makes_a_leaf_of_a_leaf_and_differentiates_others():
    x = sample(5, 2).requires_grad_()
    expected = two_gradients(cubed(x * 2), x)

    def rank(mesh):
        leaf = distribute_tensor(x, mesh, [S0])
        assert (leaf.is_leaf, leaf.requires_grad) == (True, True)
        for placement, source in itertools.product([R, P, S0, S1], [0, None]):
            y = distribute_tensor(x * 2, mesh, [placement], src_data_rank=source)
            assert_same(two_gradients(cubed(y), x), expected)

    on_mesh(rank)


def test_from_local_and_to_local_share_memory_and_full_tensor_does_not():
    def rank(mesh):
        for placement in (R, S0):
            local = here(torch.zeros(2, 3))
            x, counts = collectives(lambda: DTensor.from_local(local, mesh, [placement]))  # noqa: B023
            assert (x.shape, counts) == ((2 if placement == R else 4, 3), {})
            local.add_(1)
            x.to_local().add_(2)
            x.full_tensor().add_(4)
            assert_same(x, torch.full(x.shape, 3.0))
            assert_same(local, torch.full((2, 3), 3.0))

    on_mesh(rank)


def test_run_check_finds_uneven_shapes_and_aligns_replicas():
    x = sample(5, 3)

    def rank(mesh):
        local = part(x, mesh, [R, S0]) + mesh.get_local_rank(0)
        assert_same(DTensor.from_local(local, mesh, [R, S0], run_check=True), x)
        nested = Arrangement((S0, S0), (1, 0))
        y = DTensor.from_local(part(x, mesh, nested), mesh, [S0, S0], run_check=True, order=(1, 0))
        assert_same(y, x)

    on_mesh(rank, (2, 2))


def test_the_constructor_makes_a_leaf():
    x = sample(3, 2)

    def rank(mesh):
        local = part(x, mesh, S0).requires_grad_()
        y = DTensor(local, mesh, [S0], shape=x.shape, dtype=x.dtype, requires_grad=True)
        (y * y).sum().backward()
        assert (y.is_leaf, local.grad) == (True, None)
        assert_same([y, y.grad], [x, 2 * x])
        assert not DTensor(local, mesh, [S0], shape=x.shape).requires_grad

    on_mesh(rank)


@pytest.mark.parametrize("mesh_shape", [(2,), (2, 2)], ids=str)
def test_gradients_through_redistribute_and_full_tensor(mesh_shape):
    x = sample(3, 4).requires_grad_()
    expected = two_gradients(cubed(x), x)
    options = arrangements(x.shape, mesh_shape, ("sum", "avg", "max"))
    cases = thinned(seeded_product([options, options], 30))

    def rank(mesh):
        for source, target in cases:
            with noting(f"From {source} to {target}."):
                leaf = place(x, mesh, source)
                y = leaf.redistribute(mesh, target.placements, order=target.order)
                assert_same(two_gradients(cubed(y), leaf), expected)
                first, second = two_gradients(cubed(leaf.full_tensor()), leaf)
                assert_same([first, second], expected)
                assert first.placements == tuple(
                    R if p.is_partial() else p for p in leaf.placements
                )

    on_mesh(rank, mesh_shape)


def test_gradients_cross_meshes():
    x = sample(3, 4).requires_grad_()
    expected = two_gradients(cubed(x), x)

    def rank():
        leaf = place(x, DeviceMesh(device_type(), [0, 1]), S0)
        y = leaf.redistribute(DeviceMesh(device_type(), [2, 1]), [S1])
        assert_same(two_gradients(cubed(y), leaf), expected)

    funcol.simulate(rank, 4)


@pytest.mark.parametrize("placement", [R, S0, S1, Shard(1, period=2)], ids=str)
def test_gradients_through_local_tensors(placement):
    x = sample(2, 4).requires_grad_()
    expected = two_gradients(cubed(x), x)

    def rank(mesh):
        def wrap(local):
            return DTensor.from_local(local, mesh, [placement], shape=x.shape)

        leaf = place(x, mesh, placement)
        assert_same(two_gradients(wrap(leaf.to_local() ** 3).sum(), leaf), expected)
        local = part(x.detach(), mesh, placement).requires_grad_()
        found = two_gradients(cubed(wrap(local).redistribute(mesh, [S1])), local)
        assert_same(found, [part(gradient, mesh, placement) for gradient in expected])

    on_mesh(rank, (3,))


@pytest.mark.parametrize(
    ("reduction", "reduce"),
    [
        ("sum", torch.sum),
        ("avg", torch.mean),
        ("product", torch.prod),
        ("min", torch.amin),
        ("max", torch.amax),
    ],
)
def test_each_term_of_a_partial_tensor_gets_its_own_gradients(reduction, reduce):
    x = sample(4) + 8
    terms = torch.stack([term(x, reduction, 3, index) for index in range(3)]).requires_grad_()
    expected = two_gradients(cubed(reduce(terms, 0)), terms)

    def rank(mesh):
        local = terms[mesh.get_rank()].detach().requires_grad_()
        found = two_gradients(cubed(DTensor.from_local(local, mesh, [Partial(reduction)])), local)
        assert_same(found, [gradient[mesh.get_rank()] for gradient in expected])

    on_mesh(rank, (3,))


def test_grad_placements_add_up_the_ranks_own_losses():
    x = sample(3, 2).requires_grad_()

    def rank(mesh):
        for placement, convert in [(R, DTensor.to_local), (S0, DTensor.full_tensor)]:
            leaf = place(x, mesh, placement)
            (convert(leaf, grad_placements=[P]) * (1 + mesh.get_rank())).sum().backward()
            assert_same(leaf.grad, torch.full_like(x, 3))

    on_mesh(rank)


@pytest.mark.parametrize("reduction", ["sum", "avg"])
def test_from_local_leaves_each_rank_a_term_of_the_gradient(reduction):
    w, x = sample(3).requires_grad_(), sample(5, 3)
    expected = two_gradients(cubed(x * w), w)

    def rank(mesh):
        pending, rows = [Partial(reduction)], place(x, mesh, S0)
        leaf = place(w, mesh, R)
        local = leaf.to_local(grad_placements=pending)
        y = DTensor.from_local(local, mesh, [R], grad_placements=pending)
        assert_same(two_gradients(cubed(rows * y), leaf), expected)

        own = w.detach().requires_grad_()
        loss = cubed(rows * DTensor.from_local(own, mesh, [R], grad_placements=pending))
        assert collectives(loss.backward)[1] == {}
        share = (3 * part(x, mesh, S0) ** 3 * w.detach() ** 2).sum(0)
        assert_same(own.grad, share * 3 if reduction == "avg" else share)

    on_mesh(rank, (3,))


@pytest.mark.parametrize("placements", [(R, S0), (P, S1), (P, R), (R, R)], ids=str)
def test_from_local_places_the_gradient_along_each_mesh_dimension(placements):
    x = sample(3, 5).requires_grad_()
    expected = two_gradients(cubed(x), x)

    def rank(mesh):
        for wanted in itertools.product(*([p] if p.is_shard() else [R, P] for p in placements)):
            with noting(f"With {wanted}."):
                leaf = place(x, mesh, list(placements))
                local = leaf.to_local(grad_placements=wanted)
                y = DTensor.from_local(
                    local, mesh, placements, shape=x.shape, grad_placements=wanted
                )
                assert_same(two_gradients(cubed(y), leaf), expected)

    on_mesh(rank, (2, 2))


@pytest.mark.parametrize("reduction", ["sum", "avg"])
def test_second_derivatives_through_the_terms_of_a_pending_reduction(reduction):
    x = sample(3, 5).requires_grad_()
    expected = two_gradients(cubed(x * 2), x)

    def rank(mesh):
        pending = Partial(reduction)
        for placements in ([pending, R], [S1, pending], [pending, pending]):
            leaf = place(x, mesh, placements)
            y = DTensor.from_local(leaf.to_local() * 2, mesh, placements, shape=x.shape)
            assert_same(two_gradients(cubed(y), leaf), expected)

    on_mesh(rank, (2, 3))


def test_communicating_in_other_dtypes():
    x = torch.rand(3, 2, requires_grad=True)

    def rank(mesh):
        leaf = place(x, mesh, S0)
        y = leaf.redistribute(mesh, [R], forward_dtype=torch.bfloat16, backward_dtype=torch.float32)
        y.backward(y.detach())
        assert_same([y, leaf.grad], [x.bfloat16(), x.bfloat16().float()], exact=True)

    on_mesh(rank)


def test_python_values_are_global_and_repr_is_local():
    x = sample(3, 2)

    def rank(mesh):
        for placement in (P, S0, S1):
            y = place(x, mesh, placement)
            assert (y.tolist(), y.sum().item()) == (x.tolist(), x.sum().item())
            assert bool((y == x.max()).any())
            assert f"{y.amax():.2f}" == f"{x.max():.2f}"
            assert torch.equal(y, x)
            assert not torch.equal(y, x.where(x < x.max(), 9))
            assert torch.allclose(y, x)
            text, counts = collectives(y.__repr__)
            assert ("shape=[3, 2]" in text, counts) == (True, {})

    on_mesh(rank)
