"""Training runs with one divergence, which is always caught, or with noise in the last bits."""

import contextlib
import copy
import random

import pytest
import torch
from diverging.setting import PLAN, Model, batch, loss_of, seeded

import funcol
from dtensor import DTensor, Shard, init_device_mesh
from dtensor.parallel import ColwiseParallel, fully_shard, parallelize_module
from funcol._internals import here

DIVERGENCES = ("label", "rows", "generator", "step")
WAYS = ("tensor", "sharded head", "both")
OPTIMIZERS = (
    lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
    lambda parameters: torch.optim.AdamW(parameters, lr=0.01),
    lambda parameters: torch.optim.AdamW(parameters, lr=0.01, foreach=True),
)


class Noise:
    """Moves each element of one rank's plain activations and gradients by about its last bit."""

    def __init__(self, model):
        self.generator = torch.Generator().manual_seed(funcol.get_rank())
        for layer in (model.embed, model.norm, model.down, model.head):
            layer.register_forward_hook(self.after)

    def added(self, x):
        steps = torch.randint(-1, 2, x.shape, generator=self.generator)
        return x if isinstance(x, DTensor) else x + x.detach() * torch.finfo(x.dtype).eps * steps

    def after(self, layer, inputs, output):
        output = self.added(output).to(output.dtype)
        output.register_hook(lambda grad: self.added(grad).to(grad.dtype))
        return output


def run(way, optimizer, steps, *, fault=None, noisy=False, dtype=torch.float32, batches=None):
    """Train, with `fault` as its kind, its step and its rank. Returns the last step that began."""
    plain = seeded(0, lambda: Model(dropout=0.0 if batches == 1 else 0.2)).to(dtype)
    begun, size = {}, 4 if way == "both" else 2

    def rank():
        mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("dp", "tp"))
        head = {"head": ColwiseParallel(output_layouts=Shard(-1))} if way == "sharded head" else {}
        model = parallelize_module(copy.deepcopy(plain), mesh["tp"], PLAN | head)
        if way == "both":
            fully_shard(model, mesh=mesh["dp"])
        if noisy:
            Noise(model)
        stepper = optimizer(model.parameters())
        for step in range(steps):
            begun[funcol.get_rank()] = step
            tokens = batch(2 * (step % (batches or steps)) + mesh.get_local_rank("dp"))
            labels, rng = tokens.roll(1, 1), random.Random(step)
            kind = fault[0] if fault and fault[1:] == (step, funcol.get_rank()) else None
            if kind == "label":
                labels[rng.randrange(4), rng.randrange(5)].add_(1).remainder_(11)
            if kind == "rows":
                pair = rng.sample(range(4), 2)
                tokens[pair], labels[pair] = tokens[pair[::-1]], labels[pair[::-1]]
            if kind == "generator":
                torch.rand(1)
            stepper.zero_grad()
            loss_of(model, tokens, labels).backward()
            if kind != "step":
                stepper.step()
        return here.ledger.is_noisy

    with pytest.raises(funcol.CollectiveMismatchError) if fault else contextlib.nullcontext():
        assert funcol.simulate(rank, size) == [noisy] * size
    return max(begun.values())


def cases(usual, all_):
    return [
        pytest.param(seed, marks=() if seed < usual else pytest.mark.exhaustive)
        for seed in range(all_)
    ]


@pytest.mark.parametrize("kind", DIVERGENCES)
@pytest.mark.parametrize("seed", cases(12, 120))
def test_one_divergence_is_caught_at_once(kind, seed):
    rng, way = random.Random(f"{kind} {seed}"), WAYS[seed % 3]
    fault = kind, rng.randrange(8), rng.randrange(4 if way == "both" else 2)
    # Beside noise, one label of a model this narrow counts as a ReLU that has opened on one rank.
    noisy = seed // 3 % 2 == 1 and kind != "label"
    last = run(way, rng.choice(OPTIMIZERS), 12, fault=fault, noisy=noisy)
    assert last <= fault[1] + 1


@pytest.mark.parametrize("seed", cases(2, 18))
@pytest.mark.sampled(1)
def test_a_thousand_steps_with_noise_in_the_last_bits_raise_nothing(seed):
    """With one batch the loss converges, and the gradients become differences of equal numbers."""
    options = [{}, {"batches": 1}, {"dtype": torch.bfloat16}][(seed + seed // 3) % 3]
    assert (
        run(WAYS[seed // 3 % 3], OPTIMIZERS[(seed + seed // 9) % 3], 1000, noisy=True, **options)
        == 999
    )


@pytest.mark.parametrize("noisy", [False, True])
def test_a_steady_step_makes_no_more_collectives(noisy, monkeypatch):
    simulation, counts = funcol._launch.simulate._Simulation, []
    complete = simulation._complete
    monkeypatch.setattr(simulation, "_complete", lambda *args: (counts.append(1), complete(*args)))

    def count(steps):
        counts.clear()
        run("tensor", OPTIMIZERS[0], steps, noisy=noisy and here_is_checked)
        return len(counts)

    found = []
    for here_is_checked in (True, False):
        with funcol.check_ranks(here_is_checked):
            found.append(count(12) - count(2))
    assert found == [20, 20]
