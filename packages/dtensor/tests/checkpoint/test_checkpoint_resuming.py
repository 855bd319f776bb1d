"""A training run goes on from a checkpoint: its model, optimizer, schedule and generators."""

import pytest
import torch
from checkpointing import errors, momentum, train, training
from oracle import device_type, on_every_device
from torch import nn

import funcol
from dtensor import (
    DTensor,
    init_device_mesh,
)
from dtensor.checkpoint import load, save
from dtensor.parallel import ColwiseParallel, RowwiseParallel, fully_shard, parallelize_module


def generators():
    on_gpu = device_type() == "cuda"
    own = [torch.cuda.default_generators[torch.cuda.current_device()]] if on_gpu else []
    return [torch.default_generator, *own]


@on_every_device
@pytest.mark.parametrize(
    ("optimizer", "built_on"),
    [
        (torch.optim.AdamW, None),
        (torch.optim.AdamW, "meta"),
        (torch.optim.NAdam, None),
        (torch.optim.Adagrad, None),
        (torch.optim.Adafactor, None),
        (momentum, None),
    ],
)
def test_a_fresh_run_on_another_mesh_continues_the_curve(tmp_path, optimizer, built_on, device):
    def start():
        torch.manual_seed(1)
        state = training(optimizer)
        train(state, 2)
        save(state | {"step": 2, "random": generators()}, tmp_path)

    def resume(built_on):
        state = training(optimizer, built_on) | {"step": 0, "random": generators()}
        load(state, tmp_path)
        for parameter, moments in state["optimizer"].state.items():
            for moment in moments.values():
                if isinstance(parameter, DTensor) and moment.shape == parameter.shape:
                    assert moment.placements == parameter.placements
        return train(state, 6 - state["step"])

    torch.manual_seed(1)
    expected = train(training(optimizer), 6)[2:]
    funcol.simulate(start, 2)
    # A model with no mesh and no real tensor is loaded onto the CPU.
    alone = resume(built_on if device == "cpu" else None)
    for losses in (*funcol.simulate(resume, 3, args=[built_on]), alone):
        assert losses == pytest.approx(expected, rel=1e-5)


def test_fully_shard_over_tensor_parallelism_resumes_in_one_process_and_back(tmp_path):
    def on_a_grid():
        mesh = init_device_mesh(device_type(), (2, 2), mesh_dim_names=("dp", "tp"))
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.3), nn.Linear(6, 4))
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        optimizer = torch.optim.AdamW(fully_shard(model, mesh=mesh["dp"]).parameters())
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [99])
        load(state := {"model": model, "optimizer": optimizer, "schedule": schedule}, tmp_path)
        assert schedule.milestones == {1: 1, 4: 1}
        save(state, tmp_path)

    train(saved := training(), 2)
    save(saved, tmp_path)
    funcol.simulate(on_a_grid, 4)
    load(loaded := training(), tmp_path)
    torch.manual_seed(2)
    expected = train(saved, 4)
    torch.manual_seed(2)
    assert train(loaded, 4) == expected


def test_the_bare_state_dict_of_a_fresh_optimizer_gains_the_state(tmp_path):
    trained, fresh = training(), training()["optimizer"]
    train(trained, 2)
    save({"optimizer": trained["optimizer"].state_dict()}, tmp_path)
    state = {"optimizer": fresh.state_dict()}
    load(state, tmp_path)
    fresh.load_state_dict(state["optimizer"])
    expected = trained["optimizer"].state_dict()
    torch.testing.assert_close(fresh.state_dict()["state"], expected["state"])
    assert fresh.state_dict()["param_groups"] == expected["param_groups"]


def test_a_checkpoint_from_before_the_first_step_clears_the_optimizer(tmp_path):
    state = training()
    save(state, tmp_path)
    train(state, 2)
    load(state, tmp_path)
    assert not state["optimizer"].state
    assert state["optimizer"].param_groups[0]["lr"] == 0.05


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_optimizer_that_comes_before_its_meta_model(tmp_path, ranks):
    def resume():
        state = training(device="meta")
        load(dict(reversed(state.items())), tmp_path)
        torch.manual_seed(2)
        return train(state, 3)

    train(saved := training(), 2)
    save(saved, tmp_path)
    torch.manual_seed(2)
    expected = train(saved, 3)
    for losses in funcol.simulate(resume, ranks):
        assert losses == pytest.approx(expected, rel=1e-5)


def test_an_optimizer_whose_parameters_stay_on_the_meta_device_is_refused(tmp_path):
    train(saved := training(), 1)
    save(saved, tmp_path)
    message = errors(lambda: load({"optimizer": training(device="meta")["optimizer"]}, tmp_path))
    assert "'optimizer' has parameters on the meta device" in message


@pytest.mark.parametrize("wrap", [tuple, lambda parts: ({"all": list(parts)},)])
def test_objects_in_a_tuple_are_restored_in_place(tmp_path, wrap):
    train(saved := training(), 2)
    save({"run": wrap([*saved.values(), torch.default_generator])}, tmp_path)
    expected = train(saved, 3)
    fresh = training()
    load({"run": wrap([*fresh.values(), torch.default_generator])}, tmp_path)
    assert train(fresh, 3) == expected
