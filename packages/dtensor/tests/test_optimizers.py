"""Operators over lists of tensors, and the optimizers that use them."""

import contextlib

import pytest
import torch
from oracle import S0, S1, P, R, assert_same, check, check_all, on_mesh, place, sample

import dtensor
from dtensor import Shard

LIST_CALLS = {
    "add": lambda a, b: torch._foreach_add([a, b], [b, a], alpha=2),
    "add a number": lambda a, b: torch._foreach_add([a, b], 2.0),
    "scale": lambda a, b: torch._foreach_mul([a, b], [2.0, -3.0]),
    "scale by a tensor": lambda a, b: torch._foreach_mul([a, b], b.detach().sum()),
    "broadcast": lambda a, b: torch._foreach_mul([a[0], b], [b, a[:, :1]]),
    "addcmul": lambda a, b: torch._foreach_addcmul([a, b], [b, b], [a, a], [2, 3]),
    "power of a number": lambda a, b: torch._foreach_pow(1.5, [a, b]),
    "norm": lambda a, b: torch._foreach_norm([a, b], 3),
}
LIST_WRITES = {
    "lerp": lambda a, b: torch._foreach_lerp_([a], [b], 0.25),
    "copy": lambda a, b: torch._foreach_copy_([a[1:], b[:1]], [b[1:], a[:1]]),
    "zero": lambda a, b: torch._foreach_zero_([a, b]),
    "scalars in a tensor": lambda a, b: torch._foreach_addcmul_([a], [b], [b], torch.tensor([2.0])),
    "each reads the last": lambda a, b: torch._foreach_add_([a, b], [b, a]),
}


@pytest.mark.parametrize("call", LIST_CALLS.values(), ids=LIST_CALLS)
@pytest.mark.parametrize("mesh_shape", [(3,), (2, 2)])
def test_list_operators(call, mesh_shape):
    check_all(call, sample(2, 4), sample(2, 4), mesh_shape=mesh_shape, limit=10)


@pytest.mark.parametrize("call", LIST_WRITES.values(), ids=LIST_WRITES)
@pytest.mark.parametrize("mesh_shape", [(3,), (2, 2)])
def test_list_writes(call, mesh_shape):
    def written(a, b):
        call(a, b)
        return a, b

    check_all(written, sample(2, 4), sample(2, 4), mesh_shape=mesh_shape, limit=10, grad=False)


@pytest.mark.parametrize("placement", [S0, S1, Shard(1, period=2)], ids=str)
def test_list_operators_need_no_communication_forward_or_backward(placement):
    def call(a, b):
        return torch._foreach_addcmul(torch._foreach_sin([a, b]), [a, b], [b, b], 0.5)

    check(call, sample(5, 4), sample(5, 4), placements=[placement] * 2, strict=True)


OPTIMIZERS = {
    "SGD": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}),
    "AdamW": (torch.optim.AdamW, {"lr": 0.1, "amsgrad": True}),
    "Adagrad": (torch.optim.Adagrad, {"lr": 0.1}),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize("kind", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("alike", [True, False], ids=["gradients lie alike", "gradients differ"])
def test_optimizer_steps(optimizer, kind, alike):
    homes = [S0, S1, R, Shard(0, unit=5)] + ([] if alike else [None])
    grads = homes if alike else [P, R, S1, S0, None]
    values = [sample(5, 4) for _ in homes]
    steps = [[sample(5, 4) for _ in homes] for _ in range(3)]

    def train(mesh):
        results = []
        for sharded in (False, True):
            parameters = [
                torch.nn.Parameter(place(value, mesh, home if sharded else None))
                for value, home in zip(values, homes, strict=True)
            ]
            stepper = optimizer[0](parameters, **optimizer[1], **kind)
            for step in steps:
                for parameter, grad, where in zip(parameters, step, grads, strict=True):
                    parameter.grad = place(grad, mesh, where if sharded else None)
                with dtensor.strict() if alike else contextlib.nullcontext():
                    stepper.step()
            results.append([parameter.detach() for parameter in parameters])
        assert_same(results[1], results[0])

    on_mesh(train, (3,))


@pytest.mark.parametrize("foreach", [None, True])
def test_clipping_over_parameters_on_different_meshes(foreach):
    values = [sample(4, 6) for _ in range(4)]

    def clip(mesh):
        homes = [(mesh, [S0, S1]), (mesh["tp"], [S0]), (mesh["dp"], [P]), (mesh, None)]
        results = []
        for sharded in (False, True):
            parameters = []
            for value, (where, placements) in zip(values, homes, strict=True):
                grad = place(value, where, placements if sharded else None)
                parameters.append(torch.nn.Parameter(torch.zeros_like(grad)))
                parameters[-1].grad = grad
            norm = torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=foreach)
            results.append([norm, *(parameter.grad for parameter in parameters)])
        assert_same(results[1], results[0])

    on_mesh(clip, (2, 2), ("dp", "tp"))


def test_an_infinity_on_one_rank_is_found_on_all():
    value = torch.ones(4, 2)
    value[3, 0] = torch.inf

    def unscale(mesh):
        grad, found = place(value, mesh, S0), torch.zeros(1)
        torch._amp_foreach_non_finite_check_and_unscale_([grad], found, torch.tensor([0.5]))
        assert_same(grad, value / 2)
        return found.item()

    assert on_mesh(unscale) == [1, 1]
