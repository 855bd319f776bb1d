"""Functions for which PyTorch's `make_fx` raises or keeps the example, in each mode."""

import pytest
import torch
from replay import assert_replays

from proxy_trace import TraceError, make_fx
from subclass_core import WrapperTensor

pytestmark = pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])


class Box(WrapperTensor, fallback="unwrap"):
    elem: torch.Tensor


def assert_right_or_refused(module, function, *arguments):
    try:
        result = module(*arguments)
    except TraceError:
        return
    torch.testing.assert_close(result, function(*arguments))


def test_one_example_for_two_parameters(mode, device):
    example = torch.ones(3, device=device)
    assert_replays(lambda x, y: x - 2 * y, example, example, tracing_mode=mode)


def test_keyword_and_default_arguments(mode, device):
    def function(x, scale=2, *, shift):
        return x * scale + shift

    module = make_fx(function, tracing_mode=mode)(
        torch.ones(3, device=device), shift=torch.ones(3, device=device)
    )
    x, shift = torch.randn(2, 3, device=device)
    torch.testing.assert_close(module(x, shift=shift), function(x, shift=shift))


@pytest.mark.parametrize(("length", "number"), [(4, 3), (4, 2.5), (5, 2), (1, 2)])
def test_another_scalar_or_shape(mode, length, number, device):
    def function(x, number):
        return x * number / len(x)

    module = assert_replays(function, torch.ones(4, device=device), 2, tracing_mode=mode)
    assert_right_or_refused(module, function, torch.randn(length, device=device), number)


def test_tolist(mode, device):
    def function(x):
        return x * x.tolist()[0]

    try:
        module = make_fx(function, tracing_mode=mode)(torch.ones(3, device=device))
    except TraceError:
        return
    assert_right_or_refused(module, function, torch.randn(3, device=device))


def test_the_inner_tensor_of_a_subclass_argument(mode, device):
    module = make_fx(lambda box: box.elem + 1, tracing_mode=mode)(Box(torch.ones(3, device=device)))
    x = torch.randn(3, device=device)
    torch.testing.assert_close(module(Box(x)), x + 1)


def test_a_subclass_made_inside(mode, device):
    module = make_fx(lambda x: Box(x + 1), tracing_mode=mode)(torch.ones(3, device=device))
    result = module(x := torch.randn(3, device=device))
    assert type(result) is Box
    torch.testing.assert_close(result.elem, x + 1)


def test_a_region_without_gradients(mode, device):
    def function(x):
        with torch.no_grad():
            scale = x.exp()
        return (x * scale).sum()

    module = make_fx(function, tracing_mode=mode)(torch.ones(3, requires_grad=True, device=device))
    x = torch.randn(3, requires_grad=True, device=device)
    torch.testing.assert_close(torch.autograd.grad(module(x), x)[0], x.detach().exp())


def test_an_operator_that_needs_fixed_sizes(mode, device):
    def function(x):
        return x.clone().resize_(2, 3)

    if mode != "symbolic":
        assert_replays(function, torch.ones(6, device=device), tracing_mode=mode)
        return
    with pytest.raises(
        TraceError, match=r"symbolic sizes\.\n  at .*test_examples_are_not_kept\.py"
    ):
        make_fx(function, tracing_mode=mode)(torch.ones(6, device=device))
