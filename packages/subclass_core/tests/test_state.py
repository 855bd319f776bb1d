"""Parameters, modules, copies and files."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from wrappers import Box, Quantized, Tagged, assert_same, nested, plain, quantized

from subclass_core import SubclassError, make_shell


def through_a_file(value, map_location=None):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, map_location, weights_only=True)


def wrapped_linear(wrap, device):
    reference = nn.Linear(3, 2, device=device)
    module = copy.deepcopy(reference)
    module.weight = nn.Parameter(wrap(module.weight.detach()))
    return module, reference


COPIERS = [copy.deepcopy, through_a_file, lambda value: pickle.loads(pickle.dumps(value))]


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_keeps_the_fields_and_shares_nothing(copier, device):
    x = torch.randn(4, 3, device=device)[1:].t()
    original = nn.Parameter(nested(x.clone()))
    original.note = "transient"
    result = copier(original)
    original.data.zero_()
    assert_same(result, x)
    assert isinstance(result, nn.Parameter)
    assert (result.tag, result.elem.tag, result.note) == ("outer", "inner", None)
    assert (result.stride(), result.requires_grad) == (original.stride(), True)


@pytest.mark.parametrize("copier", [copy.deepcopy, through_a_file])
def test_views_that_are_copied_together_stay_views(copier, device):
    base = Tagged(torch.zeros(4, device=device))
    base, view = copier([base, base[2:]])
    view.add_(1)
    assert_same(base, torch.tensor([0.0, 0, 1, 1], device=device))


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_of_a_conjugate_view_stays_conjugated(copier, device):
    x = torch.randn(3, dtype=torch.complex64, device=device)
    assert_same(copier(Tagged(x).conj()) * 2, x.conj() * 2)
    assert_same(copier(Tagged(x.conj())) * 2, x.conj() * 2)


def test_deepcopy_takes_the_gradient_and_refuses_a_history(device):
    x = Tagged(torch.ones(2, device=device), requires_grad=True)
    (x * 3).sum().backward()
    assert_same(copy.deepcopy(x).grad, torch.full((2,), 3.0, device=device))
    with pytest.raises(SubclassError, match="autograd history"):
        copy.deepcopy(x * 2)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("wrap", [Tagged, Box, nested])
def test_training_equals_plain_training(wrap, foreach, device):
    module, reference = wrapped_linear(wrap, device)
    batch = torch.randn(5, 3, device=device)
    for model in (module, reference):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1, foreach=foreach)
        for _ in range(3):
            optimizer.zero_grad()
            model(batch).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(plain(module.weight), reference.weight)


@pytest.mark.parametrize("wrap", [Tagged, Box, nested])
def test_module_to_and_state_dicts(wrap, device):
    module, reference = wrapped_linear(wrap, device)
    weight = module.weight
    assert module.double().weight is weight
    assert_same(weight, reference.double().weight)
    for source in (wrapped_linear(wrap, device)[0], nn.Linear(3, 2, device=device)):
        module.load_state_dict(through_a_file(source.state_dict()))
        assert_same(module.weight, plain(source.weight).double())
    assert plain(module.to("meta").weight).is_meta


def test_a_cast_leaves_tensors_of_another_dtype_alone(device):
    result = quantized(device).double()
    assert type(result) is Quantized
    assert (result.codes.dtype, result.scale.dtype) == (torch.int8, torch.float64)
    assert_same(result, torch.arange(6.0, device=device).view(2, 3).double() / 2)


def test_a_cast_that_changes_the_kind_of_number_goes_by_the_value():
    expected = torch.arange(6.0).view(2, 3) / 2
    assert_same(quantized().long(), expected.long())
    assert_same(quantized().bool(), expected.bool())


def test_copy_between_wrappers_takes_the_fields(device):
    target = Quantized(
        torch.zeros(2, 3, dtype=torch.int8, device=device),
        torch.tensor(9.0, device=device),
        dtype=torch.float32,
    )
    target.copy_(quantized(device))
    assert target.scale == 0.5
    assert_same(target, torch.arange(6.0, device=device).view(2, 3) / 2)


def test_assigning_data_shares_memory_but_not_shape(device):
    target, source = (
        Tagged(torch.zeros(2, device=device), requires_grad=True),
        Tagged(torch.ones(2, 3, device=device), "new"),
    )
    target.note = "stale"
    target.data = source
    source.add_(1).t_()
    assert_same(target, torch.full((2, 3), 2.0, device=device))
    assert (target.tag, target.note, target.requires_grad) == ("new", None, True)
    with pytest.raises(SubclassError, match="must be a Tagged"):
        target.data = torch.ones(2, device=device)


@pytest.mark.parametrize("wrap", [Tagged, Box, nested])
def test_a_module_moves_with_its_gradients(wrap, device):
    module, reference = wrapped_linear(wrap, "cpu")
    weight = module.weight
    for target in ("cpu", device, "cpu"):
        batch = torch.randn(5, 3, device=target)
        for model in (module, reference):
            model.to(target)(batch).square().sum().backward()
        assert module.weight is weight
        assert_same(weight, reference.weight)
        assert_same(weight.grad, reference.weight.grad)


def test_moves_reach_every_inner_tensor(device):
    expected = torch.arange(6.0).view(2, 3) / 2
    moved = quantized().to(device, non_blocking=True)
    assert moved.device == moved.codes.device == moved.scale.device
    assert_same(moved, expected.to(device))
    assert_same(moved.cpu(), expected)
    target = quantized()
    target.codes.zero_()
    assert_same(target.copy_(moved), expected)
    target.data = moved
    assert_same(target, expected.to(device))


def test_loading_onto_another_device(device):
    x = torch.randn(3)
    there = x.to(device)
    for location in (device, torch.device(device), {"cpu": device}):
        loaded = through_a_file(nn.Parameter(nested(x)), location)
        assert loaded.elem.device == there.device
        assert_same(loaded, there)
        loaded.square().sum().backward()
        assert_same(loaded.grad, 2 * there)
    for location in ("cpu", {str(there.device): "cpu"}):
        assert_same(through_a_file(nested(there), location), x)
    loaded = through_a_file(Tagged(there), {str(there.device): "meta"})
    assert (loaded.is_meta, loaded.elem.is_meta) == (True, True)


def test_a_loaded_shell_takes_the_device_index_of_its_tensors():
    shell = make_shell(Tagged, (2,), dtype=torch.float32, device="cpu:1", requires_grad=True)
    assert shell.device.index == 1
    shell.__setstate__({"elem": torch.ones(2), "tag": "loaded"})
    assert_same(shell, torch.ones(2))
    assert (shell.tag, shell.requires_grad) == ("loaded", True)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU.")
def test_pinning_and_streams_reach_every_inner_tensor():
    source = quantized()
    pinned = source.pin_memory()
    assert type(pinned) is Quantized
    assert [x.is_pinned() for x in (source, pinned, pinned.codes, pinned.scale)] == [0, 1, 1, 1]
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        moved = pinned.cuda(non_blocking=True)
    torch.cuda.current_stream().wait_stream(stream)
    moved.record_stream(torch.cuda.current_stream())
    assert_same(moved, source.unwrap().cuda())
