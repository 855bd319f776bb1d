"""`save` and `load`, against plain tensors and PyTorch's own reader."""

import os
import pickle
import re
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from oracle import device_type, here, on_every_device, using
from torch import nn

import funcol
from dtensor import (
    DeviceMesh,
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from dtensor.checkpoint import CheckpointError, load, save
from dtensor.checkpoint._team import Team
from dtensor.parallel import ColwiseParallel, RowwiseParallel, fully_shard, parallelize_module

WHOLE = torch.arange(1.0, 61.0).reshape(12, 5)


def placed(whole):
    """`whole` in every kind of placement, on 4 ranks."""
    line = init_device_mesh(device_type(), (4,))
    grid = init_device_mesh(device_type(), (2, 2), mesh_dim_names=("a", "b"))
    cases = {
        "rows": (line, [Shard(0)], None),
        "one rank empty": (line, [Shard(1)], None),
        "unit": (line, [Shard(0, unit=6)], None),
        "sections": (line, [Shard(0, unit=(2, 1), period=(8, 4))], None),
        "period": (grid, [Shard(0, period=4), Shard(1)], None),
        "nested": (grid, [Shard(0, period=6), Shard(0)], None),
        "reversed": (grid, [Shard(0), Shard(0, period=4)], (1, 0)),
        "replicas": (grid, [Replicate(), Shard(1)], None),
        "sum": (grid, [Partial(), Shard(0)], None),
        "avg": (line, [Partial("avg")], None),
        "max": (line, [Partial("max")], None),
        "slice of a mesh": (grid["b"], [Shard(0)], None),
        "some ranks": (DeviceMesh(device_type(), [3, 1]), [Shard(1)], None),
    }
    tensors = {
        name: distribute_tensor(whole, mesh, placements, order=order, src_data_rank=None)
        for name, (mesh, placements, order) in cases.items()
    }
    tensors["true sum"] = DTensor.from_local(whole / 4, line, [Partial()])
    tensors["transposed"] = distribute_tensor(whole.t().contiguous(), line, [Shard(1)]).t()
    wide = torch.cat([whole, whole], 1)
    tensors["local view"] = distribute_tensor(wide, line, [Shard(0)])[:, 5:]
    return tensors


def check_whole(tensors, whole):
    for name, tensor in tensors.items():
        if not isinstance(tensor, DTensor):
            assert torch.equal(tensor.cpu(), whole), name
        elif tensor.device_mesh.get_coordinate() is not None:
            assert tensor.to_local().device.type == tensor.device_mesh.device_type, name
            assert torch.equal(tensor.full_tensor().cpu(), whole), name


def read_with_pytorch(state, folder):
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        dcp.load(state, checkpoint_id=folder, no_dist=True)
    return state


def errors(fn, ranks=2):
    """The message of the error, which every rank must raise."""

    def rank():
        with pytest.raises(CheckpointError) as caught:
            fn()
        return str(caught.value)

    (message,) = set(funcol.simulate(rank, ranks))
    return message


@on_every_device
def test_every_placement_loads_into_every_other_and_into_plain_tensors(tmp_path):
    def rank():
        save(placed(WHOLE), tmp_path)
        names = list(placed(WHOLE))
        for shift in (0, 1, 5, 8):
            blank = list(placed(torch.zeros(12, 5)).values())
            state = dict(zip(names, blank[shift:] + blank[:shift], strict=True))
            before = {name: (id(tensor), tensor.placements) for name, tensor in state.items()}
            load(state, tmp_path)
            assert before == {name: (id(t), t.placements) for name, t in state.items()}
            check_whole(state, WHOLE)
        return names

    names = funcol.simulate(rank, 4)[0]
    check_whole(read_with_pytorch({name: torch.zeros(12, 5) for name in names}, tmp_path), WHOLE)
    plain = {name: torch.zeros(12, 5) for name in names}
    load(plain, checkpoint_id=tmp_path)
    check_whole(plain, WHOLE)


def test_from_the_device_to_a_mesh_of_cpus_and_back(tmp_path, device):
    def rank(source):
        load(state := placed(torch.zeros(12, 5)), tmp_path / source)
        check_whole(state, WHOLE)
        save(state, tmp_path / f"{source}, loaded")

    with using(device):
        funcol.simulate(lambda: save(placed(WHOLE), tmp_path / "first"), 4)
    funcol.simulate(rank, 4, args=["first"])
    with using(device):
        funcol.simulate(rank, 4, args=["first, loaded"])


@pytest.mark.parametrize(
    ("backends", "expected"), [("cuda:nccl", "cuda"), ("cuda:nccl,cpu:gloo", "cpu")]
)
def test_messages_go_by_a_device_that_the_process_group_serves(monkeypatch, backends, expected):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda group: backends)
    monkeypatch.setattr(Team, "_gathered", lambda team, tensor: tensor)
    assert funcol.simulate(lambda: Team()._device, 1) == [expected]


def test_views_that_took_communication_scalars_and_empty_tensors(tmp_path):
    def rank():
        mesh = init_device_mesh(device_type(), (3,))
        base = distribute_tensor(WHOLE, mesh, [Shard(0)])
        view = base[3:10:2]
        base.mul_(2)
        empty = distribute_tensor(torch.zeros(0, 3), mesh, [Shard(0)])
        save({"view": view, "base": base, "total": base.sum(), "empty": empty}, tmp_path)
        base.zero_()
        state = {"view": view, "total": base.sum(), "empty": empty}
        load(state, tmp_path)
        expected = torch.zeros(12, 5)
        expected[3:10:2] = 2 * WHOLE[3:10:2]
        assert torch.equal(base.full_tensor(), expected)
        assert state["total"].item() == 2 * WHOLE.sum()
        assert view.zero_().sum().item() == 0
        load({"base": base}, tmp_path)
        assert torch.equal(view.full_tensor(), 2 * WHOLE[3:10:2])

    funcol.simulate(rank, 3)


def training(optimizer=torch.optim.AdamW, device=None, width=6):
    with torch.device(device or device_type()):
        model = nn.Sequential(nn.Linear(4, width), nn.Dropout(0.3), nn.Linear(width, 4))
    if funcol.is_initialized():
        mesh = init_device_mesh(device_type(), (funcol.get_world_size(),))
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    stepper = optimizer(model.parameters(), lr=0.05)
    schedule = torch.optim.lr_scheduler.MultiStepLR(stepper, [1, 4])
    return {"model": model, "optimizer": stepper, "schedule": schedule}


def train(state, steps):
    losses = []
    for _ in range(steps):
        loss = state["model"](here(torch.randn(3, 4))).square().sum()
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["schedule"].step()
        losses.append(loss.item())
    return losses


def momentum(parameters, lr):
    return torch.optim.SGD(parameters, lr, momentum=0.9)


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


def test_plain_values_are_replaced_at_any_depth(tmp_path):
    saved = {"run": {"name": "é", "betas": (1, 2), "best": {3: 0.5}, "losses": [1.0]}, "none": 4}
    save(saved | {"kept": [WHOLE, WHOLE + 1]}, tmp_path)
    state = {"run": {"name": "", "betas": (), "best": {}, "losses": []}, "none": None, "kept": []}
    load(state, tmp_path)
    torch.testing.assert_close(state.pop("kept"), [WHOLE, WHOLE + 1])
    assert state == saved


def test_dtensors_in_a_tuple(tmp_path):
    def rank():
        mesh = init_device_mesh(device_type(), (2,))
        save({"pair": (distribute_tensor(WHOLE, mesh, [Shard(0)]), 7)}, tmp_path)
        load(state := {"pair": (distribute_tensor(-WHOLE, mesh, [Shard(1)]), 0)}, tmp_path)
        return state["pair"][0].tolist(), state["pair"][1]

    assert funcol.simulate(rank, 2) == [(WHOLE.tolist(), 7)] * 2


def point_outside(file):
    metadata = pickle.loads((file.parent / ".metadata").read_bytes())
    for place in metadata.storage_data.values():
        place.relative_path = f"../{file.parent.name}/{place.relative_path}"
    (file.parent / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("__1_0.distcp", os.remove, r"__1_0.distcp is missing.*'model\.0\.weight'"),
        (
            "__1_0.distcp",
            lambda f: os.truncate(f, f.stat().st_size - 1),
            r"__1_0.*truncated.*'model\.",
        ),
        (".metadata", os.remove, r"\.metadata is missing"),
        (".metadata", lambda f: os.truncate(f, 99), r"\.metadata is truncated"),
        (".metadata", point_outside, r"'model\.0\.weight' in '\.\./.*not a file inside"),
    ],
)
def test_a_damaged_checkpoint_changes_nothing(tmp_path, file, damage, message):
    def attempt():
        model = training()["model"]
        before = [parameter.full_tensor() for parameter in model.parameters()]
        try:
            load({"model": model}, tmp_path)
        finally:
            torch.testing.assert_close([p.full_tensor() for p in model.parameters()], before)

    funcol.simulate(lambda: save({"model": training()["model"]}, tmp_path), 2)
    damage(tmp_path / file)
    assert re.search(message, errors(attempt))


def test_unreadable_bytes_that_one_rank_meets_raise_on_all(tmp_path):
    def state():
        return {"x": distribute_tensor(WHOLE, init_device_mesh(device_type(), (2,)), [Shard(0)])}

    funcol.simulate(lambda: save(state(), tmp_path), 2)
    file = tmp_path / "__1_0.distcp"
    file.write_bytes(b"?" * file.stat().st_size)
    assert f"Cannot read 'x' from {file}" in errors(lambda: load(state(), tmp_path))


def test_what_does_not_fit_is_named(tmp_path):
    state = training()
    train(state, 1)
    save(state, tmp_path)
    for make, message in [
        (
            lambda: training(width=8),
            r"'model.0.weight' has the shape \[8, 4\].*\.metadata.*\[6, 4\]",
        ),
        (lambda: {"optimizer": training(width=8)["optimizer"]}, "'optimizer.state.0.exp_avg'"),
        (lambda: {"optimizer": momentum([nn.Parameter(WHOLE)], 1)}, r"groups of \[4\]"),
        (lambda: {"optimizer": training(momentum)["optimizer"]}, "another kind of optimizer"),
        (lambda: {"model": nn.Sequential(nn.Linear(4, 6))}, "'model.2.weight'.*model lacks"),
        (lambda: {"epoch": 0}, r"\.metadata has no 'epoch'"),
    ]:
        assert re.search(message, errors(lambda make=make: load(make(), tmp_path)))


def test_saving_again_replaces_only_the_checkpoint(tmp_path):
    def rank(whole):
        mesh = init_device_mesh(device_type(), (funcol.get_world_size(),))
        save({"x": distribute_tensor(whole, mesh, [Shard(0)])}, tmp_path)

    (tmp_path / "notes.txt").write_text("mine")
    funcol.simulate(rank, 3, args=[-WHOLE])
    funcol.simulate(rank, 2, args=[WHOLE])
    assert "'code'" in errors(lambda: save({"x": -WHOLE, "code": lambda: 0}, tmp_path))
    check_whole(read_with_pytorch({"x": torch.zeros(12, 5)}, tmp_path), WHOLE)
    assert set(os.listdir(tmp_path)) == {
        ".metadata",
        "__0_v2_0.distcp",
        "__1_v2_0.distcp",
        "notes.txt",
    }
    assert "is a file" in errors(lambda: save({"x": WHOLE}, tmp_path / "notes.txt"))
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_saves_that_would_lose_data_are_refused(tmp_path):
    def rows():
        return {"x": distribute_tensor(WHOLE, init_device_mesh(device_type(), (2,)), [Shard(0)])}

    def through_pytorch():
        with warnings.catch_warnings(action="ignore"), pytest.raises(dcp.CheckpointException) as e:
            dcp.save(rows(), checkpoint_id=tmp_path)
        assert "sees no process group" in str(e.value.failures[0][0])

    assert "only a part of 'x'" in errors(lambda: save(rows(), tmp_path, no_dist=True))
    assert "different folders" in errors(lambda: save(rows(), tmp_path / str(funcol.get_rank())))
    assert "DTensor inside" in errors(lambda: save({"x": SimpleNamespace(**rows())}, tmp_path))
    assert "meta device" in errors(lambda: save(training(device="meta"), tmp_path))
    with warnings.catch_warnings():
        funcol.simulate(through_pytorch, 2)


KILLED = """
import itertools, os, signal, sys
import torch
from dtensor.checkpoint import load, load_safetensors, save, save_safetensors

assert "torch.distributed.checkpoint" not in sys.modules and "torch._dynamo" not in sys.modules
torch.set_num_threads(1)

def model(value):
    made = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    return made.requires_grad_(False).apply(lambda m: [p.fill_(value) for p in m.parameters()])

def die_at(limit):
    events = itertools.count()
    def hook(event, arguments):
        if event in ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir"):
            if str(arguments[0]).startswith(sys.argv[1]) and next(events) == limit:
                os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(hook)

ours = lambda m, f: save({"m": m}, f)
single, several = save_safetensors, lambda m, f: save_safetensors(m, f, max_shard_size=30)
ways = [(ours, ours, lambda m, f: load({"m": m}, f))]
ways += [(a, b, load_safetensors) for a, b in itertools.product([single, several], repeat=2)]
for number, (first, second, read) in enumerate(ways):
    folder, seen = f"{sys.argv[1]}/{number}", []
    for limit in itertools.count():
        first(model(1), folder)
        if (child := os.fork()) == 0:
            die_at(limit)
            second(model(2), folder)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        read(found := model(0), folder)
        (value,) = set(torch.cat([p.flatten() for p in found.parameters()]).tolist())
        seen.append(value)
        if status != -signal.SIGKILL:
            break
    assert status == 0 and seen == sorted(seen), seen
    assert seen[:3] == [1] * 3 and seen[-2:] == [2] * 2, seen
    assert not [name for name in os.listdir(folder) if "partial" in name]

# A first save leaves no folder that a resume would mistake for a checkpoint.
if (child := os.fork()) == 0:
    die_at(3)
    ours(model(2), f"{sys.argv[1]}/first")
    os._exit(0)
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
assert not os.path.exists(f"{sys.argv[1]}/first")
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_save_killed_before_each_of_its_file_operations_leaves_the_old_or_the_new(tmp_path):
    command = [sys.executable, "-c", KILLED, tmp_path.resolve()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
