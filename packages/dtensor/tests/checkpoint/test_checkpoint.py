"""`save` and `load` of every placement, against plain tensors and PyTorch's own reader."""

import pytest
import torch
from checkpointing import (
    WHOLE,
    WithExtraState,
    check_whole,
    errors,
    placed,
    read_with_pytorch,
    split,
)
from oracle import device_type, on_every_device, using

import funcol
from dtensor import (
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from dtensor.checkpoint import load, save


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


def test_tensors_that_were_plain_in_a_tuple_are_filled(tmp_path):
    def rank():
        tensors = placed(torch.zeros(12, 5)) | {"plain": torch.zeros(12, 5).double()}
        for tensor in tensors.values():
            load(state := {"pair": (tensor, [{"inner": (inner := split(-WHOLE))}, 0])}, tmp_path)
            assert state["pair"][0] is tensor
            assert state["pair"][1][1] == 7
            check_whole({"tensor": tensor.float(), "inner": inner}, WHOLE)

    save({"pair": (WHOLE, [{"inner": WHOLE}, 7])}, tmp_path)
    funcol.simulate(rank, 4)
    assert "has the shape [3]" in errors(lambda: load({"pair": (torch.ones(3), 0)}, tmp_path))


def test_keys_keep_their_types_and_empty_dicts_stay(tmp_path):
    keys = {"7": 1, 8: 2, -1: 3, 0.5: 4, (1, "a"): 5, None: {"0": {}}, torch.float16: [{}, {2: 1}]}

    def rank():
        own = f"rank{funcol.get_rank()}"
        save({"keys": keys, own: {funcol.get_rank(): 0}, "empty": {}}, tmp_path)
        for fresh in ({}, None):
            load(state := {"keys": fresh, own: {}, "empty": None}, tmp_path)
            assert state == {"keys": keys, own: {funcol.get_rank(): 0}, "empty": {}}

    funcol.simulate(rank, 2)
    assert "equal as text" in errors(lambda: save({"x": {1: {"a": 0}, "1": {"b": 0}}}, tmp_path))


@pytest.mark.parametrize(
    ("saved", "fresh"),
    [
        ({"a": 1, "b": {"3": 4}}, {"a": 0}),
        ({"seen": [1, 2]}, None),
        ({}, {"a": 1}),
        ([{"a": 1}, {"a": 2}], [{"a": 0}]),
    ],
)
def test_extra_state_is_restored_whole(tmp_path, saved, fresh):
    save({"model": WithExtraState(saved)}, tmp_path)
    load({"model": (model := WithExtraState(fresh))}, tmp_path)
    assert model.state == saved
