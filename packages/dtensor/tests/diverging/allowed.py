"""Programs whose ranks differ harmlessly, and must raise no false alarm."""

import pytest
import torch
from torch import nn

import dtensor
import dtensor.checkpoint
import funcol
from diverging.setting import (
    Model,
    assert_same_state,
    batch,
    loss_of,
    program,
    rows,
    seeded,
    split,
    train,
)
from dtensor import DTensor, Shard, distribute_tensor
from dtensor.parallel import (
    fully_shard,
)
from funcol import ReplicaMismatchError, get_rank


@program
def one_call_from_different_lines(mesh):
    if get_rank() == 0:
        x = DTensor.from_local(torch.ones(2), mesh, [Shard(0)])
        total = (x * torch.ones(4)).sum().item()
    else:
        x = DTensor.from_local(torch.ones(2), mesh, [Shard(0)])
        total = (x * torch.ones(4)).sum().item()
    assert total == 4


@program
def local_work_of_one_rank(mesh):
    x, ones = rows(mesh), torch.ones(2)
    for step in range(4):
        if get_rank() == step % 2:
            (x * torch.randn(2) + 0.25 * step).to_local()
            x.detach().t().clone()
            DTensor.from_local(torch.ones(2, 2), mesh, [Shard(0)]).relu()
        y = DTensor.from_local(torch.ones(2, 2), mesh, [Shard(0)])
        assert (x * ones + y).sum().item() == 36


@program
def one_rank_alone_reads_a_replicated_value(mesh):
    whole = dtensor.ones(3, device_mesh=mesh)
    for step in range(3):
        total = (whole * torch.full((3,), step)).sum()
        if get_rank() == 0:
            assert total.item() == 3 * step
        assert rows(mesh).sum().item() == 28


@program
def one_rank_alone_counts_operations(mesh):
    from torch.utils.flop_counter import FlopCounterMode

    model = split(mesh)
    if get_rank() == 0:
        with FlopCounterMode(display=False):
            train(model, [0])
    else:
        train(model, [0])
    assert_same_state(train(model, [1, 2]), train(seeded(0, Model), range(3)))
    with pytest.raises(ReplicaMismatchError):
        model(batch(get_rank()))


@program
def values_that_are_not_finite_or_not_read(mesh):
    x, odd = rows(mesh), torch.tensor([float("nan"), float("-inf")])
    assert (x + odd).full_tensor()[:, 0].isnan().all()
    rubbish = torch.full((4, 4), float(get_rank()))
    assert torch.addmm(rubbish, x, torch.ones(2, 4), beta=0).sum().item() == 112
    assert rubbish.clone()[:, :2].copy_(x).sum().item() == 28
    assert DTensor.from_local(rubbish, mesh).fill_(2).sum().item() == 32
    own_part = distribute_tensor(rubbish * 0 + get_rank(), mesh, [Shard(0)], src_data_rank=None)
    assert own_part.sum().item() == 8


@program
def own_batches_under_fully_shard(mesh):
    model, plain = fully_shard(seeded(0, Model), mesh=mesh), seeded(0, Model)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        loss_of(plain, torch.cat([batch(2 * step), batch(2 * step + 1)])).backward()
        optimizer.step()
    assert_same_state(train(model, range(get_rank(), 6, 2)), plain)


@program
def the_switch(mesh):
    with funcol.check_ranks(False):
        total = (rows(mesh) * torch.full((2,), get_rank())).sum().item()
    assert total == 22
    with pytest.raises(ReplicaMismatchError):
        (rows(mesh) * torch.full((2,), get_rank())).sum().item()


@program
def one_rank_alone_evaluates_hooks_and_wraps(mesh):
    def wrap(module, inputs, mesh):
        return DTensor.from_local(inputs[0], mesh, [Shard(0)])

    layer = dtensor.distribute_module(seeded(0, lambda: nn.Linear(2, 2)), mesh, input_fn=wrap)
    model = nn.Sequential(nn.Sequential(nn.Sequential(layer)))
    if get_rank() == 0:
        layer.register_full_backward_hook(lambda *grads: None)
    for _ in range(2):
        if get_rank() == 0:
            with torch.no_grad():
                model(torch.ones(3, 2))
            DTensor.from_local(torch.randn(2), mesh).neg()
        assert DTensor.from_local(torch.ones(2), mesh).sum().item() == 2
        model(torch.ones(3, 2, requires_grad=True)).sum().backward()
    assert layer.bias.grad.tolist() == [12, 12]
    with pytest.raises(ReplicaMismatchError):
        DTensor.from_local(torch.full((2,), 1.0 + get_rank()), mesh).sum().item()


@program
def equal_values_in_other_forms(mesh):
    row = torch.ones(2).expand(4, 2)
    own, zero = (row.contiguous(), -0.0) if get_rank() else (row, 0.0)
    assert (rows(mesh) * own + zero).sum().item() == 28
