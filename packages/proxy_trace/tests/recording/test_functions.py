"""Ordinary functions replay to what they compute eagerly."""

import contextlib
import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from replay import assert_replays, operators
from torch import nn
from torch.nn import functional

from proxy_trace import TraceError, make_fx

aten = torch.ops.aten


def write_through_a_view(x):
    x[1:3].t()[0] = x[0, :2]
    return x + 1


def in_inference_mode(x):
    with torch.inference_mode():
        return functional.linear(x, x).reshape(-1)


def under_autocast(x):
    with torch.autocast(x.device.type):
        return (x @ x.T).softmax(0)


FUNCTIONS = {
    "identity": lambda x: x,
    "arithmetic": lambda x: 2 * x - x.cos() / 3,
    "several results": lambda x: x.max(1).values + x.sort(0)[0].sum(1),
    "lists": lambda x: torch.cat(x.split([1, 3])[::-1]),
    "factories": lambda x: x + torch.arange(6, device=x.device) + torch.ones_like(x),
    "a literal that is written to": lambda x: torch.tensor([1.0, 2.0], device=x.device).add_(
        x[0, :2]
    ),
    "indexing": lambda x: x[[0, 2], 1:] + x[x.argmax(0)[:2], 1:],
    "a number that no input affects": lambda x: x[: torch.arange(3).sum().item()],
    "random": lambda x: functional.dropout(x) + torch.randn(6, device=x.device),
    "random on the CPU": lambda x: x + torch.randn(6).to(x.device),
    "CPU scalar": lambda x: torch.tensor(2.0) * x + x.sum().cpu(),
    "to the CPU": lambda x: x.cpu() + torch.ones(6),
    "write": lambda x: x.mul_(2).sum(),
    "out": lambda x: torch.add(x, 1, out=torch.empty(0, device=x.device)),
    "change of shape": lambda x: x.t_() + 1,
    "write through a view": write_through_a_view,
    "foreach": lambda x: torch._foreach_add_([x, x * 2], 1)[1],
    "parameter made inside": lambda x: nn.Parameter(x * 2).detach() + 1,
    "complex": lambda x: torch.complex(x, x + 1).conj().imag * 2,
    "containers": lambda x: {"a": [x + 1, (x * 2,)], "b": 3},
    "attention": lambda x: functional.scaled_dot_product_attention(*[x[None, None]] * 3),
    "rms norm": lambda x: functional.rms_norm(x, [6], x[0]),
    "inference mode": in_inference_mode,
    "autocast": under_autocast,
    "vmap": torch.func.vmap(lambda row: row @ row),
    "grad": torch.func.grad(lambda x: x.sin().square().sum()),
    "jvp": lambda x: torch.func.jvp(torch.sin, (x,), (x * 2,)),
}


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")  # PyTorch's jvp calls it.
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_replay_equals_the_function(name, mode, pre_dispatch, device):
    assert_replays(
        FUNCTIONS[name],
        torch.randn(4, 6, device=device),
        tracing_mode=mode,
        pre_dispatch=pre_dispatch,
    )


STEPS = [
    lambda x, y: x * y,
    lambda x, y: x.t(),
    lambda x, y: x.detach(),
    lambda x, y: x.contiguous(),
    lambda x, y: x.add_(y.clone()),
    lambda x, y: x[1:].neg_().sum() + y,
    lambda x, y: torch.zeros(3, 3).copy_(x),
    lambda x, y: x.unbind()[1].zero_() + y,
]
INDEX = st.integers(0, 9)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(STEPS), INDEX, INDEX), max_size=8))
def test_any_sequence_of_views_and_writes(program):
    def function(*arguments):
        values = list(arguments)
        for step, first, second in program:
            values.append(step(values[first % len(values)], values[second % len(values)]))
        return values

    assert_replays(function, torch.ones(3, 3), torch.ones(3, 3))


def test_the_graph_holds_operators_with_their_metadata(device):
    module = make_fx(lambda x: x.t().double()[1:], record_stack_traces=True)(
        torch.ones(2, 3, device=device)
    )
    assert isinstance(module, torch.fx.GraphModule)
    assert operators(module) == ["t", "_to_copy", "slice"]
    last = list(module.graph.nodes)[-2]
    value, expected = last.meta["val"], torch.ones(2, 3, device=device).t().double()[1:]
    assert (value.shape, value.dtype, value.device) == ((2, 2), expected.dtype, expected.device)
    assert (value.stride(), value.storage_offset()) == (expected.stride(), 1)
    assert "x.t().double()" in last.meta["stack_trace"]


def test_a_generator_of_the_device_is_used_by_each_replay(mode, device):
    def function(x):
        return x + torch.rand(3, generator=generator, device=device)

    generator, x = torch.Generator(device), torch.ones(3, device=device)
    module, outcomes = make_fx(function, tracing_mode=mode)(x), []
    for run in (module, function):
        generator.manual_seed(1)
        outcomes.append([run(x), run(x)])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_copies_that_the_function_could_wait_for_are_recorded_as_blocking(
    mode, device, pre_dispatch
):
    def function(x):
        moved = x.to(other, non_blocking=True)
        return moved, torch.empty(3, device=other).copy_(x, non_blocking=True)

    other = "meta" if device == "cpu" else "cpu"
    options = {"tracing_mode": mode, "pre_dispatch": pre_dispatch}
    module = make_fx(function, **options)(torch.ones(3, device=device))
    assert {"copy_", "to" if pre_dispatch else "_to_copy"} <= set(operators(module))
    for node in module.graph.nodes:
        assert not node.kwargs.get("non_blocking")
        assert not any(arg is True for arg in node.args)


@pytest.mark.real_gpu("cuDNN")
def test_a_recurrent_layer_is_right_or_refused(device):
    def function(x):
        return layer(x)[0]

    layer, x = nn.LSTM(3, 4, device=device), torch.randn(5, 2, 3, device=device)
    with contextlib.suppress(TraceError):  # cuDNN's weights are found through their storage.
        assert_replays(function, x)
    with torch.backends.cudnn.flags(enabled=False):
        assert_replays(function, x)


def test_the_graph_suits_the_interpreter_and_passes():
    module = make_fx(lambda x, y: (x.exp(), x + y)[1])(torch.ones(2), torch.ones(2))
    module.graph.eliminate_dead_code()
    module.recompile()
    assert operators(module) == ["add"]
    x, y = torch.randn(2, 2)
    torch.testing.assert_close(torch.fx.Interpreter(module).run(x, y), x + y)
    torch.testing.assert_close(module(x, y), x + y)


def test_a_module_keeps_its_live_weights_and_buffers(device):
    model = nn.Sequential(
        nn.Conv1d(2, 3, 2, device=device), nn.BatchNorm1d(3, device=device), nn.ReLU()
    )
    module = make_fx(model)(torch.randn(4, 2, 5, device=device))
    with torch.no_grad():
        model[0].weight.mul_(2)
    reference, x = copy.deepcopy(model), torch.randn(4, 2, 5, device=device)
    torch.testing.assert_close(module(x), reference(x))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.filterwarnings("ignore:.*LeafSpec")  # PyTorch warns as it unpickles its own class.
@pytest.mark.parametrize(
    "copier", [copy.copy, copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))]
)
def test_a_copy_runs_and_checks_like_the_original(copier, device):
    def function(x, scale):
        return {"y": x[x > 0] * scale + torch.tensor([1.0, 2.0], device=device)}

    module = copier(make_fx(function)(torch.ones(2, device=device), scale=2))
    x = torch.rand(2, device=device) + 1
    torch.testing.assert_close(module(x, scale=2), function(x, 2))
    for arguments in [(x, 3), (-x, 2)]:
        with pytest.raises(TraceError):
            module(*arguments)


def test_a_graph_can_be_traced_again(mode):
    module = make_fx(FUNCTIONS["arithmetic"], tracing_mode=mode)(torch.ones(2))
    assert operators(assert_replays(module, torch.ones(2), tracing_mode=mode)) == operators(module)


def test_a_trace_inside_a_trace_is_refused():
    with pytest.raises(TraceError, match="inside another trace"):
        make_fx(lambda x: make_fx(torch.sin)(x)(x))(torch.ones(2))


def test_decompositions_are_traced_in_place_of_their_operators(mode, device):
    table = {
        aten.silu.default: lambda x: x * x.sigmoid(),
        aten.sigmoid.default: lambda x: 1 / (1 + (-x).exp()),
        aten.cos.default: lambda x: NotImplemented,
        aten.abs.default: lambda x: x.neg().abs(),
    }
    module = assert_replays(
        lambda x: functional.silu(x).cos().abs(),
        torch.ones(3, device=device),
        decomposition_table=table,
        tracing_mode=mode,
    )
    assert not {"silu", "sigmoid"} & set(operators(module))
    assert operators(module)[-3:] == ["cos", "neg", "abs"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"f": 3}, "needs a function"),
        ({"tracing_mode": "quick"}, "Pass 'real'"),
        ({"proxy_module_inputs": True}, "not supported"),
        ({"decomposition_table": {aten.add: torch.sub}}, "one of its overloads"),
    ],
)
def test_a_bad_option_is_explained(options, message):
    with pytest.raises(TraceError, match=message):
        make_fx(**{"f": torch.sin, **options})
