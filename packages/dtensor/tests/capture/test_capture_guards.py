"""One thing that a trace depends on changes between calls, and no result is stale."""

import contextlib
import random
import types

import pytest
import torch
from oracle import device_type, here, on_every_device, whole
from torch import nn
from torch.testing import assert_close

import funcol
from dtensor import Replicate, Shard, capture, distribute_tensor, init_device_mesh
from dtensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

pytestmark = on_every_device


def new_world():
    """A model that depends on much, in a class and with globals of its own."""
    space = {"torch": torch, "nn": nn, "SHIFT": 0.0, "__name__": __name__}
    exec(MODEL, space)
    model = here(space["Model"]()).eval().requires_grad_(False)
    model.table["bias"] = here(model.table["bias"])
    options = {"power": 1, "flag": False, "settings": types.SimpleNamespace(gain=[1.0])}
    x = here(torch.randn(2, 4))
    return types.SimpleNamespace(
        model=model, space=space, x=x, options=options, contexts={}, hooks=[]
    )


MODEL = """
import collections

def helper(x, gain=1.0, *, lift=0.0):
    return x * gain + SHIFT + lift

class Model(nn.Module):
    offset = 0.0

    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)
        self.drop, self.extra, self.scale = nn.Dropout(1.0), nn.ModuleList(), 1.0
        self.register_buffer("steps", torch.zeros(()))
        self.stages = collections.OrderedDict(double=lambda x: x * 2, lift=lambda x: x + 1)
        self.table = {"bias": torch.zeros(4)}

    def forward(self, x, power, flag, settings):
        self.steps.add_(1)
        y = self.down(self.act(self.up(x.to(self.up.weight.dtype))))
        for layer in (*self.extra, *self.stages.values()):
            y = layer(y)
        y = helper(y + self.drop(y)) * self.scale + self.offset + self.table["bias"]
        y = y * settings.gain[0] * power + (x.is_contiguous() if flag else torch.is_grad_enabled())
        return y + self.steps, torch.ones(1, device=x.device) / 3
"""


def toggle(world, name, context):
    if world.contexts.pop(name, None) is None:
        world.contexts[name] = context


def hook(world, number):
    if world.hooks:
        world.hooks.pop().remove()
    elif number > 1.5:
        world.hooks.append(world.model.act.register_forward_hook(lambda m, i, out: out * number))
    else:
        world.hooks.append(world.model.up.register_forward_pre_hook(lambda m, i: i[0] + number))


@contextlib.contextmanager
def default_double():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def _parameter(old, number):
    return nn.Parameter(old.detach() * number, requires_grad=False)


CHANGES = {
    "values": lambda w, n: setattr(w, "x", w.x * n),
    "shape": lambda w, n: setattr(w, "x", here(torch.linspace(-n, n, 4 * int(n * 3))).view(-1, 4)),
    "strides": lambda w, n: setattr(w, "x", w.x.t().contiguous().t()),
    "input dtype": lambda w, n: setattr(w, "x", w.x.double()),
    "integer": lambda w, n: w.options.update(power=int(n * 4)),
    "float": lambda w, n: w.options.update(power=n),
    "flag": lambda w, n: w.options.update(flag=not w.options["flag"]),
    "inside an argument": lambda w, n: w.options["settings"].gain.insert(0, n),
    "training": lambda w, n: w.model.train(not w.model.training),
    "one training flag": lambda w, n: w.model.drop.train(not w.model.drop.training),
    "attribute": lambda w, n: setattr(w.model, "scale", n),
    "class attribute": lambda w, n: setattr(type(w.model), "offset", n),
    "shadowed class attribute": lambda w, n: setattr(w.model, "offset", n),
    "global": lambda w, n: w.space.update(SHIFT=n),
    "function": lambda w, n: w.space.update(helper=lambda x: x - n),
    "forward": lambda w, n: setattr(w.model.act, "forward", lambda x: x * n),
    "class": lambda w, n: setattr(w.model.act, "__class__", nn.Sigmoid if n > 1.5 else nn.Tanh),
    "module": lambda w, n: setattr(w.model, "act", nn.LeakyReLU(n)),
    "added module": lambda w, n: w.model.extra.append(nn.LeakyReLU(n)),
    "order": lambda w, n: w.model.stages.move_to_end(next(iter(w.model.stages))),
    "hook": hook,
    "entry": lambda w, n: w.model.table.update(bias=here(torch.full((4,), n))),
    "parameter": lambda w, n: setattr(w.model.up, "weight", _parameter(w.model.up.weight, n)),
    "parameter in place": lambda w, n: w.model.down.weight.mul_(n),
    "through data": lambda w, n: w.model.up.bias.data.add_(n),
    "assigned data": lambda w, n: setattr(w.model.up.bias, "data", w.model.up.bias.data + n),
    "no bias": lambda w, n: setattr(w.model.down, "bias", None),
    "buffer": lambda w, n: setattr(w.model, "steps", w.model.steps + n),
    "model dtype": lambda w, n: w.model.to(torch.float64 if n > 1.5 else torch.float32),
    "grad mode": lambda w, n: toggle(w, "grad", torch.no_grad),
    "autocast": lambda w, n: toggle(
        w, "cast", lambda: torch.autocast(device_type(), torch.bfloat16)
    ),
}
ALONE = {
    "default": lambda w, n: setattr(w.space["helper"], "__defaults__", (n,)),
    "keyword default": lambda w, n: w.space["helper"].__kwdefaults__.update(lift=n),
    "code": lambda w, n: setattr(w.space["helper"], "__code__", (lambda x, y: -x).__code__),
    "default dtype": lambda w, n: toggle(w, "dtype", default_double),
    "inference": lambda w, n: toggle(w, "inference", torch.inference_mode),
    "restrided data": lambda w, n: setattr(
        w.model.up.weight, "data", w.model.up.weight.data.view(4, 6).t()
    ),
}


def compare(world, captured):
    with contextlib.ExitStack() as stack:
        for context in world.contexts.values():
            stack.enter_context(context())
        steps = world.model.steps.clone()
        found = captured(world.x, **world.options)
        assert world.model.steps == steps + 1
        world.model.steps.copy_(steps)
        expected = world.model(world.x, **world.options)
    tolerances = {"rtol": 0.05, "atol": 0.05} if "cast" in world.contexts else {}
    assert_close([whole(x) for x in found], [whole(x) for x in expected], **tolerances)


def history(world, changes):
    captured = capture(world.model)
    compare(world, captured)
    for change, number in changes:
        compare(world, captured)
        change(world, number)
        compare(world, captured)
    replays = captured.counts.replays
    compare(world, captured)
    assert captured.counts.replays == replays + 1
    assert captured.counts.eager_calls == 0


@pytest.mark.parametrize("name", CHANGES | ALONE)
def test_each_change_is_noticed(name):
    torch.manual_seed(0)
    world = new_world()
    history(world, [((CHANGES | ALONE)[name], 1.75)])


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.sampled(8)
def test_no_history_of_changes_gives_a_stale_result(seed):
    torch.manual_seed(seed)
    choose = random.Random(seed)
    changes = [(choose.choice([*CHANGES.values()]), choose.uniform(1, 2)) for _ in range(7)]
    history(new_world(), changes)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.sampled(3)
def test_nor_does_one_of_a_sharded_model(seed):
    def rank():
        mesh, choose, world = (
            init_device_mesh(device_type(), (2,)),
            random.Random(seed),
            worlds.pop(),
        )
        parallelize_module(world.model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})

        def layout(world, number):
            placement = Shard(int(number * 2) % 2) if number > 1.3 else Replicate()
            world.x = distribute_tensor(whole(world.x), mesh, [placement])

        world.x = distribute_tensor(world.x, mesh, [Replicate()])
        names = [name for name in CHANGES if name != "shape"]
        changes = [
            choose.choice([layout] * 8 + [CHANGES[name] for name in names]) for _ in range(7)
        ]
        history(world, [(change, choose.uniform(1, 2)) for change in changes])

    torch.manual_seed(seed)
    worlds = [new_world(), new_world()]
    funcol.simulate(rank, 2)


def test_a_librarys_method_may_be_replaced(monkeypatch):
    captured, x = capture(nn.Sequential(nn.ReLU())), here(torch.ones(2))
    captured(x)
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: -x)
    assert captured(x).tolist() == [-1, -1]
