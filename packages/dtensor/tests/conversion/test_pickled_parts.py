"""A pickled DTensor is one rank's part, and never passes for the whole or for another's."""

import copy
import io
import pickle
import threading

import pytest
import torch
import torch.distributed as dist
from oracle import S0, P, R, assert_same, on_mesh, place, sample

import dtensor
import funcol
from dtensor import ShardingError


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def loaded(data):
    return torch.load(io.BytesIO(data), weights_only=True)


FORMS = {"torch": (saved, loaded), "pickle": (pickle.dumps, pickle.loads)}


@pytest.mark.parametrize("placement", [S0, P])
@pytest.mark.parametrize("form", FORMS)
def test_a_part_opens_only_on_ranks_that_hold_it(form, placement):
    x, (save, load) = sample(4, 3), FORMS[form]
    files = on_mesh(lambda mesh: save(place(x, mesh, [R, placement])), (2, 2))

    def rank(mesh):
        assert_same(load(files[mesh.get_rank() ^ 2]), x)
        other = mesh.get_rank() ^ 1
        with pytest.raises(ShardingError, match=f"holds rank {other}'s part"):
            load(files[other])

    on_mesh(rank, (2, 2))


def test_a_part_that_no_rank_has_loaded_is_checked_when_it_is_used():
    x = sample(4, 3)
    parts = [loaded(data) for data in on_mesh(lambda mesh: saved(place(x, mesh, S0)))]

    def rank(mesh):
        for duplicate in (lambda part: part, copy.deepcopy):
            assert_same(duplicate(parts[mesh.get_rank()]) + 1, x + 1)
        for use in (lambda part: part + 1, dtensor.DTensor.full_tensor, place(x, mesh, S0).copy_):
            with pytest.raises(ShardingError, match="'s part"):
                use(parts[1 - mesh.get_rank()])
        with pytest.raises(ShardingError, match="'s part"):
            loaded(again[1 - mesh.get_rank()])

    again = [saved(part) for part in parts]
    on_mesh(rank)


@pytest.mark.parametrize("goes_on", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_one_rank_alone_cannot_save(form, goes_on):
    def rank(mesh):
        x = place(torch.ones(4), mesh, S0)
        if mesh.get_rank() == 0:
            with pytest.raises(ShardingError, match=r"all of the ranks \[0, 1\] save it too"):
                FORMS[form][0]({"weight": x})
        elif goes_on:
            with pytest.raises(funcol.CollectiveMismatchError):
                x.full_tensor()

    on_mesh(rank)


def test_what_one_rank_may_save_alone():
    x = sample(4, 3)

    def rank(mesh):
        replicated, split = place(x, mesh, [R, R]), place(x, mesh, [R, S0])
        if mesh.get_rank() == 0:
            copy.copy(split)
            with dtensor.saving_parts():
                assert_same(loaded(saved(split)).to_local(), x[:2])
            assert_same(loaded(saved(replicated)).to_local(), x)
        if mesh.get_rank() < 2:  # One of two replicas.
            assert_same(loaded(saved(split)).to_local(), split.to_local())

    on_mesh(rank, (2, 2))


def test_ranks_cannot_save_different_tensors():
    def rank(mesh):
        with pytest.raises(ShardingError, match="saving another tensor"):
            saved(place(torch.ones(4 + mesh.get_rank()), mesh, S0))

    on_mesh(rank)


def test_ranks_cannot_save_over_one_another(tmp_path):
    def rank(mesh):
        x = place(torch.ones(4), mesh, S0)
        torch.save(x, tmp_path / f"part-{mesh.get_rank()}.pt")
        with pytest.raises(ShardingError, match="to the same file"):
            torch.save(x, tmp_path / "model.pt")
        for save in (torch.save, pickle.dump):
            with (tmp_path / "open").open("wb") as file, pytest.raises(ShardingError, match="same"):
                save(x, file)

    on_mesh(rank)


def _on_real_ranks():
    x = place(torch.arange(4.0), dtensor.init_device_mesh("cpu", (2,)), S0)
    if funcol.get_rank() == 0:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("dtensor._conversion.pickling.FIRST_MEETING_SECONDS", 0.2)
            with pytest.raises(ShardingError, match="did not come within"):
                saved(x)
    dist.barrier()
    assert_same(loaded(saved(x)), torch.arange(4.0))
    files = []
    (thread := threading.Thread(target=lambda: files.append(saved(x)))).start()
    while funcol.all_reduce(torch.tensor(int(thread.is_alive())), "max", [0, 1]):
        x.full_tensor()
    assert_same(loaded(files[0]), torch.arange(4.0))
    return x if funcol.get_rank() == 0 else None


def test_real_ranks_beside_a_barrier_in_a_thread_and_as_a_result():
    part, _ = funcol.spawn(_on_real_ranks, 2, timeout=120)
    assert part._local_tensor.tolist() == [0, 1]
