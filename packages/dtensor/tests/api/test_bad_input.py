"""Bad input gets an error that names the cause and the fix, on every rank."""

import re

import pytest
import torch
from oracle import S0, S1, P, R, assert_same, on_mesh, place, sample
from torch import nn

import funcol
from dtensor import (
    DeviceMesh,
    DTensor,
    Partial,
    Shard,
    ShardingError,
    distribute_tensor,
    init_device_mesh,
)
from dtensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

X = torch.zeros(4, 6)


def refused_everywhere(call, message, mesh_shape=(2,)):
    def rank(mesh):
        with pytest.raises(ShardingError, match=message):
            call(mesh)
        # The ranks are still in step.
        assert_same(distribute_tensor(X, mesh), X)

    on_mesh(rank, mesh_shape)


@pytest.mark.parametrize(
    "enter",
    [
        lambda mesh, placements: distribute_tensor(X, mesh, placements),
        lambda mesh, placements: DTensor.from_local(X, mesh, placements, shape=X.shape),
        lambda mesh, placements: DTensor(X, mesh, placements, shape=X.shape),
        lambda mesh, placements: place(X, mesh, S0).redistribute(mesh, placements),
    ],
    ids=["distribute_tensor", "from_local", "constructor", "redistribute"],
)
@pytest.mark.parametrize(
    ("placements", "message"),
    [
        ([Shard(2)], "out of range for a tensor of 2 dimension.*from -2 to 1"),
        ([Shard(-3)], "out of range.*from -2 to 1"),
        ([S0, R], "do not fit DeviceMesh.*one placement for each of its 1"),
        (S0, "Give a list"),
        ([Shard], "is not a placement.*instances"),
        ([Shard(1, unit=4)], "does not fit a tensor of shape.*unit must divide"),
        ([Shard(1, period=4)], "period must divide the dimension's 6"),
        ([Partial("band")], "not defined for torch.float32.*convert"),
    ],
)
def test_placements_that_do_not_fit(enter, placements, message):
    refused_everywhere(lambda mesh: enter(mesh, placements), message)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: Shard("0"), "an integer; got '0'"),
        (lambda m: Shard(0, unit=0), "unit=0.*positive integer"),
        (lambda m: Shard(0, unit=(1, 2), period=4), "as many periods"),
        (lambda m: Partial("mean"), "'mean'.*one of sum, avg"),
        (lambda m: init_device_mesh("cpu", (2, 3)), "ranks 0 to 3.*start more processes"),
        (lambda m: init_device_mesh("cpu", 4), "Give a tuple"),
        (lambda m: init_device_mesh("cuda:0", (4,)), "no index"),
        (lambda m: init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "a")), "2 distinct"),
        (lambda m: DeviceMesh("cpu", [0, 0]), "at most once"),
        (lambda m: DeviceMesh("cpu", [[0, 1], [2]]), "rectangular"),
        (lambda m: m["tp"], "no dimension 'tp'.*mesh_dim_names"),
        (lambda m: m[0], "by dimension names"),
        (lambda m: m.get_local_rank(), "Give an index below 2"),
        (lambda m: distribute_tensor(X), "Expected a device mesh.*init_device_mesh"),
        (lambda m: distribute_tensor([1.0], m), "got a list.*torch.tensor"),
        (lambda m: distribute_tensor(X.to_sparse(), m), "sparse.*to_dense"),
        (lambda m: distribute_tensor(X, m, src_data_rank=4), "has 4 ranks.*or None"),
        (lambda m: distribute_tensor(X[0, 0], m, [S0, R]), r"Use Replicate\(\)"),
        (lambda m: distribute_tensor(X, m, [P, Partial("max")]), "one kind of Partial"),
        (lambda m: distribute_tensor(X, m, [S0, S0], order=(0, 0)), "each of its dimensions once"),
        (lambda m: distribute_tensor(X, m, [S0, S0], order=1), "each of its dimensions once"),
        (lambda m: DTensor.from_local(distribute_tensor(X, m), m), "Use redistribute"),
        (lambda m: DTensor.from_local(X, m, [S0, R], shape=(4, 6)), r"\[2, 6\].*global shape"),
        (lambda m: DTensor.from_local(X, m, shape=(-1, 6)), "global sizes"),
        (lambda m: DTensor.from_local(X, m, shape=24), "global sizes"),
        (lambda m: DTensor.from_local(X, m, stride=(1,)), "Leave it out"),
        (lambda m: DTensor.from_local(X, m, grad_placements=[P]), "do not fit"),
        (lambda m: DTensor.from_local(X, m, grad_placements=[S0, R]), "add none"),
        (lambda m: DTensor.from_local(X, m, [S0, R], grad_placements=[P, P]), "Keep the Shards"),
        (lambda m: DTensor.from_local(X, m, grad_placements=[R, Partial("max")]), "pending 'max'"),
        (lambda m: DTensor.from_local(X, m, [Partial("min"), R], grad_placements=[R, P]), "'min'"),
        (lambda m: DTensor(X, m, [R, R], dtype=torch.int8), "Convert it first"),
        (lambda m: DTensor.from_local(X[: m.get_rank()], m, [S0, S0], run_check=True), "chunk"),
        (lambda m: distribute_tensor(X, m).to_local(grad_placements=[P]), "do not fit"),
        (lambda m: parallelize_module(nn.Linear(2, 2), m, ColwiseParallel()), r"1-D.*mesh\['tp'\]"),
    ],
)
def test_other_arguments(call, message):
    refused_everywhere(call, message, (2, 2))


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"dwon": RowwiseParallel()}, "'dwon' matches no module.*nearest name is 'down'"),
        ({"down.*": RowwiseParallel()}, "matches no module"),
        ({"act": RowwiseParallel()}, "Cannot shard 'act'.*is a ReLU.*Name the layers"),
        ({"down": RowwiseParallel(unit=4)}, "Cannot shard 'down'.*unit must divide"),
        ({"down": RowwiseParallel}, "instance of a style"),
    ],
)
def test_a_bad_plan_leaves_the_model_unchanged(plan, message):
    def call(mesh):
        model = nn.ModuleDict({"up": nn.Linear(4, 6), "act": nn.ReLU(), "down": nn.Linear(6, 4)})
        try:
            parallelize_module(model, mesh, {"up": ColwiseParallel()} | plan)
        finally:
            assert not any(isinstance(p, DTensor) for p in model.parameters())

    refused_everywhere(call, message)


def test_a_style_takes_one_placement():
    with pytest.raises(ShardingError, match=r"output_layouts is.*Give one placement"):
        ColwiseParallel(output_layouts=[S0, S1])


def test_no_process_group():
    with pytest.raises(funcol.CollectiveError, match=r"no process group.*funcol\.spawn.*torchrun"):
        init_device_mesh("cpu", (2,))


def test_a_rank_outside_the_mesh_cannot_read_values():
    def rank():
        x = distribute_tensor(torch.ones(()), DeviceMesh("cpu", [0]))
        if funcol.get_rank() == 1:
            with pytest.raises(ShardingError, match=r"not in DeviceMesh.*get_coordinate"):
                x.item()

    funcol.simulate(rank, 2)


@pytest.mark.parametrize("placement", [R, P, S0, S1], ids=str)
@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.sum(2),
        lambda x: x.transpose(0, -3),
        lambda x: x[2],
        lambda x: x.view(5, -1),
        lambda x: x.T.view(-1),
        lambda x: x @ x,
        lambda x: x @ x.T.float(),
        lambda x: x + torch.ones(5),
        lambda x: x.long().mean(),
        lambda x: x.long().add_(0.5),
        lambda x: x.bool().argmax(),
        lambda x: x.bool().neg(),
        lambda x: x[:1].expand(3, 6).add_(1),
        lambda x: x[:, :0].amax(1),
        lambda x: x.item(),
    ],
)
def test_what_plain_tensors_refuse_raises_on_every_rank(call, placement):
    x = sample(2, 6)
    with pytest.raises((RuntimeError, IndexError)) as plain:
        call(x)

    def rank(mesh):
        for _ in range(2):
            with pytest.raises(plain.type, match=re.escape(str(plain.value)[:12])):
                call(place(x, mesh, placement))

    on_mesh(rank, (3,))
