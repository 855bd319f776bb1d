"""PyTorch's `get_` and `set_` helpers for the state of a model and its optimizer."""

import copy
import io
import itertools
import warnings

import pytest
import torch
from oracle import assert_same, whole
from own_batches import Model, batch_of, shard
from torch.distributed.checkpoint import state_dict as helpers

import dtensor
from dtensor import DTensor
from dtensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def build(mesh, seed, device="cpu"):
    torch.manual_seed(seed)
    with torch.device(device):
        model = Model().double()
        model.head.weight = model.embed.weight
        model.register_buffer("counts", torch.rand(3))
    if mesh is not None and mesh.mesh_dim_names == ("tp",):
        plan = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
        return parallelize_module(model, mesh, plan | {"head": ColwiseParallel()})
    return model if mesh is None else shard(model, mesh)


def step(model, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.1)
    model.head(model(batch_of(0))).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def _round_trips(shape, names):
    # The helpers ask a deprecated function for the device of a meta model.
    warnings.filterwarnings("ignore", message="`_get_pg_default_device`|Multiple backends")
    mesh = dtensor.init_device_mesh("cpu", shape, mesh_dim_names=names)
    plain, saved = build(None, 0), build(mesh, 0)
    plain_optimizer, saved_optimizer = step(plain), step(saved)
    expected = copy.deepcopy(helpers.get_state_dict(plain, plain_optimizer))
    step(plain, plain_optimizer)
    choices = itertools.product([False, True], [False, True], [False, True], ["cpu", "meta"])
    for full, offload, broadcast, device in choices:
        if not full and (broadcast or device == "meta"):
            continue
        options = helpers.StateDictOptions(full_state_dict=full, cpu_offload=offload)
        state = helpers.get_state_dict(saved, saved_optimizer, options=options)
        if full and offload and mesh.get_rank() > 0:
            assert state == ({}, {})
            state = copy.deepcopy(expected)
        else:
            assert isinstance(state[0]["head.weight"], DTensor) != full
            state = through_a_file(state)
            assert_same(state, expected)
        if broadcast and mesh.get_rank() > 0:
            state = ({}, {})
        options.broadcast_from_rank0 = broadcast
        model = build(mesh, 1, device)
        helpers.set_model_state_dict(model, state[0], options=options)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.5)
        helpers.set_optimizer_state_dict(model, optimizer, state[1], options=options)
        assert model.head.weight is model.embed.weight
        for parameter, original in zip(model.parameters(), saved.parameters(), strict=True):
            for tensor in (parameter, optimizer.state[parameter]["exp_avg_sq"]):
                assert getattr(tensor, "placements", ()) == getattr(original, "placements", ())
        step(model, optimizer)
        assert_same({k: whole(v) for k, v in model.state_dict().items()}, dict(plain.state_dict()))


@pytest.mark.parametrize(
    ("shape", "names"), [((2,), ("dp",)), ((2,), ("tp",)), ((2, 2), ("dp", "tp"))]
)
@pytest.mark.sampled(2)
def test_every_option_gives_the_plain_models_state_and_loads_into_shards(on_ranks, shape, names):
    on_ranks(_round_trips, shape, names, size=torch.Size(shape).numel())
