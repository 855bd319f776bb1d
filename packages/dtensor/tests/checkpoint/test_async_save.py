"""Saves that go on beside the program."""

import gc
import os
import subprocess
import sys
import threading
import weakref

import pytest
import torch
from checkpointing import WHOLE, check_whole, placed, read_with_pytorch, split, train, training
from oracle import device_type, here, on_every_device, using

import funcol
from dtensor.checkpoint import CheckpointError, _writer, async_save, load, load_safetensors, save

LIMIT = 120


class Gate:
    """Holds this process's writes of data files until it is opened. Then they run `action`."""

    def __init__(self, patch, action=lambda: None):
        self.reached, self.opened = threading.Event(), threading.Event()
        write = _writer.FileSystemWriter.write_data

        def gated(*arguments):
            self.reached.set()
            assert self.opened.wait(LIMIT)
            written = write(*arguments)
            action()
            return written

        patch.setattr(_writer.FileSystemWriter, "write_data", gated)

    def open_soon(self):
        """A caller that does not wait for the save gets ahead of it meanwhile."""
        threading.Timer(0.2, self.opened.set).start()


def fill_the_disk():
    raise OSError(28, "No space left on device")


def on_rank_one(action):
    return lambda rank=funcol.get_rank: action() if rank() == 1 else None


def saved(folder):
    return read_with_pytorch({"x": torch.zeros(12, 5)}, folder)["x"]


@on_every_device
def test_it_writes_the_files_that_save_does(tmp_path):
    def rank():
        state = {"tensors": placed(here(WHOLE)), "keys": {1: {}, (2, 3): [4]}}
        expected = save(state, tmp_path / "now").state_dict_metadata
        assert (
            async_save(state, checkpoint_id=tmp_path / "later").result().state_dict_metadata
            == expected
        )
        load(found := {"tensors": placed(here(-WHOLE)), "keys": {}}, tmp_path / "later")
        check_whole(found["tensors"], WHOLE)
        assert found["keys"] == state["keys"]

    funcol.simulate(rank, 4)
    assert sorted(os.listdir(tmp_path / "later")) == sorted(os.listdir(tmp_path / "now"))


@on_every_device
def test_the_state_may_change_while_it_is_written(tmp_path, monkeypatch):
    gate, state = Gate(monkeypatch), training() | {"losses": [], "seen": {"ids": {1}}}
    state["generator"] = torch.Generator().manual_seed(0)
    state["losses"] += train(state, 2)
    before, gone = list(state["losses"]), weakref.ref(extra := here(torch.ones(2)))
    monkeypatch.chdir(tmp_path)
    saving = async_save(state | {"extra": extra}, "run")
    del extra
    gc.collect()
    assert gone() is None
    (tmp_path / "elsewhere").mkdir()
    os.chdir("elsewhere")

    def go_on(state):
        torch.manual_seed(1)
        state["losses"] += train(state, 3)
        state["seen"]["ids"].add(torch.randint(99, (), generator=state["generator"]).item())

    go_on(state)
    assert not saving.cancel()
    assert not saving.done()
    with pytest.raises(TimeoutError):
        saving.result(0)
    gate.open_soon()
    resumed = training() | {"losses": [], "seen": {"ids": set()}, "generator": torch.Generator()}
    load(resumed, tmp_path / "run")
    assert (resumed["losses"], resumed["seen"]) == (before, {"ids": {1}})
    go_on(resumed)
    assert (resumed["losses"], resumed["seen"]) == (state["losses"], state["seen"])


@pytest.mark.parametrize("second", [save, async_save])
def test_a_second_save_comes_after_the_first(tmp_path, monkeypatch, second):
    gate = Gate(monkeypatch)
    first = async_save({"x": -WHOLE}, tmp_path)
    assert gate.reached.wait(LIMIT)
    gate.open_soon()
    second({"x": WHOLE}, tmp_path)
    assert first.done()
    assert first.exception() is None
    load(found := {"x": torch.zeros(12, 5)}, tmp_path)
    check_whole(found, WHOLE)


NEXT_CALLS = {
    "save": lambda folder: save({}, folder),
    "async_save": lambda folder: async_save({}, folder),
    "load": lambda folder: load({}, folder / "missing"),
    "load_safetensors": lambda folder: load_safetensors(torch.nn.Linear(1, 1), folder),
}


@pytest.mark.parametrize("call", NEXT_CALLS.values(), ids=NEXT_CALLS)
def test_a_failure_that_one_rank_has_not_seen_stops_the_next_call(tmp_path, monkeypatch, call):
    def rank():
        saving = async_save({"x": split(-WHOLE)}, tmp_path)
        if funcol.get_rank() == 0:
            with pytest.raises(CheckpointError, match=r"no room.*rank 1"):
                saving.result()
        with pytest.raises(CheckpointError, match=r"nobody asked for.*no room") as caught:
            call(tmp_path)
        assert not isinstance(caught.value, FileNotFoundError)
        load(found := {"x": split(0 * WHOLE)}, tmp_path)
        check_whole(found, WHOLE)

    save({"x": WHOLE}, tmp_path)
    Gate(monkeypatch, on_rank_one(fill_the_disk)).opened.set()
    funcol.simulate(rank, 2)
    assert sorted(os.listdir(tmp_path)) == [".metadata", "__0_0.distcp"]


def test_a_simulation_raises_what_nobody_asked_for(tmp_path):
    with pytest.raises(CheckpointError, match="different folders"):
        funcol.simulate(lambda: async_save({}, tmp_path / str(funcol.get_rank())), 2)


def test_a_state_that_cannot_be_saved_raises_at_once(tmp_path):
    def rank():
        with pytest.raises(CheckpointError, match="Cannot save 'code'"):
            async_save({"code": lambda: 0}, tmp_path)

    funcol.simulate(rank, 2)


def test_some_ranks_or_one_may_save(tmp_path):
    def rank():
        options = {"no_dist": True} if funcol.get_rank() == 1 else {"process_group": [2, 0]}
        async_save({"x": WHOLE}, tmp_path / str(funcol.get_rank() % 2), **options).result()

    funcol.simulate(rank, 3)
    check_whole({name: saved(tmp_path / name) for name in "01"}, WHOLE)


def test_a_failed_future_does_not_keep_the_copy(tmp_path, monkeypatch):
    copies = []

    def fail(writer, plan, planner):
        copies.extend(map(weakref.ref, planner.copies.values()))
        fill_the_disk()

    monkeypatch.setattr(_writer.FileSystemWriter, "write_data", fail)
    saving = async_save({"x": WHOLE}, tmp_path)
    assert "no room" in str(saving.exception(LIMIT))
    saving.thread.join(LIMIT)
    gc.collect()
    assert [copy() for copy in copies] == [None]


def on_a_real_rank(folder, device):
    with using(device):
        train_beside_saves(folder)


def train_beside_saves(folder):
    torch.manual_seed(0)
    state, x = training(), split(WHOLE)
    train(state, 1)
    with pytest.MonkeyPatch.context() as patch:
        gate = Gate(patch)
        if funcol.get_rank() == 0:  # Its thread then waits in a collective, beside the training's.
            gate.opened.set()
        saving = async_save(state, folder / "run")
        torch.manual_seed(1)
        losses = train(state, 5)
        assert not saving.done()
        train(state, 1)
        gate.opened.set()
        load(resumed := training(), folder / "run")
        assert saving.done()
        assert saving.exception() is None
    torch.manual_seed(1)
    assert train(resumed, 5) == losses

    with pytest.MonkeyPatch.context() as patch:
        Gate(patch, on_rank_one(fill_the_disk)).opened.set()
        with pytest.raises(CheckpointError, match=r"no room.*rank 1"):
            async_save(state, folder / "run").result()

    gate = Gate(pytest.MonkeyPatch())
    async_save({"x": x}, folder / "last")
    gate.open_soon()


@on_every_device
def test_real_ranks_train_while_they_save_and_end_after_it(tmp_path):
    funcol.spawn(on_a_real_rank, 2, args=[tmp_path, device_type()], timeout=LIMIT)
    assert torch.equal(saved(tmp_path / "last"), WHOLE)


# Each rank is forked, which spares its imports, and ends as a script does.
JOBS = """
import gc, os, signal, sys, threading
import torch, torch.distributed as dist
from dtensor import Shard, distribute_tensor, init_device_mesh
from dtensor.checkpoint import _writer, async_save, save

def run(folder, rank, ending):
    os.dup2(os.open(f"{folder}/errors{rank}", os.O_WRONLY | os.O_CREAT), 2)
    signal.alarm(60)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    x = distribute_tensor(torch.ones(12, 5), init_device_mesh("cpu", (2,)), [Shard(0)])
    save({"x": x}, f"{folder}/run")
    write, opened = _writer.FileSystemWriter.write_data, threading.Event()

    def write_late(*arguments):
        opened.wait()
        written = write(*arguments)
        if rank == 1 and ending == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 1 and ending == "fail":
            raise OSError(28, "No space left on device")
        return written

    _writer.FileSystemWriter.write_data = write_late
    saving = async_save({"x": 2 * x}, f"{folder}/run")
    dist.barrier()
    threading.Timer(0.2, opened.set).start()
    if ending == "kill":
        saving.result()
    if ending == "destroy":
        dist.destroy_process_group()

torch.set_num_threads(1)
save({"x": torch.ones(1)}, f"{sys.argv[1]}/warm")
gc.freeze()
for ending in ("destroy", "exit", "fail", "kill"):
    os.mkdir(folder := f"{sys.argv[1]}/{ending}")
    ranks = []
    for rank in range(2):
        if (child := os.fork()) == 0:
            sys.unflushed = open(f"{folder}/log{rank}", "w")
            sys.unflushed.write("kept")
            sys.exit(run(folder, rank, ending))
        ranks.append(child)
    print(*(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in ranks), flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and names Linux's loopback")
def test_a_job_that_ends_during_a_save_leaves_the_new_one_or_else_fails_and_keeps_the_old(tmp_path):
    command, environment = [sys.executable, "-c", JOBS, tmp_path], {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
    lost = "PeerLostError: rank 1" if funcol.native_funcol_enabled() else "CollectiveError"
    messages = {"destroy": "", "exit": "", "fail": "no room", "kill": lost}
    errors = {path: path.read_text() for path in tmp_path.glob("*/errors*")}
    assert done.stdout.splitlines() == ["0 0", "0 0", "1 1", "1 -9"], (done.stderr, errors)
    for ending, message in messages.items():
        folder = tmp_path / ending
        assert message in errors[folder / "errors0"]
        assert (folder / "log0").read_text() == "kept"
        assert saved(folder / "run").unique().tolist() == [1 if message else 2]
        save({"x": WHOLE}, folder / "run")
        assert len(os.listdir(folder / "run")) == 2
