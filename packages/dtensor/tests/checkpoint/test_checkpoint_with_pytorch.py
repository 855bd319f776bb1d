"""`torch.distributed.checkpoint` itself, on real ranks."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.tensor as theirs
from checkpointing import WHOLE, check_whole, placed, read_with_pytorch, train, training
from oracle import device_type, on_every_device
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from dtensor import DeviceMesh, Shard, distribute_tensor, init_device_mesh
from dtensor.checkpoint import CheckpointError, load, save


def every_placement(folder):
    state = placed(WHOLE)
    base = distribute_tensor(
        WHOLE.repeat_interleave(2, 0) / 2, init_device_mesh(device_type(), (4,)), [Shard(0)]
    )
    stale = base.view(-1)[5:].view(23, 5)[::2]
    base.mul_(2)
    dcp.save(state | {"stale": stale}, checkpoint_id=folder / "now")
    base.add_(1)
    pending = dcp.async_save(state | {"stale": stale}, checkpoint_id=folder / "later")
    # Training goes on meanwhile, with writes and collectives of its own.
    for tensor in (base, *state.values()):
        tensor.zero_()
    check_whole(state, torch.zeros(12, 5))
    pending.result()
    # This writer stages in a way of its own.
    shared, loaded = placed(WHOLE), placed(-WHOLE)
    dcp.async_save(shared, storage_writer=dcp.FileSystemWriter(folder / "whole")).result()
    dcp.load(loaded, checkpoint_id=folder / "whole")
    check_whole(loaded, WHOLE)
    for name, added in (("now", 0), ("later", 1)):
        blank = list(placed(torch.full((12, 5), 99.0)).values())
        loaded = dict(zip(state, blank[3:] + blank[:3], strict=True))
        dcp.load(loaded, checkpoint_id=folder / name)
        check_whole(loaded, WHOLE)
        check_whole(read_with_pytorch({"stale": torch.zeros(12, 5)}, folder / name), WHOLE + added)
    with pytest.raises(dcp.CheckpointException, match="view that took communication"):
        dcp.load({"rows": stale}, checkpoint_id=folder / "now")


@on_every_device
def test_save_async_save_and_load_in_every_placement(on_ranks, tmp_path):
    on_ranks(every_placement, tmp_path, size=4)


def saving_while_training(folder):
    rows = distribute_tensor(WHOLE, DeviceMesh(device_type(), [0, 1]), [Shard(0)])
    for turn in range(3):
        pending = dcp.async_save({"rows": rows}, checkpoint_id=folder / str(turn))
        for _ in range(100):
            check_whole({"rows": rows}, WHOLE)
        pending.result()
        check_whole(read_with_pytorch({"rows": torch.zeros(12, 5)}, folder / str(turn)), WHOLE)


@on_every_device
def test_async_save_beside_collectives_over_the_process_group(on_ranks, tmp_path):
    on_ranks(saving_while_training, tmp_path, backend="legacy")


def scalars_on_some_ranks(folder):
    mesh = DeviceMesh(device_type(), [3, 1])
    rows = distribute_tensor(WHOLE, mesh, [Shard(0)], src_data_rank=None)
    for turn in (1, 2):
        state = {f"sum{i}": rows.sum() * turn for i in range(4)}
        state |= {f"whole{i}": rows.sum().redistribute() * turn for i in range(4)}
        writer = dcp.FileSystemWriter(folder / f"writer{turn}")
        dcp.async_save(state, storage_writer=writer).result()
        dcp.async_save(state, checkpoint_id=folder / f"default{turn}").result()
        for way in ("writer", "default"):
            load(found := {name: torch.zeros(()) for name in state}, folder / f"{way}{turn}")
            check_whole(found, WHOLE.sum() * turn)


def test_async_save_of_scalars_that_only_some_ranks_have(on_ranks, tmp_path):
    on_ranks(scalars_on_some_ranks, tmp_path, size=4)


def staged_in_a_thread(folder):
    def staged(state, in_thread):
        stager = DefaultStager(StagingOptions(False, False, in_thread, False))
        pending = dcp.async_save(state, checkpoint_id=folder / str(in_thread), async_stager=stager)
        try:
            getattr(pending, "upload_completion", pending).result()
        finally:
            stager.close()
        return read_with_pytorch({"x": torch.zeros(12, 5)}, folder / str(in_thread))

    tensors = placed(WHOLE)
    base = distribute_tensor(WHOLE.repeat(2, 1), tensors["rows"].device_mesh, [Shard(0)])
    stale = base.view(-1)[5:].view(23, 5)[::2]
    base.add_(1)
    for tensor in (tensors["true sum"], stale):
        with pytest.raises(CheckpointError, match="use_async_staging=False"):
            staged({"x": tensor}, True)
    check_whole(staged({"x": tensors["rows"]}, True), WHOLE)
    check_whole(staged({"x": tensors["true sum"]}, False), WHOLE)


def test_a_stager_never_communicates_in_its_own_thread(on_ranks, tmp_path):
    on_ranks(staged_in_a_thread, tmp_path, size=4)


def with_their_dtensor(folder):
    mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2))

    def their(whole):
        return theirs.distribute_tensor(whole, mesh, [theirs.Shard(1), theirs.Shard(0)])

    names = list(placed(WHOLE))
    save(placed(WHOLE), folder / "ours")
    state = {name: their(torch.zeros(12, 5)) for name in names}
    dcp.load(state, checkpoint_id=folder / "ours")
    check_whole({name: tensor.full_tensor() for name, tensor in state.items()}, WHOLE)
    dcp.save({name: their(-WHOLE) for name in names}, checkpoint_id=folder / "theirs")
    for read in (dcp.load, load):
        read(state := placed(WHOLE), checkpoint_id=folder / "theirs")
        check_whole(state, -WHOLE)
    load(state := {"rows": their(WHOLE)}, folder / "theirs")
    assert torch.equal(state["rows"].full_tensor(), -WHOLE)


def test_to_and_from_pytorchs_dtensor(on_ranks, tmp_path):
    on_ranks(with_their_dtensor, tmp_path, size=4)


def resumed(folder, read):
    state = training()
    model, optimizer = get_state_dict(state["model"], state["optimizer"])
    read({"model": model, "optimizer": optimizer}, folder)
    set_state_dict(
        state["model"], state["optimizer"], model_state_dict=model, optim_state_dict=optimizer
    )
    torch.manual_seed(2)
    state["schedule"].milestones.clear()
    return train(state, 3)


def with_helpers(folder):
    state = training()
    state["schedule"].milestones.clear()
    train(state, 2)
    model, optimizer = get_state_dict(state["model"], state["optimizer"])
    writer = dcp.FileSystemWriter(folder)
    dcp.async_save({"model": model, "optimizer": optimizer}, storage_writer=writer).result()
    torch.manual_seed(2)
    expected = train(state, 3)
    assert resumed(folder, lambda state, path: dcp.load(state, checkpoint_id=path)) == expected
    assert resumed(folder, load) == expected
    by_name = training()
    load({"model": by_name["model"], "optimizer": by_name["optimizer"]}, folder)
    by_name["schedule"].milestones.clear()
    torch.manual_seed(2)
    assert train(by_name, 3) == expected
    return expected


def test_get_state_dict_and_set_state_dict(on_ranks, tmp_path):
    expected = on_ranks(with_helpers, tmp_path, size=4)[0]
    assert resumed(tmp_path, read_with_pytorch) == pytest.approx(expected, rel=1e-5)
