"""Traces without data: fake tensors, symbolic sizes, and numbers that depend on data."""

import copy
import pickle

import pytest
import torch
from replay import assert_replays, operators
from subclasses import Cosine, Scaled, Tagged
from torch import nn
from torch._subclasses import FakeTensor, FakeTensorMode

from proxy_trace import TraceError, make_fx

without_data = pytest.mark.parametrize("mode", ["fake", "symbolic"])


def symbolic(function, *examples):
    return make_fx(function, tracing_mode="symbolic")(*examples)


@without_data
def test_a_trace_leaves_real_weights_as_they_were(mode, device):
    def step(x):
        model(x).sin().sum().backward()

    model = nn.Sequential(nn.Linear(3, 2, device=device), nn.BatchNorm1d(2, device=device))
    reference = copy.deepcopy(model)
    module = make_fx(step, tracing_mode=mode)(torch.randn(4, 3, device=device))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert all(weight.grad is None for weight in model.parameters())
    x = torch.randn(4 if mode == "fake" else 7, 3, device=device)
    module(x)
    reference(x).sin().sum().backward()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    torch.testing.assert_close(model[0].weight.grad, reference[0].weight.grad)


@without_data
def test_a_trace_needs_no_memory(mode, device):
    module = make_fx(lambda x: x.repeat(2**24, 2**24).sum(), tracing_mode=mode)(
        torch.ones(2, 2, device=device)
    )
    repeat = module.graph.find_nodes(op="call_function", target=torch.ops.aten.repeat.default)[0]
    assert repeat.meta["val"].numel() == 2**50


def test_fake_examples_lend_their_mode(mode):
    with FakeTensorMode():
        model, x = nn.Linear(3, 2), torch.ones(4, 3)
    module = make_fx(model, tracing_mode=mode)(x)
    value = list(module.graph.nodes)[-2].meta["val"]
    assert isinstance(value, FakeTensor)
    assert value.shape == (4, 2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.view(-1) / x.shape[0],
        lambda x: x.new_ones(x.shape[0] * 2 + 1, x.shape[1] // 2),
        lambda x: x * x.shape[1] ** -0.5,
        lambda x: x * (x.shape[0] / x.shape[1]),
        lambda x: x[: x.shape[0] // 2] + torch.arange(x.shape[1], device=x.device),
        lambda x: torch.cat([x, x]).reshape(2, -1),
        lambda x: x.t_().new_zeros(x.shape[0]),
        lambda x: (x.numel(), x.shape[0] % 3, x.shape[0] > 4, max(x.shape)),
        lambda x: torch.func.grad(lambda y: y.mean(0).square().sum())(x),
        lambda x: Cosine(x) * 2,
        lambda x: Tagged(x).flatten().elem,
    ],
)
def test_a_symbolic_trace_holds_for_other_sizes(function, device):
    module, x = (
        symbolic(function, torch.ones(4, 6, device=device)),
        torch.randn(5, 8, device=device),
    )
    torch.testing.assert_close(module(x.clone()), function(x.clone()))


def test_equal_example_sizes_are_not_tied_and_strides_may_have_gaps():
    x = torch.randn(3, 9)[:, :5]
    module = symbolic(lambda x: x.sum(0), torch.ones(4, 6)[:, :4])
    torch.testing.assert_close(module(x), x.sum(0))


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (lambda x: x + 1 if x.shape[0] > 3 else x, torch.ones(3, 6), r"`x.size\(0\)` is 3"),
        (lambda x: x * len(x), torch.ones(5, 6), r"`x.size\(0\)` is 5"),
        (lambda x: x * float(x.shape[0]), torch.ones(5, 6), "is 5"),
        (lambda x: x * torch.tensor(x.shape[0]), torch.ones(5, 6), "is 5"),
        (lambda x: sum(x), torch.ones(5, 6), "is 5"),
        (lambda x: x @ torch.ones(6, 2), torch.ones(4, 5), r"`x.size\(1\)` is 5"),
        (lambda x: x.squeeze(), torch.ones(1, 6), ">= 2"),
        (lambda x: x.reshape(-1), torch.ones(6, 4).t(), "strides"),
        (torch.sin, torch.ones(4), "rank"),
        (torch.sin, torch.ones(4, 6).double(), "dtype"),
    ],
)
def test_a_call_that_breaks_a_guard_is_refused(function, argument, message):
    with pytest.raises(TraceError, match=message):
        symbolic(function, torch.ones(4, 6))(argument)


@pytest.mark.filterwarnings("ignore:.*LeafSpec")  # PyTorch warns as it unpickles its own class.
def test_guards_survive_pickling_and_can_be_turned_off():
    module = symbolic(lambda x, y: (x + y).view(-1), *torch.ones(2, 3, 2))
    module, x = pickle.loads(pickle.dumps(module)), torch.randn(5, 2)
    torch.testing.assert_close(module(x, x), 2 * x.flatten())
    with pytest.raises(TraceError):
        module(x, x[:1])
    module.check_inputs = False
    torch.testing.assert_close(module(x, x[:1]), (x + x[:1]).flatten())


@pytest.mark.parametrize("wrap", [Tagged, Cosine, lambda x: Tagged(Scaled(x, x.sum()))])
def test_subclasses_go_in_and_out_at_other_sizes(wrap, device):
    def function(x):
        return Tagged((x * 2).t())

    x = wrap(torch.randn(5, 3, device=device))
    result, expected = symbolic(function, wrap(torch.ones(2, 4, device=device)))(x), function(x)
    assert (result.shape, result.stride()) == (expected.shape, expected.stride())
    while isinstance(expected, Tagged):
        result, expected = result.elem, expected.elem
    torch.testing.assert_close(result, expected)


def select_after_a_write(x):
    mask = x > 0
    before = x[mask]
    mask[:4] = True
    return x.new_ones(before.shape[0]), x.new_ones(x[mask].shape[0])


@without_data
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 0].sum() / x[x > 0].shape[0],
        lambda x: x.new_ones(x.nonzero().shape[0] + 1),
        lambda x: x * x.sum().item(),
        lambda x: x * x.tolist()[0],
        lambda x: x.new_ones((x > 0).sum().item()),
        lambda x: (x.argmax().item(), (x[0] > 0).item()),
        lambda x: Tagged(x[x > 0]).sin().elem,
        select_after_a_write,
    ],
)
def test_numbers_that_depend_on_data_are_computed_in_the_graph(function, mode, device):
    assert_replays(function, torch.ones(8, device=device), tracing_mode=mode)


@without_data
def test_an_assumption_about_such_a_number_is_checked(mode, device):
    def function(x):
        positive = x[x > 0]
        torch._check(positive.shape[0] == 2)
        return positive.sum() / len(positive)

    module = make_fx(function, tracing_mode=mode)(torch.ones(3, device=device))
    assert module(torch.tensor([-1.0, 2, 4], device=device)) == 3
    with pytest.raises(TraceError, match="depends on data"):
        module(torch.ones(3, device=device))


@without_data
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1 if x.sum() > 0 else x,
        lambda x: x * len(x[x > 0]),
        lambda x: x * float(x[0]),
        lambda x: x * torch.equal(x, x.abs()),
    ],
)
def test_a_branch_on_data_is_refused_and_leaves_no_mode(function, mode):
    with pytest.raises(TraceError, match=r"test_modes\.py:\d+ \(lambda x"):
        make_fx(function, tracing_mode=mode)(torch.ones(3))
    assert torch._C._len_torch_dispatch_stack() == torch._C._len_torch_function_stack() == 0
    assert operators(make_fx(torch.sin)(torch.ones(1))) == ["sin"]


def test_symbolic_sizes_among_the_results():
    result = symbolic(lambda x: x.shape, torch.ones(4, 1, 6))(torch.ones(2, 1, 3))
    assert (type(result), result) == (torch.Size, (2, 1, 3))
    with pytest.raises(TraceError, match="holds symbolic numbers"):
        symbolic(lambda x: slice(x.shape[0]), torch.ones(4))
    with pytest.raises(TraceError, match="metadata holds a symbolic size"):
        symbolic(lambda x: Tagged(x, slice(x.shape[0])), torch.ones(4))


def test_the_cache_of_autocast_neither_enters_nor_leaves_a_trace(mode, device):
    model, x = nn.Linear(3, 2, device=device), torch.randn(4, 3, device=device)
    with torch.autocast(device):
        expected = model(x)
        module = make_fx(model, tracing_mode=mode)(x)
        torch.testing.assert_close(model(x), expected)
    nn.init.normal_(model.weight)
    with torch.autocast(device):
        expected = model(x)
    torch.testing.assert_close(module(x), expected)


@without_data
@pytest.mark.parametrize("foreach", [False, True])
def test_an_adam_step_counts_in_the_graph(mode, foreach, device):
    def step_of(model):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1, foreach=foreach)

        def step(x):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()

        step(torch.ones(4, 3, device=device))
        return step

    model = nn.Linear(3, 2, device=device)
    reference = copy.deepcopy(model)
    module, eager = (
        make_fx(step_of(model), tracing_mode=mode)(torch.ones(4, 3, device=device)),
        step_of(reference),
    )
    for x in torch.randn(3, 4, 3, device=device):
        module(x)
        eager(x)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_a_symbolic_size_as_a_key_is_refused():
    with pytest.raises(TraceError, match=r"used as a key.\s+at .*test_modes"):
        symbolic(lambda x: {x.shape: x}, torch.ones(4))


def test_a_compiler_back_end_traces_with_the_sizes_that_dynamo_passes():
    def backend(graph, examples):
        modules.append(symbolic(graph, *examples))
        return modules[-1]

    modules = []
    compiled = torch.compile(lambda x: x.view(x.shape[0] * 2) + 1, dynamic=True, backend=backend)
    for x in (torch.randn(3, 2), torch.randn(5, 2)):
        torch.testing.assert_close(compiled(x), x.flatten() + 1)
    assert len(modules) == 1
