"""Loads that change a dtype: float8 weights with scales, other quantized ones, and overflow."""

import itertools
import json

import pytest
import torch
from checkpointing import errors, holding, split
from model_types import tiny
from safetensors.torch import load_file, save_file
from torch import nn

import funcol
from dtensor.checkpoint import CheckpointError, load, load_safetensors, save, save_safetensors

FLOAT8 = torch.float8_e4m3fn
SINGLE = "model.safetensors"


def codes(*shape):
    return (100 * torch.randn(shape)).clamp(-448, 448).to(FLOAT8)


def scaled(weight, scales, block):
    values = weight.float()
    for i, j in itertools.product(*map(range, scales.shape)):
        values[i * block[0] : (i + 1) * block[0], j * block[1] : (j + 1) * block[1]] *= scales[i, j]
    return values


def loaded(folder, shape, dim, dtype=torch.float32):
    def rank():
        model = holding({"weight": split(torch.empty(shape, dtype=dtype, device="meta"), dim)})
        assert load_safetensors(model, folder) == ([], [])
        return model.weight.full_tensor()

    return funcol.simulate(rank, 3)[0]


@pytest.mark.parametrize(
    ("name", "shape", "block", "stored_shape", "stated"),
    [
        ("weight_scale_inv", (256, 384), (128, 128), (2, 3), False),
        ("weight_scale_inv", (300, 130), (128, 128), (3, 2), True),
        ("weight_scale_inv", (301, 131), (128, 128), (3, 2), False),
        ("weight_scale_inv", (192, 96), (128, 128), (2, 1), True),
        ("weight_scale_inv", (192, 96), (96, 96), (2, 1), True),
        ("weight_scale_inv", (6, 10), (6, 10), (), False),
        ("weight_scale", (6, 10), (6, 10), (1,), False),
        ("weight_scale", (6, 10), (1, 10), (6, 1), False),
        ("weight_scale", (6, 6), (1, 6), (6,), False),
        ("scale", (6, 64), (1, 32), (6, 2), False),
    ],
)
def test_float8_weights_are_scaled(tmp_path, name, shape, block, stored_shape, stated):
    weight = codes(*shape)
    scales = torch.rand([-(-size // step) for size, step in zip(shape, block, strict=True)])
    tensors = {"weight": weight, name: scales.view(stored_shape), "input_scale": torch.ones(())}
    save_file(tensors, tmp_path / SINGLE)
    if stated:
        config = {"text_config": {"quantization_config": {"weight_block_size": block}}}
        (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
    for dim, dtype in ((0, torch.float32), (1, torch.bfloat16)):
        expected = scaled(weight, scales, block).to(dtype)
        assert torch.equal(loaded(tmp_path, shape, dim, dtype), expected)


@pytest.mark.parametrize("dtype", [torch.float8_e8m0fnu, torch.uint8])
def test_scales_that_are_exponents(tmp_path, dtype):
    weight, exponents = codes(4, 64), torch.randint(120, 130, (4, 2), dtype=torch.uint8)
    save_file({"weight": weight, "weight_scale_inv": exponents.view(dtype)}, tmp_path / SINGLE)
    expected = scaled(weight, 2.0 ** (exponents.int() - 127), (1, 32))
    assert torch.equal(loaded(tmp_path, (4, 64), 1), expected)


def test_a_model_that_has_the_scales_gets_them_as_they_are(tmp_path):
    tensors = {
        "weight": codes(4, 64),
        "weight_scale_inv": torch.rand(4, 2).to(torch.float8_e8m0fnu),
    }
    save_file(tensors, tmp_path / SINGLE)
    load_safetensors(model := holding({n: t.to("meta") for n, t in tensors.items()}), tmp_path)
    save_safetensors(model, tmp_path / "out")
    for name, tensor in load_file(tmp_path / "out" / SINGLE).items():
        assert tensor.dtype == tensors[name].dtype
        assert torch.equal(tensor.view(torch.uint8), tensors[name].view(torch.uint8))


def test_scaled_experts_are_merged_and_saved_as_plain_weights(tmp_path):
    plain, blank = tiny("Qwen3MoeForCausalLM", tmp_path)
    blank.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    blank.config.save_pretrained(tmp_path / "float8")
    stored, values = load_file(tmp_path / SINGLE), load_file(tmp_path / SINGLE)
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        stored[name] = codes(*values[name].shape)
        stored[f"{name}_scale_inv"] = torch.rand([-(-size // 16) for size in stored[name].shape])
        values[name] = scaled(stored[name], stored[f"{name}_scale_inv"], (16, 16))
    save_file(stored, tmp_path / "float8" / SINGLE)
    save_file(values, tmp_path / "values.safetensors")
    (tmp_path / "values.safetensors").replace(tmp_path / SINGLE)
    assert load_safetensors(blank, tmp_path / "float8") == ([], [])
    save_safetensors(blank, tmp_path / "out")
    expected, found = (type(plain).from_pretrained(f) for f in (tmp_path, tmp_path / "out"))
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


ONES = torch.ones(192, 4)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("tensors", "dtype", "message"),
    [
        ({"weight": ONES.to(FLOAT8), "weight_scale_inv": ONES[:2, :1]}, None, "weight_block_size"),
        ({"weight": ONES.to(FLOAT8), "weight_scale": ONES[0]}, None, "not clear"),
        ({"weight": ONES.to(FLOAT8), "weight_scale": ONES[0, 0]}, FLOAT8, "with their scales"),
        ({"weight": ONES.to(FLOAT8), "my_scales": ONES[0, 0]}, None, "such as '0.my_scales'"),
        ({"weight": ONES.to(FLOAT8), "next.weight_scale": ONES[0]}, None, "has no '0.weight_sc"),
        (
            {"weight": ONES.to(FLOAT8), "weight_scale": ONES[0, 0], "weight_scale_2": ONES[0, 0]},
            None,
            "without '0.weight_scale_2'",
        ),
        ({"weight": ONES.bfloat16(), "weight_scale_inv": ONES[0, 0]}, None, "is quantized"),
        ({"weight": ONES.char(), "weight_scale": ONES[:, :1]}, None, "is quantized"),
        ({"weight": ONES.byte()[:, :2], "weight.absmax": ONES[0]}, None, "is quantized"),
        ({"qweight": ONES.int(), "scales": ONES[0]}, None, "such as '0.qweight'"),
        ({"weight": ONES.byte()[:, :2].view(torch.float4_e2m1fn_x2)}, None, "quantized to F4"),
    ],
)
def test_what_cannot_be_converted_is_refused(tmp_path, tensors, dtype, message, strict):
    compact = {f"0.{name}": tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(compact, tmp_path / SINGLE)
    model = nn.Sequential(nn.Linear(4, 192, bias=False).to(dtype))
    with pytest.raises(CheckpointError, match=message):
        load_safetensors(model, tmp_path, strict=strict)


@pytest.mark.parametrize("dtype", [FLOAT8, torch.int8])
def test_a_checkpoints_weight_is_not_converted_without_its_scales(tmp_path, dtype):
    save({"model": {"weight": ONES.to(dtype), "weight_scale_inv": ONES[0]}}, tmp_path)
    with pytest.raises(CheckpointError, match=r"without 'model\.weight_scale_inv'"):
        load({"model": nn.Linear(4, 192, bias=False).state_dict()}, tmp_path)
    load({"model": {"weight": (same := torch.zeros(192, 4, dtype=dtype))}}, tmp_path)
    assert torch.equal(same.float(), ONES)


def both_formats(folder, values):
    save_safetensors(holding({"first": torch.ones(4), "x": values}), folder)
    save({"m": {"first": torch.ones(4), "x": values}}, folder)
    return (lambda m: load_safetensors(m, folder)), (lambda m: load({"m": m}, folder))


@pytest.mark.parametrize(
    ("value", "source", "target"),
    [
        (65520.0, torch.float32, torch.float16),
        (-1e5, torch.bfloat16, torch.float16),
        (3.4e38, torch.float32, torch.bfloat16),
        (1e300, torch.float64, torch.float32),
        (torch.inf, torch.float32, FLOAT8),
        (70000, torch.uint32, torch.int16),
        (500.0, torch.float32, FLOAT8),
        (1024.0, torch.float8_e5m2, FLOAT8),
        (70000, torch.int64, torch.float16),
        (1 << 40, torch.int64, torch.int32),
        (-1, torch.int8, torch.uint8),
        (0.5, torch.float32, torch.int64),
    ],
)
def test_a_value_that_the_dtype_cannot_hold(tmp_path, value, source, target):
    def attempt(read, device):
        x = split(torch.zeros(4, dtype=target, device=device))
        model = holding({"first": torch.zeros(4), "x": x})
        try:
            read(model)
        finally:
            assert not model.first.any()

    nan = float("nan") if source.is_floating_point and target.is_floating_point else 0
    for read in both_formats(tmp_path, torch.tensor([1, 2, nan, value], dtype=source)):
        for device in ("cpu", "meta"):
            assert f"{target} cannot hold" in errors(lambda r=read, d=device: attempt(r, d))


def test_values_that_only_round_or_were_never_finite_are_converted(tmp_path):
    values = torch.tensor([65519.0, -torch.inf, torch.nan, 1e-30])
    for read in both_formats(tmp_path, values):
        read(model := holding({"first": torch.zeros(4), "x": torch.zeros(4).half()}))
        torch.testing.assert_close(model.x, values.half(), rtol=0, atol=0, equal_nan=True)


def test_moments_that_overflow_their_parameters_dtype(tmp_path):
    wide, narrow = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2).half())
    wide.grad = torch.full((2,), 1e5)
    (optimizer := torch.optim.Adam([wide])).step()
    save({"optimizer": optimizer}, tmp_path)
    with pytest.raises(CheckpointError, match=r"exp_avg_sq.*float16 cannot hold"):
        load({"optimizer": torch.optim.Adam([narrow])}, tmp_path)
