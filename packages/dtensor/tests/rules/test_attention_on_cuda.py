"""The rules of CUDA's attention operators. No CUDA kernel runs here.

Their plans are checked on metadata. The ranks' own work is checked with a stand-in for the
memory-efficient kernel, written below for the CPU.
"""

import functools

import pytest
import torch
from oracle import S0, S1, S2, R, assert_same, check, check_all, on_mesh, place, sample

from dtensor import Shard
from dtensor._layout.layout import Layout
from dtensor._planning.call import Call
from dtensor._planning.plan import make_plan

aten = torch.ops.aten
efficient = aten._scaled_dot_product_efficient_attention


def flash(q, k, v, bias, p):
    out, lse, cum_q, cum_k, max_q, max_k, seed, offset, _ = yield (
        aten._scaled_dot_product_flash_attention,
        (q, k, v, p, True),
    )
    rest = (cum_q, cum_k, max_q, max_k, p, True, seed, offset)
    yield aten._scaled_dot_product_flash_attention_backward, (out, q, k, v, out, lse, *rest)


def memory_efficient(q, k, v, bias, p):
    out, lse, seed, offset = yield efficient, (q, k, v, bias, True, p)
    rest = (seed, offset, p, [True] * 4)
    yield (
        aten._scaled_dot_product_efficient_attention_backward,
        (out, q, k, v, bias, out, lse, *rest),
    )


def cudnn(q, k, v, bias, p):
    out, lse, cum_q, cum_k, max_q, max_k, seed, offset, _ = yield (
        aten._scaled_dot_product_cudnn_attention,
        (q, k, v, bias, True, p),
    )
    rest = (seed, offset, bias, cum_q, cum_k, max_q, max_k, p, False)
    yield aten._scaled_dot_product_cudnn_attention_backward, (out, q, k, v, out, lse, *rest)


def layout(mesh, placement, *shape):
    return Layout.like(torch.empty(shape, dtype=torch.half, device="meta"), mesh).placed(
        [placement], [0]
    )


def plans(kernel, *operands):
    """Those of the forward operator, and of the backward one on its results."""
    calls, results, found = kernel(*operands), None, []
    for _ in range(2):
        op, args = calls.send(results)
        found.append(make_plan(Call(op.default, args, {})))
        results = found[-1].results
    return found


@pytest.mark.parametrize("p", [0.0, 0.1])
@pytest.mark.parametrize("by", ["batch", "head"])
@pytest.mark.parametrize(("kernel", "group"), [(flash, 3), (memory_efficient, 1), (cudnn, 3)])
def test_plans_move_nothing(kernel, group, by, p):
    queries, keys = (S0, S0) if by == "batch" else (Shard(1, unit=group), S1)

    def rank(mesh):
        q, k = layout(mesh, queries, 3, 3 * group, 5, 8), layout(mesh, keys, 3, 3, 7, 8)
        bias = layout(mesh, queries, 3, 3 * group, 5, 7)
        forward, backward = plans(kernel, q, k, k, bias, p)
        for plan in (forward, backward):
            assert plan.signature is not None
            assert plan.targets == plan.call.operands
        assert [x.placements for x in forward.results[:2]] == [q.placements] * 2
        assert [x.placements for x in backward.results[:3]] == [x.placements for x in (q, k, k)]

    on_mesh(rank)


@pytest.mark.parametrize("p", [0.0, 0.1])
@pytest.mark.parametrize("kernel", [flash, memory_efficient, cudnn])
def test_a_sharded_sequence_stays_unless_the_kernel_draws(kernel, p):
    def rank(mesh):
        x = layout(mesh, S2, 1, 1, 500, 64)
        for plan in plans(kernel, x, x, x, None, p):
            assert plan.signature is not None
            operands = [target for target in plan.targets if target.shape == x.shape]
            assert {target.placements[0].is_shard(2) for target in operands} == {p == 0}

    on_mesh(rank)


def attend(q, k, v, bias, p, seed):
    weights = (q @ k.mT + (0 if bias is None else bias)).softmax(-1)
    kept = torch.rand(weights.shape, generator=torch.Generator().manual_seed(int(seed))) >= p
    return (weights * kept / (1 - p)) @ v


def forward(q, k, v, bias, compute_log_sumexp, p=0.0, is_causal=False):
    assert q.numel() > 0
    assert bias is None or all(step % 8 == 0 for step in bias.stride()[:-1])
    seed = torch.randint(2**31, ()) if p else torch.tensor(0)
    padded = torch.zeros(*q.shape[:2], 32 if compute_log_sumexp else 0)
    return attend(q, k, v, bias, p, seed), padded, seed, torch.tensor(0)


def backward(grad, q, k, v, bias, out, lse, seed, offset, p, mask, is_causal=False):
    weights = (q @ k.mT + (0 if bias is None else bias)).softmax(-1)
    kept = torch.rand(weights.shape, generator=torch.Generator().manual_seed(int(seed))) >= p
    of_weights = grad @ v.mT * kept / (1 - p)
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    of_values = (weights * kept / (1 - p)).mT @ grad
    return of_scores @ k, of_scores.mT @ q, of_values, of_scores if mask[3] else None


@pytest.fixture
def _stand_in():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_efficient_attention", forward, "CPU")
        library.impl("_scaled_dot_product_efficient_attention_backward", backward, "CPU")
        yield


@pytest.mark.usefixtures("_stand_in")
def test_values_and_gradients_with_a_bias():
    def fn(q, k, v, bias):
        return efficient(q, k, v, bias[..., :5], True)[0]

    tensors = [sample(2, 3, length, 4) / 8 for length in (3, 5, 5)] + [sample(2, 3, 3, 8) / 8]
    for placement in (S0, S1):
        check(fn, *tensors, placements=[placement] * 4, mesh_shape=(4,), strict=True)
    check_all(fn, *tensors, mesh_shape=(2, 2), limit=8)


@pytest.mark.usefixtures("_stand_in")
@pytest.mark.parametrize("heads", [1, 2], ids=["a rank with no head", "a head a rank"])
def test_dropout_agrees_between_replicas_and_with_its_gradient(heads):
    zeros = torch.zeros(2, heads, 32, 32, dtype=torch.float64)
    identity = torch.eye(32, dtype=torch.float64).expand_as(zeros).clone().requires_grad_()

    def rank(mesh):
        torch.manual_seed(1)
        put = functools.partial(place, mesh=mesh)
        q, v = put(zeros, arrangement=[R, S1]), put(identity, arrangement=[R, S1])
        first, second = (efficient(q, q, v, None, True, 0.25)[0] for _ in range(2))
        # A gradient that lies otherwise must not change how the work, and the mask, is divided.
        first.backward(put(identity.detach(), arrangement=[S0, S0]))
        assert_same(v.grad, first.full_tensor().mT.detach())
        return first.full_tensor() != 0, second.full_tensor() != 0, torch.rand(())

    found = on_mesh(rank, (2, 2))
    for other in found[1:]:
        assert_same(other, found[0], exact=True)
    first, second, _ = found[0]
    assert first.double().mean().item() == pytest.approx(0.75, abs=0.04)
    independent = pytest.approx(0.75**2 + 0.25**2, abs=0.05)
    assert (first == second).double().mean().item() == independent
    if heads == 2:
        assert (first[:, 0] == first[:, 1]).double().mean().item() == independent
