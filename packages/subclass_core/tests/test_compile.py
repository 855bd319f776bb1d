"""Wrappers under torch.compile."""

import subprocess
import sys

import pytest
import torch
from wrappers import Tagged, assert_same, nested

from subclass_core import SubclassError, skip_dynamo


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("wrap", [Tagged, nested])
def test_a_compiled_function_gives_the_plain_values_and_gradients(wrap):
    def function(x):
        return (x @ x.t()).sin()[1:]

    x = torch.randn(3, 4, requires_grad=True)
    wrapper = wrap(x.detach().clone()).requires_grad_()
    result = torch.compile(function, backend="aot_eager", fullgraph=True)(wrapper)
    assert_same(result, function(x))
    result.backward(wrap(torch.ones(2, 3)))
    function(x).sum().backward()
    assert_same(wrapper.grad, x.grad)


def graphs_compiled_under(function):
    """How many graphs Dynamo makes of the callees of a function that it does not trace."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    untraced = torch.compiler.disable(function, recursive=False)
    x = torch.randn(3)
    assert_same(torch.compile(lambda x: untraced(x), backend=backend)(x), x.cos() * 2)
    return len(graphs)


def test_dynamo_compiles_no_entry_point():
    assert graphs_compiled_under(lambda x: Tagged(x).cos() * 2) == 0


@pytest.mark.parametrize(("decorate", "graphs"), [(lambda fn: fn, 1), (skip_dynamo, 0)])
def test_skip_dynamo_keeps_a_frame_from_the_compiler(decorate, graphs):
    @decorate
    def callee(x):
        return x.cos() * 2

    assert graphs_compiled_under(lambda x: callee(x)) == graphs


def test_skip_dynamo_refuses_a_built_in():
    with pytest.raises(SubclassError, match="needs a Python function"):
        skip_dynamo(torch.add)


def test_eager_use_does_not_import_dynamo():
    code = (
        "import sys, torch, subclass_core\n"
        "class Tagged(subclass_core.WrapperTensor, fallback='rewrap'):\n"
        "    elem: torch.Tensor\n"
        "(Tagged(torch.ones(2, 2)).t_() + 1)[0].clone()\n"
        "print('torch._dynamo' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert result.stdout.strip() == b"False"


def test_metadata_and_sizes_reach_compiled_code():
    def function(x):
        return Tagged(x.elem.sin(), tag=x.tag + "!") * x.shape[0]

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows, tag in [(3, "a"), (5, "a"), (5, "b")]:
        x = torch.randn(rows, 2)
        result = compiled(Tagged(x, tag))
        assert result.tag == tag + "!"
        assert_same(result, x.sin() * rows)


def test_compiled_code_writes_through_a_view():
    x = torch.randn(3, 2)
    wrapper = Tagged(x.clone())
    torch.compile(lambda x: x[1:].mul_(2) + 1, backend="aot_eager", fullgraph=True)(wrapper)
    x[1:] *= 2
    assert_same(wrapper, x)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_module_reads_and_builds_wrappers(strict):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(Tagged(torch.randn(2, 3)))

        def forward(self, x):
            return (Tagged(x, tag="input") @ self.weight).elem + self.weight.elem[0]

    model, x = Model(), torch.randn(4, 2)
    exported = torch.export.export(model, (torch.randn(4, 2),), strict=strict)
    assert_same(exported.module()(x), model(x))


def test_an_exported_module_takes_a_wrapper():
    exported = torch.export.export(torch.nn.Tanh(), (Tagged(torch.randn(3)),))
    x = torch.randn(3)
    assert_same(exported.module()(Tagged(x)), x.tanh())


def test_a_compiled_constructor_stops_gradients_as_in_eager_code():
    def function(x):
        return Tagged(x * 2).sin(), x.cos()

    x = torch.randn(3, requires_grad=True)
    results = torch.compile(function, backend="aot_eager", fullgraph=True)(x)
    assert [result.requires_grad for result in results] == [False, True]
    assert_same(results[0], function(x)[0].elem)
    assert_same(torch.autograd.grad(results[1].sum(), x)[0], -x.sin())
