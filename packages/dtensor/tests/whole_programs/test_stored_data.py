"""Files that earlier code wrote still open, and hold what one device would. See `storing.py`."""

import contextlib
import shutil

import pytest
import torch
from exporting import QUIET
from oracle import assert_same, on_mesh
from storing import ARCHIVES, KEYS, PLACEMENTS, RANKS, TOKENS, VALUES, after_a_step, model

import funcol
from dtensor import checkpoint
from dtensor.parallel import fully_shard

pytestmark = QUIET


@pytest.fixture(scope="module", params=sorted(ARCHIVES.iterdir()), ids=lambda path: path.stem)
def folder(request, tmp_path_factory):
    shutil.unpack_archive(request.param, unpacked := tmp_path_factory.mktemp("stored"))
    return unpacked


def output_and_gradients(module):
    output = module(TOKENS)
    return output, torch.autograd.grad(output.sin().sum(), list(module.parameters()))


def test_tensors(folder):
    def rank():
        path = folder / f"tensors-{funcol.get_rank()}.pt"
        *tensors, view, parameter = torch.load(path, weights_only=True)
        assert [x.placements for x in tensors] == [(placement,) for placement in PLACEMENTS]
        assert_same([*tensors, view], [VALUES] * len(PLACEMENTS) + [VALUES[1:4].T], exact=True)
        assert isinstance(parameter, torch.nn.Parameter)
        assert parameter.device_mesh.mesh_dim_names == ("tp",)

    funcol.simulate(rank, RANKS)


@pytest.mark.parametrize("name", ["parallel", "fully_sharded"])
def test_whole_modules(folder, name):
    expected = output_and_gradients(model())

    def rank():
        module = torch.load(folder / f"{name}-{funcol.get_rank()}.pt", weights_only=False)
        output = module(TOKENS)
        output.sin().sum().backward()
        assert_same((output, tuple(p.grad for p in module.parameters())), expected)

    funcol.simulate(rank, RANKS)


def test_a_checkpoint_on_another_mesh(folder):
    expected = after_a_step(model())

    def rank(mesh):
        module = fully_shard(model(), mesh=mesh)
        state = {"model": module, "optimizer": torch.optim.AdamW(module.parameters()), "step": 0}
        checkpoint.load(state, folder / "checkpoint")
        assert state["step"] == 1
        assert_same(module.state_dict(), expected["model"].state_dict())
        assert_same(*(each["optimizer"].state_dict()["state"] for each in (state, expected)))

    on_mesh(rank, (3,))


def test_safetensors(folder):
    for source in {folder / "safetensors", *folder.glob("safetensors-*")}:
        module = model().to("meta")
        checkpoint.load_safetensors(module, source)
        assert_same(module.state_dict(), model().state_dict(), exact=True)


def test_what_a_version_recorded_is_still_read(folder, tmp_path):
    """Files whose checksums or keys went unrecognised would open all the same."""
    is_sealed = (folder / "safetensors-indexed").exists()
    data = (folder / "safetensors" / "model.safetensors").read_bytes()
    (tmp_path / "model.safetensors").write_bytes(data[:-4] + bytes(4))
    refusal = pytest.raises(checkpoint.CheckpointError, match="is damaged")
    with refusal if is_sealed else contextlib.nullcontext():
        checkpoint.load_safetensors(model(), tmp_path)
    checkpoint.load(state := {"keys": {}}, folder / "checkpoint")
    assert state["keys"] == (KEYS if is_sealed else {})


@pytest.mark.parametrize("name", ["sharded", "transformed"])
def test_exported_programs(folder, name):
    expected = model()(TOKENS)

    def rank():
        program = torch.export.load(folder / f"{name}-{funcol.get_rank()}.pt2")
        assert_same(program.module()(TOKENS), expected)

    funcol.simulate(rank, RANKS)
