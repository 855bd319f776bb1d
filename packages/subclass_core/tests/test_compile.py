"""Wrappers under torch.compile."""

import subprocess
import sys

import pytest
import torch
from wrappers import Tagged, assert_same, nested, plain, quantized

from subclass_core import SubclassError, release_of, skip_dynamo


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("wrap", [Tagged, nested])
def test_a_compiled_function_gives_the_plain_values_and_gradients(wrap, device):
    def function(x):
        return (x @ x.t()).sin()[1:]

    x = torch.randn(3, 4, requires_grad=True, device=device)
    wrapper = wrap(x.detach().clone()).requires_grad_()
    result = torch.compile(function, backend="aot_eager", fullgraph=True)(wrapper)
    assert_same(result, function(x))
    result.backward(wrap(torch.ones(2, 3, device=device)))
    function(x).sum().backward()
    assert_same(wrapper.grad, x.grad)


@pytest.mark.exhaustive
@pytest.mark.real_gpu("Triton, which Inductor needs")
def test_inductor_takes_builds_and_writes_to_wrappers(device):
    def function(x, weight, total):
        y = (x * weight).sin()
        total[1:].add_(y.detach()[1:])
        return y[:, 1:] * torch.tensor(2.0), Tagged(weight.cos())

    weight, values, outcomes = quantized(device), torch.randn(2, 3, device=device), []
    compiled = torch.compile(function, fullgraph=True)
    for run, wrap in ((compiled, Tagged), (function, torch.clone)):
        x, total = wrap(values.clone()).requires_grad_(), wrap(torch.ones_like(values))
        result, built = run(x, weight if run is compiled else weight.unwrap(), total)
        result.backward(wrap(torch.ones(2, 2, device=device)))
        outcomes.append(plain([result, built, total, x.grad]))
    torch.testing.assert_close(*outcomes)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo reads it of every input.
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("wrap", [Tagged, nested])
def test_inductor_differentiates_a_write_to_an_input(wrap, dynamic):
    def function(x, y):
        return x.mul_(2).add_(y.sin()).sum(0)

    values, outcomes = torch.randn(2, 5, 4), []
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic)
    for run, make in ((compiled, wrap), (function, torch.clone)):
        x, y = (make(value.clone()).requires_grad_() for value in values)
        written = x * 1
        result = run(written, y)
        (result.sum() + written.sin().sum()).backward()
        outcomes.append(plain([result, written, y, x.grad, y.grad]))
    torch.testing.assert_close(*outcomes)


@pytest.mark.parametrize("wrap", [torch.clone, Tagged, nested])
def test_a_write_to_what_a_compiled_backward_pass_needs_is_refused(wrap):
    x, y = wrap(torch.randn(3)), wrap(torch.randn(3)).requires_grad_()
    result = torch.compile(torch.mul, backend="aot_eager", fullgraph=True)(x, y)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward(wrap(torch.ones(3)))


@pytest.mark.parametrize("wrap", [torch.clone, Tagged, nested])
@pytest.mark.parametrize(
    ("saved", "written"),
    [
        (lambda x: x, lambda x: x[1:]),
        (lambda x: x, lambda x: x.t().unbind()[0]),
        (lambda x: x, torch.Tensor.detach),
        (lambda x: x[1:], lambda x: x),
        (lambda x: x[1:], lambda x: x[:, 0]),
    ],
    ids=["a view", "a view of one", "a detached alias", "the base", "a sibling"],
)
def test_so_is_a_write_through_an_alias(wrap, saved, written):
    x, y = wrap(torch.randn(3, 2)), wrap(torch.randn(2)).requires_grad_()
    result = torch.compile(torch.mul, backend="aot_eager", fullgraph=True)(saved(x), y)
    written(x).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward(wrap(torch.ones(result.shape)))


@pytest.mark.parametrize("wrap", [torch.clone, Tagged, nested])
def test_a_write_through_data_stays_outside_autograd(wrap):
    x, y = wrap(torch.ones(3)), wrap(torch.randn(3)).requires_grad_()
    result = torch.compile(torch.mul, backend="aot_eager", fullgraph=True)(x, y)
    x.data.add_(1)
    result.backward(wrap(torch.ones(3)))
    assert_same(y.grad, torch.full((3,), 2.0))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("tracked", [False, True])
def test_a_new_leaf_gets_its_gradient(backend, tracked):
    def make(x):
        return Tagged(x, requires_grad=True), x * 2

    def use(x):
        leaf = Tagged(x + 1, requires_grad=True)
        return leaf, leaf * 2

    x = torch.ones(3, requires_grad=tracked)
    for _ in range(2):
        leaf, _ = torch.compile(make, backend=backend, fullgraph=True)(x)
        (leaf * 3).sum().backward()
        assert_same(leaf.grad, torch.full((3,), 3.0))
        assert x.grad is None
    if backend == "aot_eager":
        with pytest.raises(SubclassError, match="would not get its gradient"):
            torch.compile(use, backend=backend, fullgraph=True)(x)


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


def test_metadata_and_sizes_reach_compiled_code(device):
    def function(x):
        return Tagged(x.elem.sin(), tag=x.tag + "!") * x.shape[0]

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows, tag in [(3, "a"), (5, "a"), (5, "b")]:
        x = torch.randn(rows, 2, device=device)
        result = compiled(Tagged(x, tag))
        assert result.tag == tag + "!"
        assert_same(result, x.sin() * rows)


def test_compiled_code_writes_through_a_view(device):
    x = torch.randn(3, 2, device=device)
    wrapper = Tagged(x.clone())
    torch.compile(lambda x: x[1:].mul_(2) + 1, backend="aot_eager", fullgraph=True)(wrapper)
    x[1:] *= 2
    assert_same(wrapper, x)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_module_reads_and_builds_wrappers(strict, device):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(Tagged(torch.randn(2, 3, device=device)))

        def forward(self, x):
            return (Tagged(x, tag="input") @ self.weight).elem + self.weight.elem[0]

    model, x = Model(), torch.randn(4, 2, device=device)
    exported = torch.export.export(model, (torch.randn(4, 2, device=device),), strict=strict)
    assert_same(exported.module()(x), model(x))


def test_an_exported_module_takes_a_wrapper(device):
    exported = torch.export.export(torch.nn.Tanh(), (Tagged(torch.randn(3, device=device)),))
    x = torch.randn(3, device=device)
    assert_same(exported.module()(Tagged(x)), x.tanh())


def test_a_compiled_constructor_stops_gradients_as_in_eager_code(device):
    def function(x):
        return Tagged(x * 2).sin(), x.cos()

    x = torch.randn(3, requires_grad=True, device=device)
    results = torch.compile(function, backend="aot_eager", fullgraph=True)(x)
    assert [result.requires_grad for result in results] == [False, True]
    assert_same(results[0], function(x)[0].elem)
    assert_same(torch.autograd.grad(results[1].sum(), x)[0], -x.sin())


def test_a_release_needs_the_name_of_an_imported_package():
    assert release_of("subclass_core").startswith("subclass_core ")
    with pytest.raises(KeyError, match="'shardwise-subclass-core' has not been imported"):
        release_of("shardwise-subclass-core")
