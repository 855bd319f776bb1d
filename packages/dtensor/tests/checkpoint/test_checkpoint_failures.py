"""Checkpoints that are damaged or do not fit, and saves that fail or are killed."""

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
from checkpointing import (
    WHOLE,
    check_whole,
    errors,
    momentum,
    read_with_pytorch,
    train,
    training,
)
from oracle import device_type
from torch import nn

import funcol
from dtensor import (
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from dtensor.checkpoint import load, save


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
