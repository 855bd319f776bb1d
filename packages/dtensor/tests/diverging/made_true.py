"""Programs whose ranks start apart, and are brought together."""

import copy

import pytest
import torch
from torch import nn

import dtensor
import dtensor.checkpoint
from diverging.setting import (
    PLAN,
    Model,
    assert_same_state,
    batch,
    program,
    seeded,
    split,
    train,
)
from dtensor import DTensor, Shard, distribute_tensor
from dtensor.parallel import (
    ColwiseParallel,
    fully_shard,
    parallelize_module,
)
from funcol import get_rank


@program
def a_model_with_no_seed_trains_as_the_first_ranks(mesh):
    own = seeded(get_rank(), Model)
    assert_same_state(
        train(parallelize_module(own, mesh, PLAN), range(3)), train(seeded(0, Model), range(3))
    )


@program
def so_does_one_that_is_fully_sharded(mesh):
    hybrid = dtensor.init_device_mesh("cpu", (2, 1))
    for data in (mesh, hybrid):
        model = fully_shard(seeded(get_rank(), Model), mesh=data)
        assert_same_state(train(model, range(3)), train(seeded(0, Model), range(3)))


@program
def the_source_may_be_another_rank(mesh):
    for shard in (
        lambda model: parallelize_module(model, mesh, PLAN, src_data_rank=1),
        lambda model: fully_shard(model, mesh=mesh, src_data_rank=1),
    ):
        assert_same_state(shard(seeded(get_rank(), Model)), seeded(1, Model))


@program
def a_partition_function_cuts_from_the_first_ranks_values(mesh):
    def by_rows(name, module, mesh):
        if name == "up":
            part = distribute_tensor(module.weight, mesh, [Shard(0)], src_data_rank=None)
            module.weight = nn.Parameter(part)

    model = dtensor.distribute_module(seeded(get_rank(), Model), mesh, by_rows)
    assert_same_state(model, seeded(0, Model))


@program
def weights_that_are_not_sent_are_checked(mesh):
    for shard in (
        lambda model: parallelize_module(model, mesh, PLAN, src_data_rank=None),
        lambda model: fully_shard(model, mesh=mesh, src_data_rank=None),
    ):
        model = seeded(0, Model)
        model.norm.weight.data[3] += 1e-7 * get_rank()
        shard(copy.deepcopy(model))
        model.shift[3] += get_rank()
        with pytest.raises(dtensor.ShardingError, match="'shift' differs between ranks 0 and 1"):
            shard(model)
        assert not any(isinstance(p, DTensor) for p in model.parameters())


@program
def sampling_and_dropout_agree_with_no_seed(mesh):
    def sampled(model):
        tokens = batch(0)
        for _ in range(4):
            tokens = torch.cat([tokens, model(tokens)[:, -1].softmax(-1).multinomial(1)], 1)
        return tokens

    plain = seeded(0, lambda: Model(dropout=0.3))
    torch.manual_seed(7 + get_rank())
    assert torch.equal(sampled(split(mesh, dropout=0.3)), seeded(7, lambda: sampled(plain)))


@program
def data_parallel_ranks_keep_their_generators(mesh):
    torch.manual_seed(7 + get_rank())
    fully_shard(seeded(0, Model), mesh=mesh)
    dtensor.distribute_module(seeded(0, Model), mesh)
    assert torch.equal(torch.rand(3), seeded(7 + get_rank(), lambda: torch.rand(3)))


@program
def a_plans_keys_may_come_in_any_order(mesh):
    def twins():
        return nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Linear(4, 4)})

    plan = {name: ColwiseParallel() for name in ("ab" if get_rank() else "ba")}
    assert_same_state(parallelize_module(seeded(0, twins), mesh, plan), seeded(0, twins))
