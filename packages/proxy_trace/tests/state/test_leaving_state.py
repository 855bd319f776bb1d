"""A trace without data leaves the objects around the function as they were."""

import collections
import contextlib
import copy
import dataclasses
import functools
import pickle
import random
import types

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from proxy_trace import PythonState, make_fx

pytestmark = pytest.mark.parametrize("mode", ["fake", "symbolic"])

MASKS = {}
LATEST, IS_FILLED = None, False


@functools.lru_cache
def positions(length):
    return torch.arange(length)


@dataclasses.dataclass(slots=True)
class Slotted:
    last: object = None


def doubled(module, args, output):
    return output * 2


class Restless(nn.Module):
    """Its forward pass changes what it can, and each change shows in the next result."""

    generator = torch.Generator()  # Its pickle holds an address.

    def __init__(self):
        super().__init__()
        self.layer, self.spare = nn.Linear(3, 3), nn.Linear(3, 3)
        self.register_buffer("total", torch.zeros(3))
        self.config = types.SimpleNamespace(scale=1, nested={"sizes": [[]]})
        self.recent, self.seen, self.slotted = collections.deque(maxlen=2), set(), Slotted()
        self.order, self.counts = collections.OrderedDict(a=1, b=2), np.zeros(2)
        self.python = random.Random(0)
        self.numpy, self.fails = np.random.default_rng(0), False

    def forward(self, x):
        self.layer.register_forward_hook(doubled)
        self.layer.bias.register_hook(torch.neg)
        self.register_buffer(f"mask{len(self.seen)}", torch.ones(3))
        self.extra, self.head = nn.Parameter(torch.ones(3)), nn.Linear(3, 3)
        self.spare.requires_grad_(False).eval()
        y = self.head(self.layer(x)) * self.config.scale * self.extra
        self.total += y.sum(0)
        self.config.scale += 1
        self.config.nested["sizes"][0].append(x.shape[0])
        self.recent.append(y)
        self.seen.add(len(self.seen))
        self.slotted.last = self.layer.weight.note = y
        self.order.move_to_end("a")
        self.counts += 1
        self.generator.manual_seed(3)
        torch.manual_seed(4)
        y = y + self.python.random() + self.numpy.random() + random.random() + np.random.rand()
        if self.fails:
            raise KeyError
        return y


def generator_states():
    arrays = torch.get_rng_state(), Restless.generator.get_state(), np.random.get_state()[1]
    return [array.tolist() for array in arrays], random.getstate()


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("way", ["module", "closure", "method", "partial"])
def test_a_model_that_changes_itself(mode, way, fails):
    model, x = Restless(), torch.randn(2, 3)
    model.fails = fails
    function = {
        "module": model,
        "closure": lambda x: model(x).sum().backward(),
        "method": model.forward,
        "partial": functools.partial(Restless.forward, model),
    }[way]
    before, weights, states = pickle.dumps(model), list(model.parameters()), generator_states()
    for _ in range(2):
        with pytest.raises(KeyError) if fails else contextlib.nullcontext():
            make_fx(function, tracing_mode=mode)(x)
        assert list(map(id, model.parameters())) == list(map(id, weights))
        assert not model.layer.bias._backward_hooks
        assert (model.total.grad_fn, model.total.requires_grad) == (None, False)
        assert generator_states() == states
        assert pickle.dumps(model) == before


def test_caches_outside_the_model(mode):
    class Cached(nn.Module):
        table = None

        def forward(self, x):
            global LATEST, IS_FILLED
            if not IS_FILLED:
                LATEST, IS_FILLED = torch.full((3,), 2.0), True
            if type(self).table is None:
                type(self).table = torch.full((3,), 3.0)
            return x * LATEST * self.table * MASKS.setdefault(3, torch.ones(3)) + positions(3)

    model, x = Cached(), torch.randn(2, 3)
    with PythonState(model):  # For the next test.
        make_fx(model, tracing_mode=mode)(x)
        assert (MASKS, LATEST, IS_FILLED, Cached.table) == ({}, None, False, None)
        torch.testing.assert_close(model(x), x * 6 + torch.arange(3))
    positions.cache_clear()


def test_the_function_keeps_its_notes_unless_they_hold_fakes(mode):
    notes, outputs, last = [], [], None

    def noting(x):
        notes.append(x.dim())

    def keeping(x):
        nonlocal last
        outputs.append({"y": x + 1})
        last = x.shape[0] if mode == "symbolic" else x

    for function in (noting, keeping):
        make_fx(function, tracing_mode=mode)(torch.ones(2))
    assert (notes, outputs, last) == ([1], [], None)


def test_a_hook_keeps_its_notes_unless_they_hold_fakes(mode):
    model, ranks, outputs = nn.ReLU(), [], []
    model.register_forward_hook(lambda *given: ranks.append(given[2].dim()))
    make_fx(model, tracing_mode=mode)(torch.ones(2))
    assert ranks == [1]
    model.register_forward_hook(lambda *given: outputs.append(given[2]))
    make_fx(model, tracing_mode=mode)(torch.ones(2))
    assert outputs == []


def test_an_optimizer_and_its_schedule(mode):
    def step(x):
        model(x).sum().backward()
        optimizer.step()
        schedule.step()

    model = nn.Linear(3, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    before = copy.deepcopy((optimizer.state_dict(), schedule.state_dict()))
    make_fx(step, tracing_mode=mode)(torch.ones(2, 3))
    assert (optimizer.state_dict(), schedule.state_dict()) == before


def test_a_module_that_only_the_run_reveals(mode):
    class Keeping(nn.Module):
        def forward(self, x):
            self.last = x + 1
            return self.last

    models = iter([model := Keeping()])
    make_fx(lambda x: next(models)(x), tracing_mode=mode)(torch.ones(2))
    assert not hasattr(model, "last")


def test_the_hooks_that_transformers_installs(mode):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    model = transformers.LlamaModel(transformers.LlamaConfig(**sizes, num_hidden_layers=2)).eval()
    reference, ids = copy.deepcopy(model), torch.randint(9, (2, 3))

    def states(ids, model=model):
        return model(ids, output_hidden_states=True, use_cache=False).hidden_states

    module = make_fx(states, tracing_mode=mode)(ids)
    assert not any(part._forward_hooks for part in model.modules())
    for run in (module, states, module, states):
        torch.testing.assert_close(run(ids), states(ids, reference))


class Disguised:
    scale = 2

    @property
    def __class__(self):
        return dict


def test_a_class_may_define_what_its_instances_pass_for(mode):
    settings, x = Disguised(), torch.ones(2)
    assert torch.equal(make_fx(lambda x: x * settings.scale, tracing_mode=mode)(x)(x), x * 2)
