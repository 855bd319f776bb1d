"""The ways round planning and the dispatcher give what the ordinary way gives."""

import gc
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from oracle import device_type, here, on_every_device, only_on_cpu
from torch import nn
from torch.testing import assert_close

import funcol
from dtensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    ShardingError,
    distribute_tensor,
    init_device_mesh,
)
from dtensor._runtime import calls as runtime
from dtensor.debug import CommDebugMode
from dtensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

pytestmark = on_every_device

PLACEMENTS = [Replicate(), Shard(0), Shard(1), Shard(1, period=2), Shard(0, unit=5), Partial()]
CALLS = {
    "neg": lambda x: -x,
    "add": lambda x: x + x,
    "add a number": lambda x: x + 2,
    "subtract a row": lambda x: x - here(torch.arange(6.0)),
    "multiply by a column": lambda x: x * here(torch.arange(5.0))[:, None],
    "divide": lambda x: x / 3.0,
    "index": lambda x: x[1:, None, ::2],
    "index by tensor": lambda x: x[torch.tensor([3, 1])],
    "index by flag": lambda x: x[True],
    "chunk": lambda x: x.chunk(2, 1)[1],
    "view": lambda x: x.view(5, 3, 2).transpose(0, 2).permute(1, 0, 2),
    "copying reshape": lambda x: x.transpose(0, 1).reshape(-1),
}
MORE_CALLS = {
    "index a row": lambda x: x[1],
    "index a column": lambda x: x[..., -2],
    "index all": lambda x: x[:],
    "unsqueeze": lambda x: x.unsqueeze(1),
    "squeeze": lambda x: x[:, :1].squeeze(),
    "flatten": lambda x: x.flatten() + x.t().flatten(),
    "keywords": lambda x: x.sum(dim=1, keepdim=True).transpose(dim0=0, dim1=1),
    "whole sum": lambda x: x.sum() + x.sum((0, 1)),
    "split": lambda x: torch.split(x, 4, 1)[1],
    "sum": lambda x: x.sum(1) + x.sum(0, True).sum(-1),
    "matrices": lambda x: x @ x.t() + x.mm(here(torch.ones(6, 5))),
    "matrix and vector": lambda x: x @ here(torch.arange(6.0)),
    "functions": lambda x: torch.cat((torch.add(x, x, alpha=2), torch.sub(3, x)), 1).mean(1),
}
ALL_CALLS = [pytest.param(call, id=name) for name, call in CALLS.items()] + [
    pytest.param(call, id=name, marks=pytest.mark.exhaustive) for name, call in MORE_CALLS.items()
]


@pytest.mark.parametrize("placement", PLACEMENTS, ids=str)
@pytest.mark.parametrize("call", ALL_CALLS)
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_a_repeated_call_gives_new_values_in_the_same_layout(call, placement, context):
    def run():
        mesh = init_device_mesh(device_type(), (3,))
        for _ in range(3):
            plain = here(torch.randn(5, 6))
            x = distribute_tensor(plain, mesh, [placement])
            ordinary = call(x)
            with context():
                result = call(x)
                assert_close(result.full_tensor(), call(plain))
            assert (result.placements, result.stride()) == (ordinary.placements, ordinary.stride())

    funcol.simulate(run, 3)


@pytest.mark.parametrize("written", ["base", "view"])
def test_autograd_sees_writes_across_a_view_made_without_it(written):
    def run():
        mesh = init_device_mesh(device_type(), (2,))
        for _ in range(3):
            base = distribute_tensor(torch.ones(4, 6), mesh, [Shard(0)])
            with torch.no_grad():
                view = base.view(4, 3, 2).transpose(1, 2).detach()
            gc.collect()
            target, saved = (base, view) if written == "base" else (view, base)
            loss = (saved * torch.ones((), requires_grad=True)).sum()
            target.add_(1)
            assert_close(saved.full_tensor(), here(torch.full(saved.shape, 2.0)))
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()

    funcol.simulate(run, 2)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("name", CALLS | MORE_CALLS)
def test_a_shortcut_learnt_without_gradients_loses_none_later(name, dim):
    call = (CALLS | MORE_CALLS)[name]

    def run():
        mesh, plain = init_device_mesh(device_type(), (2,)), here(torch.randn(5, 6))
        x = distribute_tensor(plain.clone(), mesh, [Shard(dim)])
        for grad_enabled in (False, False, False, True, True):
            with torch.set_grad_enabled(grad_enabled):
                assert_close(call(x).full_tensor(), call(plain))
        (expected,) = torch.autograd.grad(call(plain.requires_grad_()).square().sum(), plain)
        for _ in range(2):
            (grad,) = torch.autograd.grad(call(x.requires_grad_()).square().sum(), x)
            assert_close(grad.full_tensor(), expected)

    funcol.simulate(run, 2)


def test_repeated_views_keep_autograds_rules_for_writes():
    def writes(make):
        weight = make(torch.ones(4, 2)).requires_grad_()
        base = make(torch.zeros(4, 6))
        with torch.no_grad():
            view = base[:, 1:3]
        for target in (view, view.t().t()):
            with pytest.raises(RuntimeError, match="created in no_grad mode"):
                target.add_(weight)
        view.detach().add_(weight)
        base[:, 1:3].mul_(weight)
        with torch.inference_mode():
            assert not base[:, 1:3].is_inference()
        return base, *torch.autograd.grad(base.sum(), weight)

    def run():
        mesh = init_device_mesh(device_type(), (2,))
        for _ in range(3):
            found = writes(lambda plain: distribute_tensor(here(plain), mesh, [Shard(0)]))
            assert_close([each.full_tensor() for each in found], list(writes(here)))

    funcol.simulate(run, 2)


def test_repeated_calls_still_follow_autocast_and_check_indices():
    def run():
        mesh, plain = init_device_mesh(device_type(), (2,)), here(torch.randn(4, 4))
        x, w = (distribute_tensor(plain, mesh, [p]) for p in (Shard(0), Replicate()))
        for _ in range(3):
            assert (x @ w).dtype == torch.float32
            with torch.autocast(device_type(), torch.bfloat16):
                assert (x @ w).dtype == (x @ w).to_local().dtype == torch.bfloat16
            # Taken for a sequence, it would give no element.
            assert torch.tensor([w[0, 1]]).tolist() == [plain[0, 1].item()]
            with pytest.raises(IndexError):
                x[:, 4]

    funcol.simulate(run, 2)


def test_remembered_checks_pass_nothing_else():
    def run():
        mesh, rank = init_device_mesh(device_type(), (2,)), funcol.get_rank()
        plain = here(torch.arange(6.0).view(3, 2))
        parts = plain.chunk(2)
        for _ in range(2):
            x = DTensor.from_local(parts[rank], mesh, [Shard(0)], shape=(3, 2))
            assert_close(x.redistribute(mesh, [Shard(1)]).to_local(), plain[:, rank, None])
            for part, shape in ((parts[1 - rank], (3, 2)), (parts[rank], (3.0, 2))):
                with pytest.raises(ShardingError, match="shape"):
                    DTensor.from_local(part, mesh, [Shard(0)], shape=shape)
            with pytest.raises(ShardingError, match="out of range"):
                x.redistribute(mesh, [Shard(2)])
            lazy = (plain * 1j).conj()
            assert_close(DTensor.from_local(lazy, mesh, [Replicate()]).full_tensor(), plain * -1j)

    funcol.simulate(run, 2)


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_growing_cache_is_not_planned_for_again(ranks, dtype, is_masked, monkeypatch):
    made = []
    make_plan = runtime.make_plan
    monkeypatch.setattr(runtime, "make_plan", lambda call: made.append(call) or make_plan(call))

    def run():
        mesh = init_device_mesh(device_type(), (ranks,))
        plain = here(torch.randn(2, 3, 2, 8, dtype=dtype))
        cache = distribute_tensor(plain, mesh, [Shard(1)])
        for _ in range(12):
            token = here(torch.randn(2, 3, 1, 8, dtype=dtype))
            query = distribute_tensor(token, mesh, [Shard(1)])
            plain, cache = torch.cat((plain, token), 2), torch.cat((cache, query), 2)
            mask = here(torch.rand(2, 1, 1, plain.size(2)) < 0.9) if is_masked else None
            output = F.scaled_dot_product_attention(query, cache, cache, mask).full_tensor()
            assert_close(output, F.scaled_dot_product_attention(token, plain, plain, mask))
            assert (cache.placements, cache.stride()) == ((Shard(1),), plain.stride())
        wrong = distribute_tensor(torch.zeros(4, 3, 1, 8, dtype=dtype), mesh, [Shard(1)])
        with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
            torch.cat((cache, wrong), 2)

    funcol.simulate(run, ranks)
    if ranks == 2:  # Of four ranks, one has no head, and so no local result to read sizes from.
        assert len(made) <= 4


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("local", [None, True])
def test_sharded_layers_follow_new_inputs_and_weights(bias, local):
    def run():
        mesh = init_device_mesh(device_type(), (3,))
        plain, model = (
            here(nn.Sequential(nn.Linear(4, 2, bias), nn.Tanh(), nn.Linear(2, 5, bias)))
            for _ in "ab"
        )
        plan = {"0": ColwiseParallel(use_local_output=local), "2": RowwiseParallel()}
        parallelize_module(model, mesh, plan)
        with torch.no_grad():
            for _ in range(3):
                for expected, actual in zip(plain.parameters(), model.parameters(), strict=True):
                    actual.copy_(expected.normal_())
                x = here(torch.randn(2, 3, 4))
                output = model(x)
                assert not isinstance(output, DTensor)
                assert_close(output, plain(x))
            with CommDebugMode() as mode:
                model(x)
            assert mode.get_comm_counts() == {"all_reduce": 1}
            with torch.autocast(device_type(), torch.bfloat16):
                assert model(x).dtype == torch.bfloat16

    funcol.simulate(run, 3)


def test_repeated_calls_do_not_come_back_to_python(monkeypatch):
    def run():
        x = distribute_tensor(torch.randn(4, 6), init_device_mesh(device_type(), (1,)), [Shard(0)])

        def calls():
            return F.silu(torch.cat((x.view(4, 3, 2), x.reshape(4, 3, 2) * 2.0), 1))

        with torch.no_grad():
            expected = calls()
            calls()
            with monkeypatch.context() as patch:
                patch.setattr(runtime, "key_of", None)
                result = calls()
        assert_close(result.full_tensor(), expected.full_tensor())

    funcol.simulate(run, 1)


def test_results_are_the_same_without_the_compiled_module():
    only_on_cpu("The script names its device.")
    script = """
import sys
sys.modules["dtensor._interpreter"] = None
import torch, dtensor, funcol
from dtensor._runtime import compiled

@torch.no_grad()
def run():
    plain = torch.arange(24.0).view(4, 6)
    x = dtensor.distribute_tensor(plain, dtensor.init_device_mesh("cpu", (2,)), [dtensor.Shard(0)])
    return all(torch.equal((x[:, 1:] * 2).sin(), (plain[:, 1:] * 2).sin()) for _ in range(3))

print(compiled.is_available, funcol.simulate(run, 2))
"""
    ran = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120
    )
    assert ran.stdout == "False [True, True]\n", ran.stderr
