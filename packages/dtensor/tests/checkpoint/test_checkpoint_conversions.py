"""Transformers' renamed, merged and split tensors, against `save_pretrained`."""

import copy
import random

import pytest
import torch
import transformers
from checkpointing import bytes_read, counts_bytes, errors, split
from model_types import compare, tiny
from safetensors.torch import load_file, save_file
from torch import nn

import funcol
from dtensor.checkpoint import _lazy, load_safetensors, save_safetensors
from dtensor.checkpoint._recording import Recording
from dtensor.parallel import fully_shard

SINGLE = "model.safetensors"


@pytest.mark.parametrize(
    "name",
    [
        "GPTNeoXForCausalLM",
        "ViTForImageClassification",
        "MixtralForCausalLM",
        "Qwen3MoeForCausalLM",
        "MarianMTModel",
        "FalconH1ForCausalLM",
        "LlavaForConditionalGeneration",
    ],
)
def test_names_and_values_in_both_directions(tmp_path, name):
    compare(*tiny(name, tmp_path), tmp_path)


def test_a_fully_sharded_mixture_in_several_files_twice(tmp_path):
    def rank():
        model = blanks[funcol.get_rank()]
        for unit in (*model.model.layers, model):
            fully_shard(unit)
        for source in ("in", "out"):
            load_safetensors(model, tmp_path / source)
            save_safetensors(model, tmp_path / "out", max_shard_size="50KB")

    plain, blank = tiny("MixtralForCausalLM", tmp_path / "in")
    blanks = [blank, copy.deepcopy(blank)]
    funcol.simulate(rank, 2)
    opened = type(plain).from_pretrained(tmp_path / "out")
    torch.testing.assert_close(opened.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["GPTNeoXForCausalLM", "MixtralForCausalLM"])
def test_a_file_with_the_names_in_memory(tmp_path, name):
    plain, blank = tiny(name, tmp_path / "unused")
    save_file(plain.state_dict(), tmp_path / SINGLE)
    assert load_safetensors(blank, tmp_path) == ([], [])
    torch.testing.assert_close(blank.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("lost", ["experts.3.w2", "experts.1.w1", "w3"])
def test_a_missing_expert_is_refused(tmp_path, lost):
    _, blank = tiny("MixtralForCausalLM", tmp_path / "whole")
    tensors = load_file(tmp_path / "whole" / SINGLE)
    save_file({name: t for name, t in tensors.items() if lost not in name}, tmp_path / SINGLE)
    message = errors(lambda: load_safetensors(blank, tmp_path, strict=False), 1)
    assert "experts.0." in message
    assert "saved configuration" in message


def test_a_table_that_files_leave_out_is_computed_but_saved_once_it_is_changed(tmp_path):
    plain, blank = tiny("MarianMTModel", tmp_path)
    state = torch.get_rng_state()
    for parameter in blank.to_empty(device="cpu").parameters():
        parameter.data.fill_(torch.nan)
    load_safetensors(blank, tmp_path)
    torch.testing.assert_close(blank.state_dict(), plain.state_dict(), rtol=0, atol=0)
    plain.model.encoder.embed_positions.weight.data[-1] += 1
    save_safetensors(plain, tmp_path)
    load_safetensors(blank, tmp_path)
    torch.testing.assert_close(blank.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)


@counts_bytes
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_a_rank_reads_only_its_part_of_merged_experts(tmp_path, dim):
    def rank():
        experts = (model := blanks[funcol.get_rank()]).model.layers[0].mlp.experts
        for name, parameter in list(experts.named_parameters()):
            setattr(experts, name, nn.Parameter(split(parameter.detach(), dim)))
        before = bytes_read()
        load_safetensors(model, tmp_path)
        return bytes_read() - before

    sizes = {"hidden_size": 32, "intermediate_size": 1024, "num_local_experts": 8, "vocab_size": 4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    plain = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads))
    plain.save_pretrained(tmp_path)
    load_safetensors(plain, tmp_path)  # It imports what it needs.
    blanks = [copy.deepcopy(plain).to("meta") for _ in range(4)]
    quarter = (tmp_path / SINGLE).stat().st_size / 4
    assert funcol.simulate(rank, 4) == pytest.approx([quarter] * 4, rel=0.1)


class Known(_lazy.Lazy):
    def __init__(self, values):
        self.values, self.shape, self.dtype = values, tuple(values.shape), values.dtype
        self.elements_read = 0

    def read(self, region):
        assert all(0 <= r.start < r.stop <= n for r, n in zip(region, self.shape, strict=True))
        self.elements_read += _lazy.volume(region)
        return self.values[tuple(slice(side.start, side.stop) for side in region)]


def rearranged(x, seed):
    draw = random.Random(seed)
    for _ in range(5):
        dim, other = draw.randrange(x.ndim), draw.randrange(x.ndim)
        factor = draw.choice([n for n in range(1, 7) if x.size(dim) % n == 0])
        x = draw.choice(
            [
                lambda x, dim, other, factor: x.transpose(dim, other),
                lambda x, dim, other, factor: x.contiguous(),
                lambda x, dim, other, factor: x.unflatten(dim, (factor, -1)),
                lambda x, dim, other, factor: x.flatten(min(dim, other), max(dim, other)),
                lambda x, dim, other, factor: x.reshape(factor, -1),
                lambda x, dim, other, factor: x.chunk(2, dim)[-1],
                lambda x, dim, other, factor: x[::factor],
                lambda x, dim, other, factor: x[[-1, 0]],
                lambda x, dim, other, factor: torch.cat(x.chunk(3, dim)[::-1], dim=dim - x.ndim),
                lambda x, dim, other, factor: torch.stack([x, x.flip(other)], dim),
            ]
        )(x, dim, other, factor)
    return x


@pytest.mark.parametrize("small", [0, 1 << 12])
def test_any_region_of_any_rearrangement(monkeypatch, small):
    monkeypatch.setattr(_lazy, "_SMALL", small)
    values, draw = torch.arange(4 * 6 * 10).view(4, 6, 10), random.Random(0)
    for seed in range(300):
        with Recording() as recording:
            result = rearranged(recording.stand_in(Known(values)), seed)
        lazy, expected = recording.lazy(result), rearranged(values, seed)
        assert torch.equal(_lazy.values_of(lazy), expected), seed
        region = tuple(range(*sorted(draw.sample(range(size + 1), 2))) for size in expected.shape)
        assert torch.equal(lazy.read(region), Known(expected).read(region)), seed


def test_rows_across_the_seam_of_interleaved_halves_do_not_read_everything():
    source = Known(torch.randn(4096, 16))
    with Recording() as recording:
        halves = recording.stand_in(source).view(2048, 2, 16).transpose(0, 1).reshape(4096, 16)
    found = recording.lazy(halves).read((range(2000, 2100), range(16)))
    assert torch.equal(found, torch.cat([source.values[::2], source.values[1::2]])[2000:2100])
    assert source.elements_read <= 4 * found.numel()
