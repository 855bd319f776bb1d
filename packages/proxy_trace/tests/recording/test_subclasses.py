"""Redispatch: the graph holds what subclasses run on their inner tensors."""

import pytest
import torch
from replay import assert_replays, operators
from subclasses import Cosine, Scaled, Tagged
from torch.utils._python_dispatch import TorchDispatchMode

from proxy_trace import TraceError, make_fx


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: Cosine(x) * 2, ["cos", "mul"]),
        (lambda x: Cosine(x.sin()) + Cosine(x), ["sin", "cos", "cos", "add"]),
        (lambda x: Cosine(Cosine(x)).exp(), ["cos", "cos", "exp"]),
        (lambda x: (Tagged(Cosine(x)) * 2).elem, ["cos", "mul"]),
        (lambda x: Scaled(x, x.sum()) - Cosine(x), ["sum", "mul", "cos", "sub"]),
        (lambda x: Tagged(x)[1:].add_(1).elem, ["slice", "add_"]),
        (lambda x: Tagged(x).t_().clone().elem, ["t", "clone"]),
    ],
)
def test_inner_operators_are_recorded_once_and_in_order(function, expected, mode, device):
    assert (
        operators(assert_replays(function, torch.ones(2, 3, device=device), tracing_mode=mode))
        == expected
    )


def test_a_subclass_made_inside_is_returned_with_new_data(mode, device):
    module = make_fx(lambda x: Tagged(Tagged(x, "inner"), "outer").sin(), tracing_mode=mode)(
        torch.ones(3, device=device)
    )
    x = torch.randn(3, device=device)
    result = module(x)
    assert (result.tag, result.elem.tag) == ("outer", "inner")
    torch.testing.assert_close(result.elem.elem, x.sin())
    torch.testing.assert_close(
        make_fx(lambda x: Cosine(x + 1), tracing_mode=mode)(x * 0)(x).inner, x + 1
    )


@pytest.mark.parametrize(
    ("wrap", "function"),
    [
        (Tagged, lambda x: x.elem + 1),
        (Tagged, lambda x: (x @ x).elem),
        (Cosine, lambda x: x * 2 + x.inner),
        (lambda x: Scaled(x, x.sum()), lambda x: x * x.scale),
        (lambda x: Tagged(Scaled(x, x.sum())), lambda x: x.exp().elem),
    ],
)
def test_a_subclass_argument_brings_its_own_data(wrap, function, mode, device):
    x = wrap(torch.randn(3, device=device))
    torch.testing.assert_close(
        make_fx(function, tracing_mode=mode)(wrap(torch.ones(3, device=device)))(x), function(x)
    )


def test_a_write_to_a_subclass_argument(mode, device):
    x = Tagged(torch.zeros(3, device=device))
    assert (
        make_fx(lambda x: x.add_(2), tracing_mode=mode)(Tagged(torch.ones(3, device=device)))(x)
        is x
    )
    torch.testing.assert_close(x.elem, torch.full((3,), 2.0, device=device))


def test_a_subclass_weight_that_the_function_closes_over(mode, device):
    weight = Scaled(torch.randn(3, 3, device=device), torch.tensor(0.5, device=device))
    assert operators(
        assert_replays(lambda x: x @ weight, torch.ones(2, 3, device=device), tracing_mode=mode)
    ) == [
        "mul",
        "mm",
    ]


def test_forward_and_backward_through_a_subclass(mode, device):
    def function(x):
        wrapper = Tagged(x).requires_grad_()
        return torch.autograd.grad(wrapper.sin().square().sum(), wrapper)[0].elem

    assert_replays(function, torch.ones(3, device=device), tracing_mode=mode)


def test_a_subclass_under_another_mode(mode, device):
    class Negating(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return -op(*args, **kwargs or {})

    def function(x):
        with Negating():
            return Cosine(x) * 2

    assert operators(assert_replays(function, torch.ones(3, device=device), tracing_mode=mode)) == [
        "cos",
        "mul",
        "neg",
    ]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        (Tagged(torch.ones(3), "other"), "metadata"),
        (Tagged(torch.ones(4)), "shape"),
        (Tagged(Tagged(torch.ones(3))), r"`x\.elem` had type Tensor"),
        (torch.ones(3), "had type Tagged"),
    ],
)
def test_another_kind_of_argument_is_refused(argument, message):
    with pytest.raises(TraceError, match=message):
        make_fx(lambda x: x + 1)(Tagged(torch.ones(3)))(argument)


def test_what_a_replay_would_not_do_to_a_subclass_is_refused(mode):
    with pytest.raises(TraceError, match="changed the fields or the shape of `x`"):
        make_fx(lambda x: x.t_(), tracing_mode=mode)(Tagged(torch.ones(2, 3)))
    weight = Scaled(torch.ones(3), torch.ones(()), requires_grad=True)
    result = make_fx(lambda x: x * 2, tracing_mode=mode)(weight)(weight)
    with pytest.raises(TraceError, match="cannot be differentiated"):
        result.sum().backward()
    with pytest.raises(TraceError, match=r"sets the `\.grad` of a Scaled"):
        make_fx(lambda x: (x * weight).sum().backward(), tracing_mode=mode)(torch.ones(3))


def test_backward_gives_a_subclass_argument_its_gradient(mode, device):
    module = make_fx(lambda x: x.sin().sum().backward(), tracing_mode=mode)(
        Tagged(torch.ones(3, device=device), requires_grad=True)
    )
    x = Tagged(torch.randn(3, device=device), requires_grad=True)
    module(x)
    torch.testing.assert_close(x.grad.elem, x.elem.cos())


@pytest.mark.parametrize("read", [lambda x: x.sum().item(), lambda x: x.tolist()[0], float])
def test_a_read_through_a_subclass_is_refused(read, device):
    with pytest.raises(TraceError, match="Python value"):
        make_fx(lambda x: x * read(Tagged(x)))(torch.ones(1, device=device))
