"""Changed bytes, and files of another save, are refused before anything changes."""

import os
import re
import shutil
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpointing import WHOLE, bytes_read, check_whole, counts_bytes, errors, holding, split
from safetensors import safe_open
from safetensors.torch import save_file
from storing import ARCHIVES, model

import funcol
from dtensor.checkpoint import (
    CheckpointError,
    _filling,
    load,
    load_safetensors,
    save,
    save_safetensors,
)

SINGLE = "model.safetensors"
# Three blocks and a part of one, which neither the rows nor the ranks' parts end with.
LARGE = torch.arange(901 * 1001.0).view(901, 1001)
FORMATS = {
    "safetensors": (save_safetensors, load_safetensors),
    "checkpoint": (lambda m, f: save({"m": m}, f), lambda m, f, **kw: load({"m": m}, f, **kw)),
}


def flip(file, position, bit=0):
    data = bytearray(file.read_bytes())
    data[position] ^= 1 << bit
    file.write_bytes(data)


def flip_value(folder, value, bit=0):
    """Change the one float32 that equals `value`, in whichever file has it."""
    pattern = torch.tensor([value, value + 1]).numpy().tobytes()
    (file,) = [path for path in folder.iterdir() if pattern in path.read_bytes()]
    flip(file, file.read_bytes().index(pattern) + bit // 8, bit % 8)
    return file


def refusal(read, folder, like, dim=0, ranks=2):
    """The message, from a load that must leave a real model as it was."""

    def attempt():
        target = holding({name: split(torch.zeros_like(t), dim) for name, t in like.items()})
        try:
            read(target, folder)
        finally:
            assert not any(tensor.to_local().any() for tensor in target.buffers())

    return errors(attempt, ranks)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("value", [100.0, 300_500.0, 524_288.0, 901_899.0])
def test_a_flipped_bit_is_found_however_the_ranks_split_the_tensor(tmp_path, kind, value):
    write, read = FORMATS[kind]
    tensors = {"first": -WHOLE, "x": LARGE}
    funcol.simulate(lambda: write(holding({n: split(t) for n, t in tensors.items()}), tmp_path), 2)
    file = flip_value(tmp_path, value)
    for dim, ranks in ((0, 3), (1, 2), (None, 3)):
        message = refusal(read, tmp_path, tensors, dim, ranks)
        assert re.search(rf"{file.name}.*checksum.*Nothing was changed", message)
        assert "is damaged" in message

        def into_meta(dim=dim):
            read(holding({n: split(t.to("meta"), dim) for n, t in tensors.items()}), tmp_path)

        assert "checksum" in errors(into_meta, ranks)
    read(found := holding({n: t.to("meta") for n, t in tensors.items()}), tmp_path, verify=False)
    assert (found.x != LARGE).sum() == 1


@pytest.mark.parametrize("kind", FORMATS)
def test_damage_is_not_taken_for_an_overflow(tmp_path, kind):
    write, read = FORMATS[kind]
    values = torch.zeros(901, 1001)
    values[0, :2] = torch.tensor([0.5, 1.5])
    write(holding({"x": values}), tmp_path)
    flip_value(tmp_path, 0.5, bit=30)
    assert "checksum" in refusal(read, tmp_path, {"x": values.half()}, ranks=4)


@pytest.mark.parametrize(
    ("kind", "name", "step"),
    [
        ("safetensors", SINGLE, 1),
        ("checkpoint", ".metadata", 7),
        ("checkpoint", "__0_0.distcp", 23),
    ],
)
@pytest.mark.parametrize("memory", ["cpu", "meta"])
def test_no_flipped_bit_anywhere_gives_a_wrong_value(tmp_path, kind, name, step, memory):
    write, read = FORMATS[kind]
    tensors = {"a": WHOLE[:2, :2], "b": WHOLE[2:4, :2].int()}
    write(holding(tensors), tmp_path)
    size, refused = (tmp_path / name).stat().st_size, 0
    for position in (*range(0, size, step), size - 1):
        flip(tmp_path / name, position, position % 8)
        try:
            found = holding({n: torch.zeros_like(t, device=memory) for n, t in tensors.items()})
            read(found, tmp_path)
            torch.testing.assert_close(found.state_dict(), tensors, rtol=0, atol=0)
        except CheckpointError:
            refused += 1
        flip(tmp_path / name, position, position % 8)
    assert refused > 0.8 * size / step


def test_a_shard_from_another_save(tmp_path):
    def tensors(sign):
        return holding({"a": split(sign * WHOLE), "b": split(sign * WHOLE)})

    for folder, sign in (("one", 1), ("other", -1)):
        funcol.simulate(lambda s=sign, f=folder: save({"m": tensors(s)}, tmp_path / f), 2)
        funcol.simulate(
            lambda s=sign, f=folder: save_safetensors(tensors(s), tmp_path / f, max_shard_size=240),
            2,
        )
    for kind, name in [
        ("checkpoint", "__1_0.distcp"),
        ("safetensors", "model-00002-of-00002.safetensors"),
    ]:
        shutil.copy(tmp_path / "other" / name, tmp_path / "one")
        message = refusal(FORMATS[kind][1], tmp_path / "one", {"a": WHOLE, "b": WHOLE})
        assert re.search(rf"{name}.*(another|not from the same) save", message)


@pytest.mark.parametrize("damaged", range(4))
def test_a_flipped_bit_is_found_when_a_load_goes_back_and_forth_between_files(tmp_path, damaged):
    tensors = {name: WHOLE + 100 * number for number, name in enumerate("abcd")}
    save_safetensors(holding(tensors), tmp_path, max_shard_size=2 * WHOLE.nbytes)
    assert len(list(tmp_path.glob("*.safetensors"))) == 2
    mixed = {name: tensors[name] for name in "acbd"}
    load_safetensors(found := holding({n: torch.zeros_like(t) for n, t in mixed.items()}), tmp_path)
    torch.testing.assert_close(found.state_dict(), mixed, rtol=0, atol=0)
    file = flip_value(tmp_path, 100 * damaged + 7.0)
    assert f"{file.name} is damaged" in refusal(load_safetensors, tmp_path, mixed)


def test_equal_weights_give_equal_files(tmp_path):
    save_safetensors(holding({"x": WHOLE}), tmp_path / "alone")
    funcol.simulate(lambda: save_safetensors(holding({"x": split(WHOLE)}), tmp_path / "split"), 2)
    assert (tmp_path / "alone" / SINGLE).read_bytes() == (tmp_path / "split" / SINGLE).read_bytes()


@pytest.mark.parametrize("change", [torch.neg, torch.Tensor.half])
def test_a_file_that_another_tool_rewrote(tmp_path, change):
    def rewrite(tensors, metadata):
        save_file(tensors, tmp_path / SINGLE, metadata)
        return holding({"x": torch.zeros(12, 5)})

    save_safetensors(holding({"x": WHOLE}), tmp_path)
    with safe_open(tmp_path / SINGLE, "pt") as file:
        kept = file.metadata()
    load_safetensors(found := rewrite({"x": WHOLE}, kept), tmp_path)
    check_whole(found.state_dict(), WHOLE)
    with pytest.raises(CheckpointError, match=r"Another tool has rewritten.*verify=False"):
        load_safetensors(rewrite({"x": change(WHOLE)}, kept), tmp_path)
    for metadata, verify in ((kept, False), (None, True)):
        load_safetensors(found := rewrite({"x": change(WHOLE)}, metadata), tmp_path, verify=verify)
        check_whole(found.state_dict(), change(WHOLE).float())


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-100] + b"\0" + data[-100:],
        lambda data: data + b"\0",
        lambda data: (int.from_bytes(data[:8], "little") - 2).to_bytes(8, "little") + data[8:],
    ],
)
def test_shifted_bytes_in_a_file_with_no_checksums(tmp_path, damage):
    save_file({"x": WHOLE}, tmp_path / SINGLE)
    (tmp_path / SINGLE).write_bytes(damage((tmp_path / SINGLE).read_bytes()))
    assert "damaged" in refusal(load_safetensors, tmp_path, {"x": WHOLE})


@pytest.mark.parametrize("has_crc", [True, False])
def test_pytorchs_checkpoint_is_verified_by_its_zip_archives(tmp_path, has_crc):
    torch.serialization.set_crc32_options(has_crc)
    try:
        with warnings.catch_warnings(action="ignore"):
            dcp.save({"m": {"x": WHOLE}}, checkpoint_id=tmp_path, no_dist=True)
    finally:
        torch.serialization.set_crc32_options(True)
    read = FORMATS["checkpoint"][1]
    read(found := holding({"x": torch.zeros(12, 5)}), tmp_path)
    check_whole(found.state_dict(), WHOLE)
    if has_crc:
        flip_value(tmp_path, 7.0)
        assert "is damaged" in refusal(read, tmp_path, {"x": WHOLE})


def test_a_flipped_bit_in_the_first_versions_checkpoint(tmp_path):
    shutil.unpack_archive(ARCHIVES / "0.1.0.zip", tmp_path)
    load(state := {"model": model()}, folder := tmp_path / "checkpoint")
    file = folder / "__0_0.distcp"
    flip(file, file.read_bytes().index(state["model"][1].weight.detach().numpy().tobytes()))
    assert "'model.1.weight'" in errors(lambda: load({"model": model()}, folder))


def test_a_flipped_bit_in_a_value_that_is_no_tensor(tmp_path):
    save({"name": "shardwise"}, tmp_path)
    file = tmp_path / "__0_0.distcp"
    flip(file, file.read_bytes().index(b"shardwise"))
    assert "checksum" in errors(lambda: load({"name": ""}, tmp_path))


@counts_bytes
@pytest.mark.parametrize("dim", [0, 1, None])
def test_the_ranks_of_a_host_share_the_verifying(tmp_path, dim):
    def rank(verify):
        target, before = holding({"x": split(torch.zeros(2048, 1024), dim)}), bytes_read()
        load_safetensors(target, tmp_path, verify=verify)
        return bytes_read() - before

    save_safetensors(holding({"x": torch.ones(2048, 1024)}), tmp_path)
    pairs = zip(*(funcol.simulate(rank, 4, args=[v]) for v in (True, False)), strict=True)
    assert [a - b for a, b in pairs] == pytest.approx([2 << 20] * 4, rel=0.1)


def test_ranks_with_copies_of_their_own_each_verify_theirs(tmp_path):
    for rank in range(2):
        save_safetensors(holding({"x": WHOLE}), tmp_path / str(rank))
    flip_value(tmp_path / "1", 7.0)

    def read(target, folder):
        load_safetensors(target, folder / str(funcol.get_rank()))

    assert "Found by rank 1" in refusal(read, tmp_path, {"x": WHOLE}, dim=None)


@pytest.mark.parametrize(
    ("kind", "name"), [("safetensors", SINGLE), ("checkpoint", "__0_0.distcp")]
)
def test_a_file_that_is_replaced_during_a_load(tmp_path, monkeypatch, kind, name):
    def verify_then_replace(needed):
        verify_all(needed)
        os.replace(tmp_path / "new" / name, tmp_path / name)

    write, read = FORMATS[kind]
    write(holding({"x": WHOLE}), tmp_path)
    write(holding({"x": -WHOLE}), tmp_path / "new")
    verify_all = _filling.verify_all
    monkeypatch.setattr(_filling, "verify_all", verify_then_replace)
    with pytest.raises(CheckpointError, match=r"changed while.*already overwritten"):
        read(holding({"x": torch.zeros(12, 5)}), tmp_path)


@counts_bytes
@pytest.mark.parametrize("kind", FORMATS)
def test_what_is_read_into_new_memory_is_not_read_again(tmp_path, kind):
    def rank():
        target, before = holding({"x": split(LARGE.to("meta"))}), bytes_read()
        read(target, tmp_path)
        count = bytes_read() - before
        check_whole(target.state_dict(), LARGE)
        return count

    write, read = FORMATS[kind]
    funcol.simulate(lambda: write(holding({"x": split(LARGE)}), tmp_path), 1)
    funcol.simulate(rank, 1)  # It imports what it needs.
    assert funcol.simulate(rank, 1) == pytest.approx([LARGE.nbytes], rel=0.02)
