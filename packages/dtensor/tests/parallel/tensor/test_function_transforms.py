"""`torch.func` and forward-mode autograd give, through sharded modules, the one-device answer."""

import copy

import pytest
import torch
import torch.nn.functional as F
from oracle import S0, S1, P, R, assert_same, on_mesh, place
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.utils._pytree import tree_leaves

import dtensor
import funcol
from dtensor import DTensor, Partial, ShardingError, distribute_tensor, local_map
from dtensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    PrepareModuleInputOutput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    fully_shard,
    loss_parallel,
    parallelize_module,
)


class Conv1D(nn.Module):
    """Like the layer of GPT-2: linear, with the weight stored transposed."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(inputs, outputs))
        self.bias = nn.Parameter(torch.empty(outputs))

    def forward(self, x):
        return torch.addmm(self.bias, x.view(-1, x.size(-1)), self.weight).view(*x.shape[:-1], -1)


def waves(*shape, phase=0):
    return (torch.arange(torch.Size(shape).numel()).double() ** 2 + phase).sin().view(shape)


def filled(*layers):
    model = nn.Sequential(*layers).double()
    for index, parameter in enumerate(model.parameters()):
        parameter.data = waves(*parameter.shape, phase=index + 1)
    return model


def mlp(layer=nn.Linear):
    return filled(layer(4, 5), nn.Tanh(), layer(5, 3))


def block():
    return filled(nn.Identity(), nn.LayerNorm(4), *mlp(), nn.Identity())


def language_model():
    return filled(nn.Embedding(7, 4), nn.Tanh(), nn.Linear(4, 7))


def pair(column=None, row=None):
    return {"0": ColwiseParallel(**column or {}), "2": RowwiseParallel(**row or {})}


def moving(given, desired, **options):
    return PrepareModuleOutput(output_layouts=given, desired_output_layouts=desired, **options)


def block_plan(local):
    """Its sequence of 3 is split unevenly."""
    return {
        "0": moving(R, S1, use_local_output=local),
        "1": SequenceParallel(use_local_output=local),
        "2": ColwiseParallel(input_layouts=S1),
        "4": RowwiseParallel(output_layouts=S1, use_local_output=local),
        "5": moving(S1, R),
    }


X, TOKENS = waves(1, 3, 4), torch.tensor([[0, 6, 3]])
CASES = {
    "column and row": (mlp, pair(), X),
    "transposed": (lambda: mlp(Conv1D), pair(), X),
    "uneven parts between": (mlp, pair({"use_local_output": True}), X),
    "whole between": (mlp, pair({"output_layouts": R}), X),
    "sequence": (block, block_plan(False), X),
    "sequence in parts": (block, block_plan(True), X),
    "prepared": (
        mlp,
        pair(row={"output_layouts": P})
        | {
            "1": PrepareModuleInput(input_layouts=R, desired_input_layouts=S1),
            "": PrepareModuleInputOutput(
                input_layouts=R,
                desired_input_layouts=S1,
                output_layouts=P,
                desired_output_layouts=R,
            ),
        },
        X,
    ),
    "vocabulary": (
        language_model,
        {"0": RowwiseParallel(), "2": ColwiseParallel(output_layouts=R)},
        TOKENS,
    ),
    "width": (language_model, pair(), TOKENS),
}
# The others meet only the transforms that between them use every rule.
IN_FULL, BASIC = ("column and row", "vocabulary"), ("vmap", "per sample", "jvp", "hessian", "dual")


def several(x):
    return torch.stack([x, x.flip(-1), x.roll(1, -1)])


def summed(f):
    return lambda *args: f(*args).sin().sum()


def dual(f, x, tangent):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(x, tangent))))


def then_backward(f, x):
    return torch.autograd.grad(summed(f)(leaf := x.clone().requires_grad_()), leaf)


REVERSE_BY_INPUT = {
    "grad": lambda f, x: grad(summed(f))(x),
    "vjp": lambda f, x: (pulled := vjp(f, x))[1](pulled[0].cos()),
    "jacrev": lambda f, x: jacrev(f)(x),
    "per sample": lambda f, x: vmap(grad(summed(f)))(several(x)),
    "grad of vmap": lambda f, x: grad(summed(vmap(f)))(several(x)),
    "grad of grad": lambda f, x: grad(summed(grad(summed(f))))(x),
    "backward of vmap": lambda f, x: then_backward(vmap(f), several(x)),
    "backward of grad": lambda f, x: then_backward(grad(summed(f)), x),
}
MAPS = {
    "vmap": lambda f, x: vmap(f)(several(x)),
    "vmap twice": lambda f, x: vmap(vmap(f), 2, 1)(several(several(x)).movedim(0, 2)),
    "vmap without gradients": torch.no_grad()(lambda f, x: vmap(f)(several(x))),
}
FORWARD_BY_INPUT = {
    "jvp": lambda f, x: jvp(f, (x,), (x.cos(),)),
    "jacfwd": lambda f, x: jacfwd(f)(x),
    "hessian": lambda f, x: hessian(summed(f))(x),
    "jacfwd twice": lambda f, x: jacfwd(jacfwd(summed(f)))(x),
    "grad of jvp": lambda f, x: grad(summed(lambda y: jvp(f, (y,), (x.cos(),))[1]))(x),
    "dual": lambda f, x: dual(f, x, x.cos()),
}


def changed(change, weights):
    return {name: change(weight) for name, weight in weights.items()}


def dual_weights(f, weights, x):
    with forward_ad.dual_level():
        duals = changed(lambda w: forward_ad.make_dual(w, w.cos()), weights)
        return tuple(forward_ad.unpack_dual(f(duals, x)))


REVERSE_BY_WEIGHTS = {
    "grad": lambda f, w, x: grad(summed(f))(w, x),
    "per sample": lambda f, w, x: vmap(grad(summed(f)), (None, 0))(w, several(x)),
    "jacrev": lambda f, w, x: jacrev(f)(w, x),
    "ensemble": lambda f, w, x: vmap(f, (0, None))(changed(several, w), x),
}
FORWARD_BY_WEIGHTS = {
    "jvp": lambda f, w, x: jvp(lambda v: f(v, x), (w,), (changed(torch.cos, w),)),
    "jacfwd": lambda f, w, x: jacfwd(f)(w, x),
    "dual": dual_weights,
}


def assert_plain_and_same(transforms, f, plain, x):
    for transform in transforms.values():
        expected = transform(plain, x)
        for _ in range(3):
            actual = transform(f, x)
            assert_same(actual, expected)
            assert all(type(x) is torch.Tensor for x in tree_leaves(actual))


def by_weights(transform, model, x):
    weights = changed(torch.detach, dict(model.named_parameters()))
    return transform(lambda given, x: functional_call(model, given, (x,)), weights, x)


def basic(transforms):
    return {name: transform for name, transform in transforms.items() if name in BASIC}


def check_model(mesh, case, maps, of_input, of_weights):
    build, plan, x = CASES[case]
    plain, sharded = build(), parallelize_module(build(), mesh, plan)
    if case not in IN_FULL:
        maps, of_input, of_weights = map(basic, (maps, of_input, of_weights))
    assert_plain_and_same(maps | (of_input if x.is_floating_point() else {}), sharded, plain, x)
    for transform in of_weights.values():
        expected = by_weights(transform, plain, x)
        for _ in range(3):
            assert_same(by_weights(transform, sharded, x), expected)


def functions(mesh):
    """Each is `x.sin()`, by way of DTensors."""

    def moved(x, placement):
        return DTensor.redistribute(DTensor.from_local(x, mesh), placements=[placement])

    def in_parts(x):
        local = DTensor.to_local(moved(x, S1)).sin()
        return DTensor.from_local(local, mesh, [S1], run_check=True)

    def as_terms(x):
        term = DTensor.to_local(moved(x, R), grad_placements=[P]).sin()
        return DTensor.from_local(term / mesh.size(), mesh, [P])

    def as_maximum(x):
        term = DTensor.to_local(moved(x, R), grad_placements=[P]).sin() - mesh.get_rank()
        return DTensor.from_local(term, mesh, [Partial("max")])

    ways = [
        in_parts,
        as_terms,
        as_maximum,
        lambda x: DTensor.from_local(x, mesh, run_check=True).sin(),
        lambda x: distribute_tensor(x * 1, mesh, [S1]).sin(),
        lambda x: local_map(torch.sin, [S1], ([S1],), redistribute_inputs=True)(moved(x, R)),
    ]
    return [lambda x, way=way: DTensor.full_tensor(way(x)) for way in ways]


@pytest.mark.parametrize("case", CASES)
def test_maps_and_reverse_mode_through_each_style(case):
    on_mesh(lambda mesh: check_model(mesh, case, MAPS, REVERSE_BY_INPUT, REVERSE_BY_WEIGHTS))


def forward_mode_rank():
    mesh = dtensor.init_device_mesh("cpu", (2,))
    for case in CASES:
        check_model(mesh, case, {}, FORWARD_BY_INPUT, FORWARD_BY_WEIGHTS)
    for f in functions(mesh):
        assert_plain_and_same(basic(FORWARD_BY_INPUT), f, torch.sin, X)


def test_forward_mode_through_each_style_and_each_way_in_and_out():
    funcol.spawn(forward_mode_rank, 2, timeout=120)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is")
def test_simulated_ranks_do_not_lose_tangents_silently():
    def rank(mesh):
        def f(x):
            return DTensor.full_tensor(DTensor.from_local(x, mesh, [P]))

        return jvp(f, (X,), (X,))

    with pytest.raises(ShardingError, match=r"dropped the tangents.*funcol\.spawn"):
        on_mesh(rank)


def test_maps_and_reverse_mode_through_each_way_in_and_out():
    def rank(mesh):
        for f in functions(mesh):
            assert_plain_and_same(MAPS | REVERSE_BY_INPUT, f, torch.sin, X)

    on_mesh(rank)


def test_per_sample_gradients_of_a_loss_over_sharded_classes():
    def per_sample(f, weights, x):
        def loss(given, tokens):
            return F.cross_entropy(f(given, tokens).flatten(0, 1), tokens.flatten().flip(0))

        with loss_parallel():
            return vmap(grad(loss), (None, 0))(weights, several(x))

    def rank(mesh):
        plan = {"0": RowwiseParallel(), "2": ColwiseParallel()}
        sharded = parallelize_module(language_model(), mesh, plan)
        expected = by_weights(per_sample, language_model(), TOKENS)
        for _ in range(3):
            assert_same(by_weights(per_sample, sharded, TOKENS), expected)

    on_mesh(rank)


def test_a_map_over_a_batch_that_another_mesh_dimension_splits():
    def rank(mesh):
        sharded = parallelize_module(mlp(), mesh["tp"], pair())
        batch = place(several(X), mesh, (S0, R))
        for _ in range(3):
            assert_same(vmap(sharded)(batch), vmap(mlp())(several(X)))
            assert_same(vmap(grad(summed(sharded)))(batch), vmap(grad(summed(mlp())))(several(X)))

    on_mesh(rank, (2, 2), ("dp", "tp"))


def test_a_write_that_would_bypass_the_history_is_refused():
    def rank(mesh):
        with pytest.raises(RuntimeError, match="modified inplace"):
            grad(lambda x: DTensor.to_local(DTensor.from_local(x, mesh)).mul_(2).sum())(X)

    on_mesh(rank)


def test_a_jacobian_of_uneven_parts_is_refused_on_every_rank():
    def rank(mesh):
        layer = parallelize_module(mlp()[0], mesh, ColwiseParallel(use_local_output=True))
        for _ in range(3):
            with pytest.raises(ShardingError, match=r"\[9, 6\] samples.*use_local_output"):
                jacrev(layer)(X)

    on_mesh(rank)


def test_a_fully_sharded_parameter_is_refused_and_works_afterwards():
    def rank(mesh):
        model = fully_shard(copy.deepcopy(plain := mlp()), mesh=mesh)
        for transform in (MAPS["vmap"], REVERSE_BY_INPUT["grad"]):
            with pytest.raises(ShardingError, match="cannot transform a fully sharded"):
                transform(lambda x: x * model[0].weight.full_tensor()[0], X)
        loss = torch.func.grad(lambda given: torch.func.functional_call(model, given, X).sum())
        with pytest.raises(ShardingError, match="cannot transform a fully sharded"):
            loss(dict(model.named_parameters()))
        assert_same(model(X), plain(X))

    on_mesh(rank)
