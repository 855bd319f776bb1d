"""Programs whose ranks differ, and must all raise."""

import copy
import io
import tempfile

import pytest
import torch
from torch import nn

import dtensor
import dtensor.checkpoint
import funcol
from diverging.setting import (
    Model,
    batch,
    loss_of,
    program,
    rows,
    seeded,
    split,
    train,
)
from dtensor import DTensor, Partial, Replicate, Shard
from dtensor.parallel import (
    fully_shard,
)
from funcol import CollectiveMismatchError, ReplicaMismatchError, get_rank


@program
def dropout_after_an_extra_draw(mesh):
    model = split(mesh, dropout=0.3)
    if get_rank() == 0:
        torch.rand(1)
    with pytest.raises(ReplicaMismatchError):
        model(batch(0))


@program
def own_batches_under_tensor_parallelism(mesh):
    model = split(mesh)
    with pytest.raises(ReplicaMismatchError) as caught:
        model(batch(get_rank()))
    for words in ("aten.linear", "setting.py:", "seeds", "sampler", "skip", "check_replicas()"):
        assert words in str(caught.value)
    assert "in the module 'up' (Linear)" in str(caught.value)
    torch.testing.assert_close(model(batch(0)), seeded(0, Model)(batch(0)))


@program
def a_skipped_batch(mesh):
    model = train(split(mesh), range(4))
    with pytest.raises(ReplicaMismatchError):
        train(model, [4 + get_rank()])


@program
def a_sampler_that_deals_by_rank(mesh):
    data = torch.cat([batch(seed) for seed in range(4)])
    sampler = torch.utils.data.DistributedSampler(data, 2, get_rank())
    model = split(mesh)
    with pytest.raises(ReplicaMismatchError):
        loss_of(model, next(iter(torch.utils.data.DataLoader(data, 4, sampler=sampler))))


@program
def reading_different_numbers(mesh):
    x = rows(mesh)
    leaves = [DTensor.from_local(torch.tensor(1.0), mesh, [Partial()]) for _ in range(2)]
    scaled = [(x * torch.full((2,), factor)).sum() for factor in (2.0, 3.0)]
    halves = [x.bfloat16(), x.bfloat16().neg()]
    for pair in ([x.sum(), x.square().sum()], leaves, scaled, [x[:, 0].sum(), x[:, 1].sum()]):
        with pytest.raises(CollectiveMismatchError, match="different tensors"):
            pair[get_rank()].item()
    with pytest.raises(CollectiveMismatchError, match="different tensors"):
        halves[get_rank()].sum()


@program
def a_write_that_one_rank_makes(mesh):
    for write in (lambda x: x.add_(1), lambda x: x.data.mul_(2), lambda x: x[:, 0].zero_()):
        x = rows(mesh)
        if get_rank() == 1:
            write(x)
        with pytest.raises(CollectiveMismatchError, match="different tensors"):
            x.full_tensor()


@program
def numbers_that_differ(mesh):
    x = rows(mesh)
    for result in (
        lambda: x * (0.5 + get_rank()),
        lambda: x / (2 + get_rank()),
        lambda: torch._foreach_mul([x], [0.5 + get_rank()])[0],
        lambda: dtensor.full((4,), get_rank(), device_mesh=mesh, placements=[Shard(0)]),
    ):
        with pytest.raises(CollectiveMismatchError):
            result().full_tensor()


@program
def units_of_equal_size_that_ranks_call_in_turn(mesh):
    experts = [fully_shard(nn.Linear(4, 4), mesh=mesh) for _ in range(2)]
    for pair in (experts, [copy.deepcopy(experts[0]) for _ in range(2)]):
        with pytest.raises(CollectiveMismatchError, match="different tensors"):
            pair[get_rank()](torch.ones(4))


@program
def parts_that_do_not_fit(mesh):
    x = DTensor.from_local(torch.ones(3 - get_rank(), 2), mesh, [Shard(0)])
    with pytest.raises(CollectiveMismatchError, match="shape="):
        x.mean(0).full_tensor()
    own = torch.ones(2, dtype=[torch.float32, torch.int32][get_rank()])
    with pytest.raises(dtensor.ShardingError, match="different dtypes"):
        DTensor.from_local(own, mesh, [Shard(0)], run_check=True)


@program
def a_value_is_not_read_though_no_collective_comes(mesh):
    whole, own = dtensor.ones(3, device_mesh=mesh), torch.full((3,), float(get_rank()))
    reads = (lambda y: y.sum().item(), DTensor.tolist, DTensor.full_tensor)
    for read in (*reads, lambda y: torch.save(y, io.BytesIO())):
        for make in (lambda: whole + own, lambda: DTensor.from_local(own, mesh, [Replicate()])):
            with pytest.raises(ReplicaMismatchError):
                read(make())


@program
def nor_is_it_saved(mesh):
    with tempfile.TemporaryDirectory() as own:
        folder = funcol.broadcast(torch.tensor(list(own.encode())), 0, mesh.ranks).tolist()
        for change in (
            lambda x: x.mul_(torch.full((2,), 1.0 + get_rank())),
            lambda x: x.mul_(1.0 + get_rank()),
            lambda x: x.neg_() if get_rank() else x,
        ):
            with pytest.raises(CollectiveMismatchError):
                dtensor.checkpoint.save({"x": change(rows(mesh))}, bytes(folder).decode())


@program
def a_gradient_that_is_not_replicated(mesh):
    x = rows(mesh).requires_grad_()
    (x.full_tensor() * (1 + get_rank())).sum().backward()
    with pytest.raises(ReplicaMismatchError):
        x.grad.full_tensor()


@program
def calls_of_different_dtypes_on_the_legacy_back_end(mesh):
    own = torch.ones(2, dtype=[torch.float32, torch.int32][get_rank()])
    with funcol.use_backend("legacy"):
        with pytest.raises(CollectiveMismatchError, match="int32"):
            funcol.wait_tensor(funcol.all_reduce(own, "sum", mesh.ranks))
        with pytest.raises(ReplicaMismatchError):
            split(mesh)(batch(get_rank()))


@program
def differences_that_might_hide(mesh):
    x, own, least = rows(mesh), get_rank(), torch.finfo(torch.float32).min
    model = fully_shard(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), mesh=mesh)
    model(torch.ones(4)).sum().backward()
    for make in (
        lambda: x[:, -1 - own],
        lambda: x.clamp(**{("min", "max")[own]: 3}),
        lambda: x.div(2, rounding_mode=(None, "floor")[own]),
        lambda: x + torch.tensor([least, own]),
        lambda: x + torch.tensor([0, float(("inf", "-inf")[own])]),
        lambda: model[own].weight.grad,
    ):
        with pytest.raises(CollectiveMismatchError):
            make().full_tensor()


@program
def differences_after_noise_in_the_last_bits(mesh):
    x = rows(mesh)
    assert (x * torch.full((2,), 1 + 2e-7 * get_rank())).sum().item() == pytest.approx(28)
    pair = [x * torch.full((2,), factor) for factor in (2.0, 3.0)]
    with pytest.raises(CollectiveMismatchError, match="different tensors"):
        pair[get_rank()].full_tensor()
    x.mul(0.5 + get_rank())
    with pytest.raises(ReplicaMismatchError, match="a different number"):
        x.full_tensor()
