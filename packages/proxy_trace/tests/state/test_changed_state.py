"""A replay is right or refused when an object around the function has changed since the trace."""

import copy

import pytest
import stateful
import torch
from replay import assert_replays
from stateful import Model, Noise, X, assert_agree, static_sizes, training_step
from torch import nn

from proxy_trace import TraceError, make_fx
from subclass_core import WrapperTensor

CHANGES = {
    r"Model\.layers\.2\.p` was 0\.25": lambda m: setattr(m.layers[2], "p", 0.5),
    r"layers\.0\.weight": lambda m: setattr(m.layers[0], "weight", nn.Parameter(torch.ones(3, 3))),
    r"layers\.0\.": lambda m: m.load_state_dict(Model().state_dict(), assign=True),
    r"running_mean": lambda m: setattr(m.layers[1], "running_mean", torch.ones(3)),
    r"layers\.3` has been added": lambda m: m.layers.append(nn.ReLU()),
    r"Model\.noise": lambda m: setattr(m, "noise", nn.ReLU()),
    r"noise\._forward_hooks": lambda m: m.noise.register_forward_hook(lambda *_: X),
    r"noise\.forward": lambda m: setattr(m.noise, "forward", torch.neg),
    r"type\(Model\.noise\)": lambda m: setattr(m.noise, "__class__", nn.Identity),
    r"config\.shifts\[1\]": lambda m: m.config.shifts.append(2.0),
    r"Model\.table": lambda m: m.table.fill(2),
    r"Model\.activation": lambda m: setattr(m, "activation", torch.sin),
    r"Model\.mask": lambda m: setattr(m, "mask", torch.zeros(3)),
    r"Model\.power": lambda m: setattr(m, "power", 2),
    r"Model\.w0": lambda m: setattr(m, "w0", 2.0),
    r"shape, dtype and device": lambda m: m.layers[0].double(),
}


@static_sizes
@pytest.mark.parametrize("message", CHANGES)
def test_a_change_to_a_module_is_refused(mode, message):
    model = Model().eval()
    module = make_fx(model, tracing_mode=mode)(X)
    assert_agree(module, model)
    CHANGES[message](model)
    for _ in range(2):
        with pytest.raises(TraceError, match=message):
            module(X)
    module.check_inputs = False
    if "dtype" not in message:
        assert module(X).shape == X.shape


def test_a_change_that_the_function_cannot_see_is_allowed(mode):
    model = Model()
    module = make_fx(model, tracing_mode=mode)(X)
    model.unused.eval()
    model.unused, model.note, model.config.title = nn.ReLU(), "new", "b"
    model.layers[2].p = float("0.25")
    model.load_state_dict(Model().state_dict())
    model.requires_grad_(False)
    with torch.no_grad():
        assert_agree(module, model)


def test_globals_closures_and_class_attributes(mode, monkeypatch):
    def function(x):
        return model(x) * scale + bias

    model, scale, bias = Model(), 2, torch.ones(3)
    module = make_fx(function, tracing_mode=mode)(X)
    for change, name in [
        (lambda patch: patch.setattr(stateful, "GAIN", 3.0), "GAIN"),
        (lambda patch: patch.setattr(Model, "power", 2), r"Model\.power"),
        (lambda patch: patch.setattr(Noise, "forward", lambda _, x: x), r"Noise\.forward"),
    ]:
        with monkeypatch.context() as patch:
            change(patch)
            with pytest.raises(TraceError, match=f"`{name}`"):
                module(X)
        assert_agree(module, function)
    scale = 3
    with pytest.raises(TraceError, match="`scale` was 2"):
        module(X)
    scale, bias = 2, torch.zeros(3)
    with pytest.raises(TraceError, match="`bias` has been replaced"):
        module(X)


def test_the_fields_of_a_subclass_that_the_function_closes_over(mode):
    class Stepped(WrapperTensor, fallback="unwrap"):
        steps: torch.Tensor
        size_of_step: float

        def unwrap(self):
            return self.steps * self.size_of_step

    weight = Stepped(torch.ones(3), 0.5)
    module = assert_replays(lambda x: x * weight, X, tracing_mode=mode)
    weight.size_of_step = 2.0
    with pytest.raises(TraceError, match=r"weight\.size_of_step"):
        module(X)


def test_a_training_step_checks_its_learning_rate_and_what_is_frozen(mode):
    model = nn.Linear(3, 2)
    reference = copy.deepcopy(model)
    (step, optimizer), (eager, _) = (training_step(m, momentum=0.9) for m in (model, reference))
    step(X)
    module = make_fx(step, tracing_mode=mode)(X)
    module(X)
    for _ in range(3 if mode == "real" else 2):
        eager(X)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    optimizer.param_groups[0]["lr"] = 0.01
    with pytest.raises(TraceError, match=r"optimizer\.param_groups\[0\]\['lr'\]` was 0\.1"):
        module(X)
    optimizer.param_groups[0]["lr"] = 0.1
    model.bias.requires_grad_(False)
    with pytest.raises(TraceError, match=r"bias\.requires_grad"):
        module(X)
