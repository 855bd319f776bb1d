"""Parameters, modules, copies and files."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from wrappers import Box, Quantized, Tagged, assert_same, nested, plain, quantized

from subclass_core import SubclassError


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def wrapped_linear(wrap):
    reference = nn.Linear(3, 2)
    module = copy.deepcopy(reference)
    module.weight = nn.Parameter(wrap(module.weight.detach()))
    return module, reference


COPIERS = [copy.deepcopy, through_a_file, lambda value: pickle.loads(pickle.dumps(value))]


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_keeps_the_fields_and_shares_nothing(copier):
    x = torch.randn(4, 3)[1:].t()
    original = nn.Parameter(nested(x.clone()))
    original.note = "transient"
    result = copier(original)
    original.data.zero_()
    assert_same(result, x)
    assert isinstance(result, nn.Parameter)
    assert (result.tag, result.elem.tag, result.note) == ("outer", "inner", None)
    assert (result.stride(), result.requires_grad) == (original.stride(), True)


@pytest.mark.parametrize("copier", [copy.deepcopy, through_a_file])
def test_views_that_are_copied_together_stay_views(copier):
    base = Tagged(torch.zeros(4))
    base, view = copier([base, base[2:]])
    view.add_(1)
    assert_same(base, torch.tensor([0.0, 0, 1, 1]))


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_of_a_conjugate_view_stays_conjugated(copier):
    x = torch.randn(3, dtype=torch.complex64)
    assert_same(copier(Tagged(x).conj()) * 2, x.conj() * 2)
    assert_same(copier(Tagged(x.conj())) * 2, x.conj() * 2)


def test_deepcopy_takes_the_gradient_and_refuses_a_history():
    x = Tagged(torch.ones(2), requires_grad=True)
    (x * 3).sum().backward()
    assert_same(copy.deepcopy(x).grad, torch.full((2,), 3.0))
    with pytest.raises(SubclassError, match="autograd history"):
        copy.deepcopy(x * 2)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("wrap", [Tagged, Box, nested])
def test_training_equals_plain_training(wrap, foreach):
    module, reference = wrapped_linear(wrap)
    batch = torch.randn(5, 3)
    for model in (module, reference):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1, foreach=foreach)
        for _ in range(3):
            optimizer.zero_grad()
            model(batch).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(plain(module.weight), reference.weight)


@pytest.mark.parametrize("wrap", [Tagged, Box, nested])
def test_module_to_and_state_dicts(wrap):
    module, reference = wrapped_linear(wrap)
    weight = module.weight
    assert module.double().weight is weight
    assert_same(weight, reference.double().weight)
    for source in (wrapped_linear(wrap)[0], nn.Linear(3, 2)):
        module.load_state_dict(through_a_file(source.state_dict()))
        assert_same(module.weight, plain(source.weight).double())
    assert plain(module.to("meta").weight).is_meta


def test_a_cast_leaves_tensors_of_another_dtype_alone():
    result = quantized().double()
    assert type(result) is Quantized
    assert (result.codes.dtype, result.scale.dtype) == (torch.int8, torch.float64)
    assert_same(result, torch.arange(6.0).view(2, 3).double() / 2)


def test_a_cast_that_changes_the_kind_of_number_goes_by_the_value():
    expected = torch.arange(6.0).view(2, 3) / 2
    assert_same(quantized().long(), expected.long())
    assert_same(quantized().bool(), expected.bool())


def test_copy_between_wrappers_takes_the_fields():
    target = Quantized(torch.zeros(2, 3, dtype=torch.int8), torch.tensor(9.0), dtype=torch.float32)
    target.copy_(quantized())
    assert target.scale == 0.5
    assert_same(target, torch.arange(6.0).view(2, 3) / 2)


def test_assigning_data_shares_memory_but_not_shape():
    target, source = Tagged(torch.zeros(2), requires_grad=True), Tagged(torch.ones(2, 3), "new")
    target.note = "stale"
    target.data = source
    source.add_(1).t_()
    assert_same(target, torch.full((2, 3), 2.0))
    assert (target.tag, target.note, target.requires_grad) == ("new", None, True)
    with pytest.raises(SubclassError, match="must be a Tagged"):
        target.data = torch.ones(2)
