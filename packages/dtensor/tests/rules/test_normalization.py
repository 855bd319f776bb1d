"""Normalization layers, and the activations that have rules of their own."""

import functools

import pytest
import torch
import torch.nn.functional as F
from oracle import (
    S0,
    S1,
    S2,
    P,
    R,
    check,
    check_all,
    collectives,
    on_every_device,
    on_mesh,
    only_on_cpu,
    place,
    sample,
)

from dtensor import Shard
from dtensor._planning.call import Call
from dtensor._planning.plan import make_plan

pytestmark = on_every_device

aten = torch.ops.aten

LAYERS = {
    "layer": lambda x, w, b: F.layer_norm(x.transpose(1, 2), [6], w, b),
    "bare layer": lambda x, w, b: F.layer_norm(x, [6, 4]),
    "rms": lambda x, w, b: F.rms_norm(x.transpose(1, 2), [6], w),
    "group": lambda x, w, b: F.group_norm(x, 3, w, b),
    "bare group": lambda x, w, b: F.group_norm(x, 2),
    "instance": lambda x, w, b: F.instance_norm(x),
    "weight": lambda x, w, b: torch._weight_norm(x, x[:, :1, :1] + 0.1, 0),
    "glu": lambda x, w, b: F.glu(x, 1),
    "prelu": lambda x, w, b: F.prelu(x, w),
    "log_sigmoid": lambda x, w, b: F.logsigmoid(x),
}


def operands():
    return sample(3, 6, 4), sample(6), sample(6)


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    found = check(LAYERS[name], *operands(), placements=[S0, R, R], mesh_shape=(4,), strict=True)
    assert found[0].is_shard(0)
    check_all(LAYERS[name], *operands(), mesh_shape=(2, 2), limit=5)


def test_group_norm_by_group():
    groups = Shard(0, unit=2)
    check(LAYERS["group"], *operands(), placements=[Shard(1, unit=2), groups, groups], strict=True)


def test_glu_with_both_halves_split_alike():
    assert check(F.glu, sample(2, 6), placements=[Shard(1, period=3)], strict=True) == (S1,)


def test_fused_rms_norm():
    def forward(x, w):
        return aten._fused_rms_norm(x, [6], w, 1e-5)

    check(forward, sample(3, 6), sample(6), placements=[S0, R], strict=True, grad=False)


def batch_norm(x, w, b, mean, variance, training=True):
    return F.batch_norm(x, mean.detach(), variance.detach(), w, b, training, momentum=0.3)


def with_statistics():
    return *operands(), sample(6), sample(6).abs() + 1


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm(training):
    fn = functools.partial(batch_norm, training=training)
    by_channel = [S1, S0, S0, S0, S0]
    assert check(fn, *with_statistics(), placements=by_channel, mesh_shape=(4,), strict=True) == (
        S1,
    )
    for placement in (S0, S2):
        options = {"placements": [placement, R, R, None, None], "strict": not training}
        assert check(fn, *with_statistics(), mesh_shape=(4,), **options) == (placement,)
    check_all(fn, *with_statistics(), mesh_shape=(2, 2), limit=15)


def test_evaluation_by_channel_leaves_whole_statistics_alone():
    fn = functools.partial(batch_norm, training=False)
    check(fn, *with_statistics(), placements=[S1, R, R, None, None], strict=True)


def test_training_on_a_sharded_batch_takes_three_all_reduces():
    x = sample(3, 6, 4).requires_grad_()

    def rank(mesh):
        sharded = place(x, mesh, S0)
        y, forward = collectives(lambda: F.batch_norm(sharded, None, None, training=True))
        _, backward = collectives(lambda: y.backward(y.detach()))
        assert (forward, backward) == ({"all_reduce": 2}, {"all_reduce": 1})

    on_mesh(rank)


VARIANTS = {
    "legit": lambda *xs: aten._native_batch_norm_legit(*xs, True, 0.1, 1e-5),
    "no statistics": lambda *xs: aten._native_batch_norm_legit(*xs[:3], True, 0.1, 1e-5),
    "functional": lambda *xs: aten._native_batch_norm_legit_functional(*xs, True, 0.1, 1e-5),
    "functional evaluation": lambda *xs: aten._native_batch_norm_legit_functional(
        *xs, False, 0.1, 1e-5
    ),
    "no training": lambda *xs: aten._native_batch_norm_legit_no_training(*xs, 0.1, 1e-5),
    "with update": lambda *xs: aten._batch_norm_with_update(*xs, 0.1, 1e-5),
    "no update": lambda *xs: aten._batch_norm_no_update(*xs, 0.1, 1e-5)[0],
}


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("placement", [S0, S1])
def test_batch_norm_variants(name, placement):
    if name == "no update":
        only_on_cpu("PyTorch runs the CPU's kernel for it on any device.")
    vectors = [S0 if placement == S1 else R] * 4
    options = {"placements": [placement, *vectors], "mesh_shape": (4,), "grad": False}
    assert check(VARIANTS[name], *with_statistics(), **options)[0] in (placement, (placement,))


@pytest.mark.parametrize("parameters", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["layer", "group", "batch"])
def test_half_precision_input(name, parameters):
    if parameters == torch.float32 and name != "batch":
        only_on_cpu("CUDA's kernel takes parameters only in the input's dtype.")
    fn = LAYERS.get(name, lambda x, w, b: F.batch_norm(x, None, None, w, b, True))
    x, w, b = operands()
    seed = sample(3, 6, 4, dtype=torch.bfloat16)
    tensors = [x.bfloat16(), w.to(parameters), b.to(parameters)]

    def gradients(x, w, b):
        y = fn(x, w, b)
        return y, *torch.autograd.grad(y, (x, w, b), seed.view(y.shape))

    def rank(mesh):
        plain = [t.clone().requires_grad_() for t in tensors]
        placed = [place(t, mesh, p) for t, p in zip(plain, [S0, R, R], strict=True)]
        for actual, expected in zip(gradients(*placed), gradients(*plain), strict=True):
            assert actual.dtype == expected.dtype
            # The output is rounded to 8 bits, and the gradients are sums that cancel.
            assert (actual.full_tensor() - expected).abs().max() <= expected.abs().max() / 2**6

    on_mesh(rank)


def test_the_backward_pass_of_fused_rms_norm_is_planned_by_row():
    """Its kernel exists only on accelerators."""

    def rank(mesh):
        x, rstd = (place(sample(3, size), mesh, S0)._layout for size in (6, 1))
        weight = place(sample(6), mesh, R)._layout
        arguments = (x, x, [6], rstd, weight, [True, True])
        plan = make_plan(Call(aten._fused_rms_norm_backward.default, arguments, {}))
        assert plan.targets == plan.call.operands
        assert [result.placements for result in plan.results] == [(S0,), (P,)]

    on_mesh(rank)
