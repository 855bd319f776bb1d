"""Writes to local tensors, against views that took communication."""

import copy
import gc
import weakref

import pytest
import torch
from oracle import S0, S1, R, assert_same, collectives, on_mesh, part, place, sample
from torch import nn

import funcol
from dtensor import DTensor, ShardingError, distribute_tensor, init_device_mesh
from dtensor.parallel import ColwiseParallel, SequenceParallel, parallelize_module


def local(x):
    return x.to_local() if isinstance(x, DTensor) else x


def write_then_write_the_view(x, add):
    row = x[1]
    add(local(x))
    row += 10
    return row


def write_then_read_the_view(x, add):
    row, held = x[1], local(x)
    before = row * 1
    add(held)
    between = row * 1
    add(held)
    return before, between, row[1:], local(row)


def write_to_a_direct_view(x, add):
    row = x[2]
    add(local(x[:, 1:]))
    return row


def write_to_the_view(x, add):
    before = x * 2
    add(local(x[1]))
    return before, x * 2


def write_to_an_alias_of_the_local_tensor(x, add):
    held = local(x[1]).data
    before = x * 2
    add(held)
    return before


def write_to_each_row(x, add):
    for row in x:
        add(local(row))
    for index in range(len(x)):
        add(local(x[index]))


def write_to_one_view_and_read_another(x, add):
    row, flat = x[1], x.as_strided((5,), (2,))
    add(held := local(row))
    between = flat * 1
    add(held)
    return between, x.as_strided((4,), (3,)), flat


def write_to_the_view_and_then_the_base(x, add):
    row = x[1]
    for _ in range(3):
        add(local(row))
        x.mul_(2)
        add(local(row))
        torch._foreach_mul_([x], 2)
    return row


PROGRAMS = [
    *(write_then_write_the_view, write_then_read_the_view, write_to_a_direct_view),
    *(write_to_the_view, write_to_each_row, write_to_one_view_and_read_another),
    *(write_to_the_view_and_then_the_base, write_to_an_alias_of_the_local_tensor),
]
WAYS = {
    "an operator": (torch.enable_grad, lambda t: t.add_(1)),
    "no gradients": (torch.no_grad, lambda t: t.add_(1)),
    "inference": (torch.inference_mode, lambda t: t.add_(1)),
    "data": (torch.enable_grad, lambda t: t.data.add_(1)),
    "numpy": (torch.enable_grad, lambda t: t.numpy().__iadd__(1)),
}


@pytest.mark.parametrize(("mode", "add"), WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_local_write_reaches_every_alias(program, mode, add):
    values = sample(4, 3)

    def rank(mesh):
        for _ in range(3):
            with mode():
                x, plain = distribute_tensor(values, mesh, [S0, R][: mesh.ndim]), values.clone()
                assert_same([program(x, add), x], [program(plain, add), plain])

    on_mesh(rank)
    on_mesh(rank, (2, 2))


@pytest.mark.parametrize(("mode", "add"), WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("make", [DTensor.from_local, DTensor])
def test_a_write_to_the_given_tensor(make, mode, add):
    values = sample(4, 3)

    def rank(mesh):
        for _ in range(2):
            with mode():
                x = make(given := part(values, mesh, S1), mesh, [S1], shape=values.shape)
                column = x[:, 1]
                add(given)
                column *= 2
                assert_same(x, (values + 1) * torch.tensor([1, 2, 1]))

    on_mesh(rank)


@pytest.mark.parametrize(("mode", "add"), WAYS.values(), ids=WAYS)
def test_layers_that_share_a_gather_see_a_local_write(mode, add):
    values = sample(1, 4, 2)
    model = nn.Sequential(nn.Tanh(), nn.Linear(2, 2)).double().requires_grad_(False)

    def run(model):
        with mode():
            before = model[1](hidden := model[0](values))
            add(local(hidden))
            return before, model[1](hidden)

    def rank(mesh):
        linear = ColwiseParallel(input_layouts=S1, output_layouts=R)
        sharded = parallelize_module(
            copy.deepcopy(model), mesh, {"0": SequenceParallel(), "1": linear}
        )
        sharded[0].register_forward_pre_hook(lambda _, args: place(*args, mesh, S1), prepend=True)
        for _ in range(2):
            assert_same(run(sharded), run(model))

    on_mesh(rank)


def test_a_write_that_changes_nothing_on_some_ranks():
    values = torch.tensor([[-1.0, 2], [3, 4]])

    def rank(mesh):
        x = place(values, mesh, S0)
        row = x[0]
        x.to_local().clamp_min_(0)
        assert_same(row, values[0].clamp_min(0))

    on_mesh(rank, (3,))


def test_reading_local_tensors_on_one_rank_sends_nothing():
    values = torch.tensor([[1, torch.nan], [3, 4]])

    def rank(mesh):
        x = distribute_tensor(values, mesh, [S0])
        row = x[0]
        held = (x.to_local(), row.to_local()) if mesh.get_rank() == 0 else ()
        assert collectives(lambda: (x * 2, row * 2, held))[1] == {}
        assert_same([x, row], [values, values[0]])

    on_mesh(rank)


def write_on_one_rank():
    x = place(torch.zeros(2, 2), init_device_mesh("cpu", (2,)), S0)
    row = x[1]
    if funcol.get_rank() == 1:
        x.to_local().add_(1)
    try:
        row += 10
        x.full_tensor()
    except (ShardingError, funcol.CollectiveError) as error:
        return type(error)
    return None


def test_a_write_on_only_some_ranks_is_refused():
    assert funcol.simulate(write_on_one_rank, 2) == [funcol.CollectiveMismatchError, ShardingError]


@pytest.mark.parametrize("read", [lambda x, row: x + 1, lambda x, row: row + 1])
def test_a_write_to_a_local_tensor_that_is_behind_is_refused(read):
    def rank(mesh):
        x = place(torch.zeros(2, 2), mesh, S0)
        held = (row := x[1]).to_local()
        x += 1
        held += 10
        with pytest.raises(ShardingError, match="again before each write"):
            read(x, row)
        assert_same([x, row], [torch.ones(2, 2), torch.ones(2)])

    on_mesh(rank)


@pytest.mark.parametrize("keeps_base", [True, False])
def test_the_copy_of_the_base_is_freed_with_no_garbage_collection(keeps_base):
    def rank(mesh):
        x = place(torch.zeros(2, 2), mesh, S0)
        storage = weakref.ref(x[1].to_local().untyped_storage())
        x = x.add_(1) if keeps_base else None
        return storage()

    gc.disable()
    try:
        assert on_mesh(rank) == [None, None]
    finally:
        gc.enable()
