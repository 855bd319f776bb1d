"""Views and writes reach the same elements as on plain tensors."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from wrappers import Box, Halved, Tagged, assert_same, nested, quantized

from subclass_core import SubclassError, make_shell, set_geometry

STEPS = {
    "slice": lambda x: x[x.size(0) // 2 :],
    "stride": lambda x: x[..., ::2],
    "transpose": lambda x: x.transpose(0, -1),
    "reshape": lambda x: x.reshape(-1),
    "chunk": lambda x: x.chunk(2, -1)[-1],
    "detach": lambda x: x.detach(),
    "data": lambda x: x.data,
    "clone": lambda x: x.clone(),
    "contiguous": lambda x: x.contiguous(),
    "add_": lambda x: x.add_(1),
    "neg_": lambda x: x.neg_(),
    "copy_": lambda x: x.copy_(x * 3),
    "out": lambda x: torch.mul(x, 2, out=x),
    "transpose_": lambda x: x.transpose_(0, -1),
    "unsqueeze_": lambda x: x.unsqueeze_(0),
}
PROGRAMS = st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 9)), max_size=10)


@pytest.mark.parametrize("wrap", [Tagged, Box, nested])
@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(program=PROGRAMS)
def test_any_sequence_of_views_and_writes(wrap, program, device):
    expected = [torch.arange(24.0, device=device).view(4, 6)]
    actual = [wrap(expected[0].clone())]
    for name, index in program:
        for tensors in (expected, actual):
            tensors.append(STEPS[name](tensors[index % len(tensors)]))
    for wrapper, tensor in zip(actual, expected, strict=True):
        assert_same(wrapper, tensor)
        assert wrapper.stride() == tensor.stride()
        assert wrapper.storage_offset() == tensor.storage_offset()


@pytest.mark.parametrize("wrap", [Tagged, Box, nested])
@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.t_(),
        lambda x: x.squeeze_(),
        lambda x: x.as_strided_((2, 2), (1, 2), 1),
        lambda x: x.resize_(2, 2),
        lambda x: x.resize_(5, 5).fill_(1),
        lambda x: torch.arange(9.0, out=x.resize_(0)),
    ],
)
def test_an_in_place_change_of_shape(wrap, change, device):
    x = torch.randn(1, 6, device=device)
    wrapper = wrap(x.clone())
    assert change(wrapper) is wrapper
    assert_same(wrapper, change(x))
    assert wrapper.stride() == x.stride()


def test_several_outputs_are_written_and_returned(device):
    x = torch.randn(3, 4, device=device)
    out = (
        Tagged(torch.empty(0, device=device)),
        Tagged(torch.empty(0, dtype=torch.int64, device=device)),
    )
    values, indices = torch.max(Tagged(x), 1, out=out)
    assert values is out[0]
    assert indices is out[1]
    assert_same(out, tuple(x.max(1)))


def test_writes_between_wrappers_and_plain_tensors(device):
    x = torch.zeros(3, device=device)
    assert x.add_(Tagged(torch.ones(3, device=device))) is x
    wrapper = Tagged(torch.zeros(2, 3, device=device))
    wrapper[1] = x
    assert_same(wrapper, torch.tensor([[0.0, 0, 0], [1, 1, 1]], device=device))


def test_views_share_the_storage_and_the_version_of_their_base(device):
    base = Tagged(torch.randn(4, device=device))
    assert base[1:].untyped_storage() is base.untyped_storage()
    assert base.clone().untyped_storage() is not base.untyped_storage()
    saved = base.requires_grad_().exp()
    saved[1:].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


@pytest.mark.parametrize("made_in_inference", [False, True])
@pytest.mark.parametrize("viewed_in_inference", [False, True])
def test_views_across_inference_mode(made_in_inference, viewed_in_inference, device):
    with torch.inference_mode(made_in_inference):
        base = nested(torch.zeros(2, 2, device=device))
    with torch.inference_mode(viewed_in_inference):
        view, copied = base[1], base.t().reshape(-1)
    assert view.is_inference() == made_in_inference
    assert copied.untyped_storage() is not base.untyped_storage()
    with torch.inference_mode():
        view.add_(1)
    assert_same(base, torch.tensor([[0.0, 0], [1, 1]], device=device))


def test_the_gradient_of_a_write_through_a_view(device):
    x = torch.randn(4, 3, device=device)
    wrapper = Tagged(x.clone())
    for leaf in (x, wrapper):
        y = leaf.requires_grad_() * 2
        y[1:3].mul_(leaf[:2])
        y.square().sum().backward()
    assert_same(wrapper.grad, x.grad)


def test_a_write_to_a_computed_value_is_stored_back(device):
    wrapper = Halved(torch.ones(3, device=device))
    alias = wrapper.detach()
    wrapper.add_(1)
    assert_same(alias, torch.full((3,), 3.0, device=device))


def test_a_write_that_would_be_lost_is_refused():
    with pytest.raises(SubclassError, match="a write to the view would be lost"):
        Halved(torch.ones(3))[1:]
    with pytest.raises(SubclassError, match=r"Define rewrap\(self, tensor\)"):
        quantized().add_(1)


def test_set_geometry_changes_the_shell_alone():
    shell = make_shell(Tagged, (2,), dtype=torch.float64)
    shell.elem = inner = torch.ones(2)
    set_geometry(shell, (4, 5), (1, 4), 3)
    assert (shell.shape, shell.stride(), shell.storage_offset()) == ((4, 5), (1, 4), 3)
    assert (shell.dtype, shell._version, inner.shape) == (torch.float64, 0, (2,))
