"""A replay, also of a copy or a stored graph, is refused when a training flag has changed."""

import copy
import gc
import io
import weakref
from pathlib import Path

import pytest
import torch
from stateful import Model, X, assert_agree, pickled, static_sizes
from torch import nn

from proxy_trace import TraceError, make_fx

# PyTorch warns as it unpickles its own class.
pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec")

GLOBAL = nn.Sequential(nn.Dropout())

WAYS = {
    "module": lambda model: model,
    "closure": lambda model: lambda x: model(x),
    "forward": lambda model: model.forward,
    "container": lambda model: lambda x, parts={"a": [model]}: parts["a"][0](x),
    "decorated": torch.no_grad(),
    "graph": lambda model: make_fx(model)(X),
}


@static_sizes
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("way", WAYS)
def test_another_training_flag_is_refused(mode, way, training):
    model = Model().train(training)
    module = make_fx(WAYS[way](model), tracing_mode=mode)(X)
    for part in (model, model.layers[1], model.noise):
        assert_agree(module, model)
        statistics = model.layers[1].running_mean.clone()
        part.train(not training)
        with pytest.raises(TraceError, match=rf"training` was {training} .* now {not training}"):
            module(X)
        assert torch.equal(model.layers[1].running_mean, statistics)
        model.train(training)


def test_modules_behind_a_global_an_argument_and_an_iterator(mode):
    given, hidden = nn.Dropout(), iter([unseen := nn.Dropout()])
    trace = make_fx(lambda x, given: next(hidden)(given(GLOBAL(x))), tracing_mode=mode)
    module = trace(X, given)
    for part in (GLOBAL[0], given, unseen):
        module(X, given)
        part.eval()
        with pytest.raises(TraceError):
            module(X, given)
        part.train()


@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy, pickled])
def test_a_copy_checks_the_flags_too(copier):
    model = Model()
    module = copier(copier(make_fx(model)(X)))
    assert_agree(module, model)
    model.eval()
    with pytest.raises(TraceError, match=r"`Model\.training` was True"):
        module(X)
    model.train()
    with pytest.raises(TraceError, match="traced in training mode"):
        module.eval()(X)
    assert_agree(module.train(), model)


@pytest.mark.parametrize("copier", [copy.deepcopy, pickled])
def test_a_copy_outlives_the_model(copier):
    model = Model().eval()
    module, reference = copier(make_fx(model)(X)), Model().eval()
    reference.load_state_dict(model.state_dict())
    model = weakref.ref(model)
    gc.collect()
    assert model() is None
    assert_agree(pickled(module), reference)


def test_a_graph_that_is_copied_with_its_model_follows_the_copy():
    original = nn.Dropout()
    model, module = copy.deepcopy((original, make_fx(original)(X)))
    original.eval()
    assert_agree(module, model)
    model.eval()
    with pytest.raises(TraceError, match="training"):
        module(X)


def test_eval_on_a_graph_that_no_flag_affects():
    model = nn.Linear(3, 2)
    assert_agree(make_fx(model)(X).eval(), model)


def test_a_graph_that_the_first_release_stored():
    module = torch.load(Path(__file__).parents[1] / "stored" / "0.1.0.pt", weights_only=False)
    torch.save(module, again := io.BytesIO())
    for each in (
        copy.deepcopy(module),
        torch.load(io.BytesIO(again.getvalue()), weights_only=False),
    ):
        assert_agree(each, lambda x: x @ torch.arange(6.0).view(2, 3).T + 1)
        with pytest.raises(TraceError, match="dtype"):
            each(X.double())


@pytest.mark.filterwarnings("ignore:`torch.jit.*deprecated")
def test_the_flag_of_a_scripted_module():
    model = torch.jit.script(nn.Dropout())
    assert_agree(module := make_fx(model)(X), model)
    model.eval()
    with pytest.raises(TraceError, match="training"):
        module(X)


def test_a_graph_that_follows_no_state_can_be_read_and_not_called():
    module = make_fx(nn.Tanh(), follow_state=False)(torch.ones(2))
    assert [node.name for node in module.graph.nodes][1:] == ["tanh", "output"]
    with pytest.raises(TraceError, match="follow_state=False"):
        module(torch.ones(2))
