"""A replay repeats what the function writes to the objects around it, or is refused."""

import types

import pytest
import torch
from stateful import Model, X, assert_agree, pickled, training_step
from torch import nn

from proxy_trace import TraceError, make_fx

# PyTorch warns as it unpickles its own class.
pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec")


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.count, self.memory, self.past = step, 0, None, []
        self.windows = [Window()]
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x):
        return self.step(self, x)


def counting(self, x):
    self.count += 1
    return x * self.count


def averaging(self, x):
    self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
    return x - self.mean


def remembering(self, x):
    self.memory = x if self.memory is None else self.memory + x
    return self.memory


def appending(self, x):
    self.past.append(x * 2)
    return torch.cat(self.past)


def counting_in_a_new_tensor(self, x):
    if self.memory is None:
        self.memory = torch.zeros(3)
    return x * self.memory.add_(1)


def alternating(self, x):
    self.step = counting
    return x


class Window:
    def __init__(self):
        self.rows = torch.zeros(1, 3)

    def append(self, x):
        self.rows = torch.cat([self.rows, x])
        return self.rows


def extending(self, x):
    return self.windows[0].append(x)


@pytest.mark.parametrize(
    "step",
    [counting, averaging, remembering, appending, counting_in_a_new_tensor, alternating, extending],
)
def test_state_that_passes_from_call_to_call_is_refused(mode, step):
    module = make_fx(Stateful(step), tracing_mode=mode)(X)
    with pytest.raises(TraceError, match=r"reads `Stateful\..*` and also changes it"):
        pickled(module)(X)


def test_an_optimizer_that_has_no_state_yet_is_refused(mode):
    model = nn.Linear(3, 2)
    model(X).sum().backward()
    module = make_fx(training_step(model, momentum=0.9)[0], tracing_mode=mode)(X)
    with pytest.raises(TraceError, match=r"optimizer\.state.*\n.*run it once before tracing"):
        module(X)


def caching(self, x):
    if self.memory is None:
        self.memory = torch.arange(3.0)
    return x + self.memory


def logging(self, x):
    self.count += 1
    self.past.append(x)
    return x + 1


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    "build",
    [
        lambda: Stateful(caching),
        lambda: Stateful(logging),
        lambda: nn.utils.weight_norm(nn.Linear(3, 2)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)),
    ],
)
def test_caches_and_logs_are_allowed(mode, build):
    model = build()
    module = make_fx(model, tracing_mode=mode)(X)
    for x in (X, X + 1):
        assert_agree(module, model, x)


def test_a_filled_cache_hides_no_later_change(mode):
    def setting_up(self, x):
        if self.memory is None:
            self.memory = 2
            self.register_forward_hook(lambda *_: None)
        return x * self.memory

    model = Stateful(setting_up)
    module = make_fx(model, tracing_mode=mode)(X)
    assert_agree(module, model)
    assert_agree(module, model)
    with model.register_forward_hook(lambda *_: X), pytest.raises(TraceError, match="hooks"):
        module(X)
    model.memory = 3
    with pytest.raises(TraceError, match="memory"):
        module(X)


def test_a_graph_of_a_graph_stores_too(mode):
    inner = make_fx(model := Stateful(logging))(X)
    model.past.clear()
    module = make_fx(inner, tracing_mode=mode)(X)
    assert len(model.past) == (mode == "real")
    module(X + 1)
    torch.testing.assert_close(model.past[-1], X + 1)


def test_a_replay_stores_what_the_function_stores(mode):
    def build():
        def keep(layer, args, output):
            kept["output"] = {"y": output, "size": output.shape}
            history.append(output.sum())

        torch.manual_seed(0)
        model, kept, history = Model().eval(), {}, []
        model.layers[0].register_forward_hook(keep)
        return model, kept, history

    traced, reference = build(), build()
    module = make_fx(traced[0], tracing_mode=mode)(X)
    traced[2].clear()
    outcomes = []
    for run, (model, kept, history) in [(module, traced), (reference[0], reference)]:
        results = [run(X + 1), run(X[:3] if mode == "symbolic" else X + 2)]
        gradient = torch.autograd.grad(kept["output"]["y"].sum(), model.layers[0].weight)
        outcomes.append((results, model.last, kept, history, gradient))
    torch.testing.assert_close(*outcomes)
    assert_agree(pickled(module), reference[0])
    assert len(traced[2]) == 2


def test_a_list_that_the_function_no_longer_appends_to(mode):
    module = make_fx(model := Stateful(logging), tracing_mode=mode)(X)
    model.past = []
    with pytest.raises(TraceError, match="`past` has been replaced"):
        module(X)


def summing(self, x):
    self.count += x.sum()


def boxing(self, x):
    self.memory = types.SimpleNamespace(y=x + 1)


@pytest.mark.parametrize(("step", "name"), [(summing, "count"), (boxing, "memory")])
def test_a_store_that_cannot_be_repeated_is_refused(mode, step, name):
    module = make_fx(Stateful(step), tracing_mode=mode)(X)
    with pytest.raises(TraceError, match=f"stores a result in `{name}`"):
        module(X)
