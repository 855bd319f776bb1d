"""`load_safetensors` and `save_safetensors`, against the safetensors library and Transformers."""

import json
import os
import re
import weakref

import pytest
import torch
import transformers
from checkpointing import (
    WHOLE,
    WithExtraState,
    bytes_read,
    check_whole,
    counts_bytes,
    errors,
    holding,
    placed,
    training,
)
from oracle import device_type, here, on_every_device
from safetensors.torch import load_file, save_file
from torch import nn

import funcol
from dtensor import Shard, distribute_tensor, init_device_mesh
from dtensor.checkpoint import _safetensors, load, load_safetensors, save, save_safetensors
from dtensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

TOKENS = torch.tensor([[1, 5, 7, 2]])
SIZES = {"vocab_size": 11, "bos_token_id": 1, "eos_token_id": 2}
PLANS = {
    "gpt2": lambda: {
        "transformer.h.*.mlp.c_fc": ColwiseParallel(),
        "transformer.h.*.mlp.c_proj": RowwiseParallel(),
        "lm_head": ColwiseParallel(),
    },
    "llama": lambda: {
        "model.layers.*.mlp.up_proj": ColwiseParallel(),
        "model.layers.*.mlp.down_proj": RowwiseParallel(),
        "lm_head": ColwiseParallel(),
    },
}


def language_model(kind, layers=2):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": layers, **SIZES}
    config = transformers.AutoConfig.for_model(
        kind, intermediate_size=10, tie_word_embeddings=True, **sizes
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def sharded_on_meta(kind, ranks):
    """One model a rank, built first: Transformers changes global state while it builds."""
    with torch.device("meta"):
        models = [language_model(kind) for _ in range(ranks)]

    def own():
        mesh = init_device_mesh(device_type(), (ranks,))
        return parallelize_module(models[funcol.get_rank()], mesh, PLANS[kind]())

    return own


@on_every_device
@pytest.mark.parametrize("block", [8, 1 << 20])
def test_every_placement(tmp_path, monkeypatch, block):
    def rank():
        state = placed(torch.zeros(12, 5))
        if funcol.get_rank() == 0:
            save_file({name: WHOLE.bfloat16() for name in state}, tmp_path / "weights.safetensors")
        load_safetensors(holding(state), tmp_path / "weights.safetensors")
        check_whole(state, WHOLE)
        save_safetensors(holding(state), tmp_path / "out")
        return set(state)

    monkeypatch.setattr(_safetensors.Stored, "piece_bytes", block)
    names = funcol.simulate(rank, 4)[0]
    written = load_file(tmp_path / "out" / "model.safetensors")
    assert set(written) == names
    check_whole(written, WHOLE)


def test_every_dtype_and_rank_of_tensor(tmp_path):
    dtypes = [torch.bool, torch.int8, torch.float16, torch.int64, torch.bfloat16, torch.float64]
    tensors = {f"t{i}": WHOLE[:3].to(dtype) for i, dtype in enumerate(dtypes)}
    tensors |= {
        "scalar": torch.tensor(3.0),
        "empty": torch.zeros(0, 2),
        "cube": WHOLE.view(3, 4, 5),
    }

    def rank():
        mesh = init_device_mesh("cpu", (2,))
        blank = {name: torch.empty_like(tensor, device="meta") for name, tensor in tensors.items()}
        model = holding(blank | {"cube": distribute_tensor(blank["cube"], mesh, [Shard(1)])})
        load_safetensors(model, tmp_path)
        save_safetensors(model, tmp_path)

    save_file(tensors, tmp_path / "model.safetensors")
    funcol.simulate(rank, 2)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), tensors, rtol=0, atol=0)


@counts_bytes
@pytest.mark.parametrize("dim", [0, 1])
def test_a_rank_reads_only_its_part(tmp_path, dim):
    def rank():
        blank = torch.empty(512, 1024, device="meta")
        model = holding(
            {"x": distribute_tensor(blank, init_device_mesh("cpu", (4,)), [Shard(dim)])}
        )
        before = bytes_read()
        load_safetensors(model, tmp_path)
        return bytes_read() - before

    save_file({"x": torch.ones(512, 1024)}, tmp_path / "model.safetensors")
    assert funcol.simulate(rank, 4) == pytest.approx([512 * 1024] * 4, rel=0.3)


@on_every_device
@pytest.mark.parametrize(("kind", "shard_size"), [("gpt2", "1GB"), ("llama", "1KB")])
def test_from_a_folder_into_a_meta_model_and_back(tmp_path, kind, shard_size):
    def rank():
        model = own()
        weight = model.lm_head.weight
        assert load_safetensors(model, tmp_path / "in") == ([], [])
        assert model.lm_head.weight is weight is model.get_input_embeddings().weight
        assert weight.requires_grad
        save_safetensors(model, tmp_path / "out", max_shard_size=shard_size)
        save({"model": model}, tmp_path / "checkpoint")
        load({"model": (resumed := again())}, tmp_path / "checkpoint")
        return [torch.tensor(each(here(TOKENS)).logits.tolist()) for each in (model, resumed)]

    plain, own, again = language_model(kind), sharded_on_meta(kind, 2), sharded_on_meta(kind, 2)
    # The file of a base model has no prefix, and no output layer.
    plain.base_model.save_pretrained(tmp_path / "in", max_shard_size=shard_size)
    expected = plain(TOKENS).logits
    for logits in funcol.simulate(rank, 2):
        torch.testing.assert_close(logits, [expected] * 2)
    assert (tmp_path / "out" / "model.safetensors.index.json").exists() == (kind == "llama")
    opened, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(report.values())
    assert opened.config.architectures == [type(plain).__name__]
    assert opened.lm_head.weight is opened.get_input_embeddings().weight
    torch.testing.assert_close(opened.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_old_names_other_heads_and_other_depths(tmp_path):
    plain = language_model("bert")
    weights = {
        k.replace("LayerNorm.weight", "LayerNorm.gamma"): v.clone()
        for k, v in plain.state_dict().items()
    }
    save_file(weights, tmp_path / "model.safetensors")
    with torch.device("meta"):
        base, shallow = language_model("bert").base_model, language_model("bert", 1)
    with pytest.warns(UserWarning, match="also has 'cls.predictions"):
        load_safetensors(base, tmp_path)
    torch.testing.assert_close(base(TOKENS)[0], plain.base_model(TOKENS)[0])
    assert "'bert.encoder.layer.1." in errors(lambda: load_safetensors(shallow, tmp_path), 1)


def test_a_model_that_to_empty_has_untied(tmp_path):
    plain = language_model("gpt2")
    plain.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = language_model("gpt2")
    load_safetensors(model.to_empty(device="cpu"), tmp_path)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_a_name_on_the_hub(tmp_path, monkeypatch):
    from huggingface_hub.errors import EntryNotFoundError

    def download(repository, name, revision):
        assert repository == "someone/model"
        if not (tmp_path / name).exists():
            raise EntryNotFoundError(name)
        return str(tmp_path / name)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    plain = training()["model"]
    assert "no file or folder someone/model" in errors(
        lambda: load_safetensors(plain, "someone/model")
    )
    for size in (50, 5000):
        save_safetensors(plain, tmp_path, max_shard_size=size)
        load_safetensors(model := training(device="meta")["model"], "someone/model")
        torch.testing.assert_close(model.state_dict(), plain.state_dict())


def rewrite(**changes):
    def change(file):
        tensors = load_file(file) | {name.replace("_", "."): t for name, t in changes.items()}
        save_file({name: t.clone() for name, t in tensors.items() if t is not None}, file)

    return change


def move_to(place):
    def change(file):
        index = json.loads(file.read_text())
        index["weight_map"]["2.bias"] = place
        file.write_text(json.dumps(index))

    return change


LAST, INDEX = "model-00002-of-00002.safetensors", "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (LAST, os.remove, rf"{LAST} is missing.*'2.weight'"),
        (LAST, lambda f: os.truncate(f, f.stat().st_size - 1), rf"{LAST} is truncated.*'2.bias'"),
        (LAST, lambda f: os.truncate(f, 20), rf"{LAST} is truncated"),
        (LAST, lambda f: os.truncate(f, 0), rf"{LAST} is truncated"),
        (LAST, lambda f: torch.save({}, f), rf"{LAST} is not a safetensors file"),
        (LAST, lambda f: f.write_text("version https://git-lfs"), "Git LFS pointer"),
        (LAST, rewrite(**{"2_bias": torch.ones(5)}), rf"'2.bias' has the shape \[5\] in .*{LAST}"),
        (LAST, rewrite(**{"2_bias": torch.ones(4).char()}), "'2.bias' is torch.int8"),
        (LAST, rewrite(**{"2_bias": None}), rf"{LAST} has no '2.bias'"),
        (INDEX, os.remove, rf"{INDEX} is missing"),
        (INDEX, lambda f: os.truncate(f, 9), rf"{INDEX} is truncated"),
        (INDEX, move_to(f"../x/{LAST}"), "'2.bias' in .*not a file inside"),
        (INDEX, move_to(f"/{LAST}"), "'2.bias' in .*not a file inside"),
    ],
)
def test_a_bad_file_is_named_on_every_rank_and_changes_nothing(tmp_path, file, damage, message):
    def attempt():
        model = training()["model"]
        before = [parameter.full_tensor() for parameter in model.parameters()]
        try:
            load_safetensors(model, tmp_path)
        finally:
            torch.testing.assert_close([p.full_tensor() for p in model.parameters()], before)

    save_safetensors(training()["model"], tmp_path, max_shard_size=120)
    damage(tmp_path / file)
    assert re.search(message, errors(attempt))


def test_names_that_do_not_match(tmp_path):
    save_file({"a": WHOLE, "b": -WHOLE}, tmp_path / "model.safetensors")
    model = holding({"a": torch.zeros(12, 5), "c": torch.zeros(1)})
    assert re.search(
        "has no 'c'; and it has 'b'", errors(lambda: load_safetensors(model, tmp_path))
    )
    assert load_safetensors(model, tmp_path, strict=False) == (["c"], ["b"])
    assert torch.equal(model.a, WHOLE)
    tied = holding({"a": model.a, "b": model.a})
    assert "ties 'a' and 'b', but they differ" in errors(lambda: load_safetensors(tied, tmp_path))


def test_a_meta_buffer_stays_the_same_object(tmp_path):
    save_safetensors(holding({"x": WHOLE}), tmp_path)
    load_safetensors(holding({"x": (buffer := WHOLE.to("meta"))}), tmp_path)
    assert torch.equal(buffer, WHOLE)


@pytest.mark.parametrize("is_pinned", [False, True])
@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_meta_parameter_keeps_its_hooks(tmp_path, is_sharded, is_pinned):
    save_safetensors(nn.Linear(4, 4), tmp_path)

    def rank():
        layer, calls = nn.Linear(4, 4, device="meta"), []
        if is_sharded:
            parallelize_module(layer, init_device_mesh("cpu", (2,)), ColwiseParallel())
        layer.weight.register_hook(lambda grad: calls.append("gradient"))
        layer.weight.register_post_accumulate_grad_hook(lambda _: calls.append("accumulated"))
        _pin = weakref.ref(layer.weight) if is_pinned else None
        load_safetensors(layer, tmp_path)
        layer(torch.ones(2, 4)).sum().backward()
        return calls

    assert funcol.simulate(rank, 2) == [["gradient", "accumulated"]] * 2


def test_a_meta_buffer_that_nothing_computes_is_reported(tmp_path):
    save_safetensors(nn.Linear(2, 2), tmp_path)
    model = nn.Linear(2, 2, device="meta")
    model.register_buffer("mask", torch.ones(2, device="meta"), persistent=False)
    assert "'mask' is on the meta device" in errors(lambda: load_safetensors(model, tmp_path))
    model.mask = torch.ones(2)
    load_safetensors(model, tmp_path)
    assert not model.weight.is_meta


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_as_windows_editors_save_it(tmp_path, encoding):
    save_safetensors(plain := training()["model"], tmp_path, max_shard_size=120)
    (tmp_path / INDEX).write_text((tmp_path / INDEX).read_text(), encoding, newline="\r\n")
    load_safetensors(model := training(device="meta")["model"], tmp_path)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_extra_state_is_kept_or_refused(tmp_path):
    def model(state):
        return nn.Sequential(WithExtraState(state), WithExtraState(WHOLE * bool(state)))

    state = {"steps": 7, "best": float("inf"), "names": ["é", None]}
    save_safetensors(model(state), tmp_path, max_shard_size=100)
    assert load_safetensors(found := model(None), tmp_path) == ([], [])
    assert found[0].state == state
    assert torch.equal(found[1].state, WHOLE)
    for lossy in ({1: 2}, (1, 2), {"x": WHOLE}, {3}):
        message = errors(lambda lossy=lossy: save_safetensors(model(lossy), tmp_path))
        assert "'0._extra_state' is neither" in message
    file = tmp_path / "model.safetensors"
    save_safetensors(model(state), tmp_path)
    file.write_bytes(file.read_bytes().replace(b'steps\\": 7', b'steps\\": 6'))
    assert "checksum" in errors(lambda: load_safetensors(model(None), tmp_path))


def test_no_moment_of_a_save_pairs_weights_with_the_other_configuration(tmp_path, monkeypatch):
    def look_then(operation):
        def call(*args, **kwargs):
            folder = tmp_path / "model"
            if (folder / "config.json").exists():
                opened = type(models[0]).from_pretrained(folder)
                number = opened.config.eos_token_id
                assert torch.equal(opened.lm_head.weight, models[number].lm_head.weight)
                assert opened.generation_config.eos_token_id == number
                seen.append(number)
            else:
                seen.append(None)
            return operation(*args, **kwargs)

        return call

    models = [language_model("llama", 1) for _ in range(3)]
    for number, model in enumerate(models):
        model.config.eos_token_id = model.generation_config.eos_token_id = number
    save_safetensors(models[0], tmp_path / "model")
    for name in ("replace", "unlink", "rmdir"):
        monkeypatch.setattr(os, name, look_then(getattr(os, name)))
    for number, size in ((1, "1KB"), (2, "1GB"), (2, "1GB")):
        seen = []
        save_safetensors(models[number], tmp_path / "model", max_shard_size=size)
        assert seen[-1] == number
    assert None not in seen, "with the same configuration, the folder opens at every moment"
    assert set(os.listdir(tmp_path / "model")) == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
    }
