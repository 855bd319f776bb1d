"""Options that shape the graph, and the tools that take or make one."""

import pytest
import torch
from replay import assert_replays, operators
from subclasses import Cosine
from torch import fx, nn
from torch.fx.passes.dialect.common.cse_pass import CSEPass
from torch.nn import functional

from proxy_trace import DecompositionInterpreter, TraceError, get_isolated_graphmodule, make_fx

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: functional.linear(x, x[0]).relu(), ["select", "linear", "relu"]),
        (lambda x: functional.dropout(x @ x).softmax(0), ["matmul", "dropout", "softmax"]),
        (lambda x: x.chunk(2)[1].square(), ["chunk", "getitem", "getitem", "square"]),
        (lambda x: (Cosine(x) * 2).flatten(), ["cos", "mul", "flatten"]),
    ],
)
def test_pre_dispatch_keeps_composite_operators(function, expected, mode):
    module = assert_replays(function, torch.ones(2, 3, 3), tracing_mode=mode, pre_dispatch=True)
    assert operators(module) == expected


def test_pre_dispatch_keeps_gradients_right(mode, device):
    model = nn.Sequential(
        nn.Linear(3, 3, device=device), nn.Dropout(), nn.LayerNorm(3, device=device)
    )

    def function(x):
        with torch.no_grad():
            scale = x.square()
        return model(x) * scale

    def gradient(run, x):
        torch.manual_seed(1)
        return torch.autograd.grad(run(x).sin().sum(), [x, *model.parameters()])

    x, options = (
        torch.randn(2, 4, 3, device=device).requires_grad_(),
        {"tracing_mode": mode, "pre_dispatch": True},
    )
    module = make_fx(function, **options)(x)
    assert {"linear", "dropout", "layer_norm"} <= set(operators(module))
    torch.testing.assert_close(gradient(module, x), gradient(function, x))
    assert_replays(lambda x: torch.autograd.grad(function(x).sin().sum(), x), x, **options)


def test_pre_dispatch_can_decompose_a_composite_operator():
    options = {"decomposition_table": {aten.square.default: lambda x: x * x}, "pre_dispatch": True}
    assert operators(assert_replays(torch.square, torch.ones(2), **options)) == ["mul"]


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_the_module_stack(mode, pre_dispatch):
    def stack(function):
        options = {"tracing_mode": mode, "pre_dispatch": pre_dispatch, "record_module_stack": True}
        nodes = list(make_fx(function, **options)(torch.ones(3, 2)).graph.nodes)
        return list(nodes[-2].meta["nn_module_stack"].values())

    model = nn.Sequential(nn.ReLU(), nn.Sequential(nn.Linear(2, 2)))
    assert [path for path, _ in stack(model)] == ["", "1", "1.0"]
    assert stack(lambda x: model(x + 1))[-1] == ("Sequential.1.0", "torch.nn.modules.linear.Linear")
    assert stack(lambda x: model(x) + 1) == []


@pytest.mark.parametrize("trace", [fx.symbolic_trace, lambda model: make_fx(model)(torch.ones(3))])
def test_the_decomposition_interpreter(trace):
    model = nn.Sequential(nn.Linear(3, 2), nn.SiLU())
    module, graph = trace(model), fx.Graph()
    table = {aten.silu.default: lambda x: x / (torch.tensor(1.0) + (-x).exp())}
    x, y = torch.randn(2, 3)
    interpreter = DecompositionInterpreter(module, graph, table)
    torch.testing.assert_close(interpreter.run(x), model(x))
    decomposed = fx.GraphModule(module, graph)
    assert "silu" not in operators(decomposed)
    torch.testing.assert_close(decomposed(y), model(y))
    with pytest.raises(TraceError, match="already has nodes"):
        interpreter.run(x)


@pytest.mark.parametrize("inner_mode", ["real", "fake", "symbolic"])
def test_an_isolated_trace_inside_another(mode, inner_mode, device):
    graphs = []

    def inner(x, *, shift):
        return x.add_(shift).view(x.shape[0] * 2).sin()

    def outer(x):
        y = x.cos()
        graphs.append(get_isolated_graphmodule(inner, (y,), {"shift": 1}, inner_mode))
        return graphs[-1](y, shift=1) * 2

    module = make_fx(outer, tracing_mode=mode)(torch.ones(3, 2, device=device))
    assert operators(module).count("add_") == operators(graphs[0]).count("add_") == 1
    assert "cos" not in operators(graphs[0])
    x = torch.randn(5 if mode == "symbolic" else 3, 2, device=device)
    for run in (module, outer):
        torch.testing.assert_close(run(x), inner(x.cos(), shift=1) * 2)


def test_an_isolated_trace_inside_a_subclass(mode):
    graphs = []

    class Inspecting(Cosine):
        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            graphs.append(get_isolated_graphmodule(op, (args[0].inner,), kwargs))
            return op(args[0].inner)

    module = assert_replays(lambda x: Inspecting(x).exp(), torch.ones(3), tracing_mode=mode)
    assert operators(module) == operators(graphs[0]) == ["exp"]


def test_an_fx_pass_accepts_the_graph(mode):
    module = make_fx(lambda x: x.sin() + x.sin(), tracing_mode=mode)(torch.ones(3))
    merged, x = CSEPass()(module).graph_module, torch.randn(3)
    assert operators(merged) == ["sin", "add"]
    torch.testing.assert_close(merged(x), 2 * x.sin())


@pytest.mark.real_gpu("Triton, which Inductor needs")
def test_inductor_accepts_the_graph(mode, device):
    from torch import _inductor

    def function(x, y):
        return (x @ y).view(x.shape[0] * 2) @ y.new_ones(6).neg_(), x.t()

    x, y = torch.randn(3, 4, device=device), torch.randn(4, 2, device=device)
    module = make_fx(function, tracing_mode=mode)(
        torch.ones(3, 4, device=device), torch.ones(4, 2, device=device)
    )
    torch.testing.assert_close(tuple(_inductor.compile(module, [x, y])(x, y)), function(x, y))
