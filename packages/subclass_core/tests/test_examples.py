"""The examples in docs/examples, and those on the manual's page."""

import copy
import importlib.util
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from wrappers import example_on

from subclass_core.testing import CHECKS, check_subclass

DOCS = Path(__file__).parents[3] / "docs"


def example(name):
    # Saving a wrapper needs its class to be importable.
    spec = importlib.util.spec_from_file_location(name, DOCS / "examples" / f"{name}.py")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


int8, watch = example("int8_weight"), example("nan_watch")


@pytest.mark.parametrize(("module", "wrap"), [(int8, int8.quantize), (watch, watch.NanWatch)])
def test_an_example_is_short_and_passes_every_check(module, wrap, device):
    assert len(Path(module.__file__).read_text().splitlines()) < 60
    assert check_subclass(wrap, example_on(device)) == CHECKS


def test_int8_weights_run_a_transformer_layer(device):
    model = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, device=device).eval()
    quantized, rounded = int8.quantize_linears(copy.deepcopy(model)), copy.deepcopy(model)
    for layer in (rounded.linear1, rounded.linear2, rounded.self_attn.out_proj):
        step = layer.weight.detach().abs().amax(1, keepdim=True) / 127
        layer.weight.data = (layer.weight.detach() / step).round() * step
    assert quantized.linear1.weight.codes.dtype == torch.int8
    x = torch.randn(5, 2, 32, device=device)
    torch.testing.assert_close(quantized(x), rounded(x))
    assert 0 < (quantized(x) - model(x)).abs().max() < 0.05
    compiled = torch.compile(quantized, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), rounded(x))


def test_int8_loads_plain_weights_of_a_wider_range(device):
    layer, source = (
        int8.quantize_linears(nn.Linear(8, 4, device=device)),
        nn.Linear(8, 4, device=device),
    )
    source.weight.data *= 100
    layer.load_state_dict(source.state_dict())
    half_step = source.weight.abs().amax(1, keepdim=True) / 254
    assert ((layer.weight.unwrap() - source.weight).abs() <= half_step * 1.001).all()


def test_a_write_to_an_int8_column_leaves_the_others(device):
    weight = int8.quantize(torch.randn(4, 6, device=device))
    before = weight.unwrap()
    weight[:, 0] = int8.quantize(torch.randn(4, 6, device=device) / 100)[:, 0]
    assert torch.equal(weight.unwrap()[:, 1:], before[:, 1:])
    assert not torch.equal(weight.unwrap()[:, 0], before[:, 0])


@pytest.mark.parametrize(
    ("program", "culprit"),
    [
        (lambda x: (x - 1).log().exp(), "aten.log.default"),
        (lambda x: (x.log() * x).sum(), "aten.mul.Tensor"),
        (lambda x: x.clone()[:1].div_(0), "aten.div_.Tensor"),
        (lambda x: (x.sqrt() * x).sum().backward(), "aten.div.Tensor"),
    ],
)
def test_the_first_operator_to_make_a_nan_is_named(program, culprit, device):
    with pytest.raises(FloatingPointError, match=f"{culprit} made the first NaN"):
        program(watch.NanWatch(torch.tensor([0.0, 4.0], device=device), requires_grad=True))


def test_a_nan_that_was_there_already_blames_no_operator():
    assert (watch.NanWatch(torch.tensor([torch.nan, 1.0])) * 2).isnan().tolist() == [True, False]
