"""Backward passes inside a trace, and differentiating a replay."""

import copy

import pytest
import torch
from replay import assert_replays
from torch import nn
from torch.utils.checkpoint import checkpoint

from proxy_trace import TraceError, make_fx


def leaf(device):
    return torch.randn(3, requires_grad=True, device=device)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


def with_no_grad(x):
    with torch.no_grad():
        scale = x.exp()
    return x * scale


def with_untracked_write(x):
    y = x + 1
    with torch.no_grad():
        y.mul_(x)
    return y * x


def with_untracked_view(x):
    with torch.no_grad():
        first = x[0]
    return x * first


def with_hook(x):
    y = x * 2
    y.register_hook(torch.neg)
    return y


DIFFERENTIABLE = [
    lambda x: x.sin() * x,
    lambda x: x * x.detach(),
    lambda x: x * x.data,
    lambda x: x.exp().clone().relu_() * x,
    with_no_grad,
    with_untracked_write,
    with_untracked_view,
    lambda x: checkpoint(lambda y: y.sin().exp(), x, use_reentrant=False),
]
CUSTOM = [Reversed.apply, with_hook]


@pytest.mark.parametrize("example_requires_grad", [True, False])
@pytest.mark.parametrize("function", DIFFERENTIABLE)
def test_a_replay_has_the_gradient_of_the_function(function, example_requires_grad, device):
    module = make_fx(function)(leaf(device).requires_grad_(example_requires_grad))
    x = leaf(device)
    actual, expected = (torch.autograd.grad(run(x).sum(), x) for run in (module, function))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("function", DIFFERENTIABLE + CUSTOM)
def test_forward_and_backward_in_one_graph(function, mode, device):
    assert_replays(
        lambda x: torch.autograd.grad(function(x).square().sum(), x),
        leaf(device),
        tracing_mode=mode,
    )


@pytest.mark.parametrize("function", CUSTOM)
def test_a_gradient_that_the_graph_lost_is_refused(function, mode, device):
    x = leaf(device)
    result = make_fx(function, tracing_mode=mode)(leaf(device))(x)
    torch.testing.assert_close(result, function(x))
    with pytest.raises(TraceError, match="cannot be differentiated"):
        result.sum().backward()


def test_a_trace_made_with_gradients_off_does_not_drop_them_silently(device):
    with torch.no_grad():
        module = make_fx(with_no_grad)(leaf(device))
    x = leaf(device)
    with pytest.raises(TraceError, match="cannot be differentiated"):
        (module(x) + x).sum().backward()
    assert not module(x.detach()).requires_grad


def test_a_write_whose_gradient_the_graph_lost_is_refused(mode, device):
    module = make_fx(lambda x: x.mul_(Reversed.apply(x)), tracing_mode=mode)(leaf(device) + 1)
    with pytest.raises(TraceError, match="cannot extend that history"):
        module(leaf(device) + 1)


def test_forward_and_backward_of_a_transformer_layer(mode, device):
    model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True, device=device)

    def step(weights, x):
        loss = torch.func.functional_call(model, weights, x).square().mean()
        return loss, torch.autograd.grad(loss, list(weights.values()))

    assert_replays(
        step, dict(model.named_parameters()), torch.randn(2, 3, 8, device=device), tracing_mode=mode
    )


def test_an_optimizer_step_reads_the_gradients_of_the_call(mode, device):
    def step(weight):
        torch.optim.SGD([weight], lr=0.1).step()

    example, weight = leaf(device), leaf(device)
    example.grad, weight.grad = torch.randn(2, 3, device=device)
    expected = weight.detach() - 0.1 * weight.grad
    make_fx(step, tracing_mode=mode)(example)(weight)
    torch.testing.assert_close(weight, expected)


def test_backward_adds_to_the_gradient_that_an_argument_has(mode, device):
    example, x = leaf(device), leaf(device)
    example.grad, x.grad = torch.ones(3, device=device), torch.ones(3, device=device)
    make_fx(lambda x: x.square().sum().backward(), tracing_mode=mode)(example)(x)
    torch.testing.assert_close(x.grad, 1 + 2 * x)


def test_backward_gives_an_argument_its_first_gradient(mode, device):
    module, x = (
        make_fx(lambda x: x.square().sum().backward(), tracing_mode=mode)(leaf(device)),
        leaf(device),
    )
    module(x)
    torch.testing.assert_close(x.grad, 2 * x)
    with pytest.raises(TraceError, match=r"`x\.grad`"):
        module(x)


def test_a_training_step_on_the_weights_that_it_closes_over(device):
    def step_of(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step(x):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()

        return step

    model = nn.Linear(3, 2, device=device)
    step, x = step_of(model), torch.randn(4, 3, device=device)
    too_early = make_fx(step)(x)
    with pytest.raises(TraceError, match="run it once before tracing"):
        too_early(x)
    module = make_fx(step)(x)
    reference = copy.deepcopy(model)
    for x in torch.randn(2, 4, 3, device=device):
        module(x)
        step_of(reference)(x)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    torch.testing.assert_close(model.weight.grad, reference.weight.grad)


def test_backward_reaches_the_weights_that_the_function_closes_over(device):
    def function(x):
        (weight * x).sum().backward()

    weight, x = leaf(device), torch.randn(3, device=device)
    setting, adding = (make_fx(function)(torch.ones(3, device=device)) for _ in range(2))
    adding(x)
    torch.testing.assert_close(weight.grad, 2 + x)
    weight.grad = None
    setting(x)
    torch.testing.assert_close(weight.grad, x)
    with pytest.raises(TraceError, match="was another tensor"):
        adding(x)


def test_a_backward_pass_through_two_devices(mode, device):
    def function(x, weight):
        loss = (x.sin() * weight.exp().to(device)).sum() + (x.cpu() * weight.cos()).sum()
        return torch.autograd.grad(loss, [x, weight])

    assert_replays(function, leaf(device), leaf("cpu"), tracing_mode=mode)


def test_the_backward_pass_has_the_frames_of_its_caller(mode, device):
    def function(x):
        return torch.autograd.grad(x.sin().sum(), x)

    module = make_fx(function, tracing_mode=mode, record_stack_traces=True)(leaf(device))
    (cos,) = module.graph.find_nodes(op="call_function", target=torch.ops.aten.cos.default)
    assert "torch.autograd.grad(x.sin()" in cos.meta["stack_trace"]
    assert torch._C._is_multithreading_enabled()


def test_forward_and_backward_under_autocast(mode, device):
    def function(x):
        with torch.autocast(device):
            loss = nn.functional.rms_norm(model(x).float(), [8]).softmax(1)[:, 0].sum()
        return torch.autograd.grad(loss, [x, *model.parameters()])

    model, x = nn.Linear(8, 8, device=device), torch.randn(4, 8, device=device, requires_grad=True)
    assert_replays(function, x, tracing_mode=mode)
