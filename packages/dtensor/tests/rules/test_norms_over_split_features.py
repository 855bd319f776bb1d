"""Norms whose normalized features are split, as they are for a norm across heads."""

import pytest
import torch
import torch.nn.functional as F
from oracle import (
    S0,
    S1,
    S2,
    R,
    assert_same,
    check,
    here,
    on_every_device,
    on_mesh,
    place,
    sample,
    whole,
)
from torch.utils._python_dispatch import TorchDispatchMode

from dtensor import DTensor, Shard
from dtensor._moves.share import Share
from dtensor._planning.call import Call
from dtensor._planning.plan import make_plan

pytestmark = on_every_device

aten = torch.ops.aten


class Sent(TorchDispatchMode):
    """Each collective, and how many numbers a rank gives it."""

    only_counts = True

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        name = func.overloadpacket.__name__
        if func.namespace.startswith("funcol") and name != "wait_tensor":
            self.calls.append((name, args[0].numel()))
        return func(*args, **(kwargs or {}))


ROWS = 20_000  # Sizes count in the planner's choices.
NORMS = {
    "layer": (lambda x, w, b: F.layer_norm(x, [6], w, b), "all_gather_into_tensor"),
    "rms": (lambda x, w, b: F.rms_norm(x, [6], w) + b, "all_reduce"),
    "by hand": (
        lambda x, w, b: w * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)) + b,
        "all_reduce",
    ),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(
    ("shard", "ways"), [(S0, 2), (Shard(0, unit=2), 2), (Shard(0, period=3), 2), (S0, 4)], ids=str
)
@pytest.mark.sampled
def test_each_direction_sends_one_collective_of_statistics(name, shard, ways):
    (norm, kind), tensors = NORMS[name], (sample(2, 3, 6), sample(6), sample(6))
    placements = [shard.along(2), shard, shard]
    assert check(norm, *tensors, placements=placements, mesh_shape=(ways,)) == (shard.along(2),)
    tensors = sample(2, ROWS // 2, 6), *tensors[1:]
    expected = norm(*(x.requires_grad_() for x in tensors))
    gradients = torch.autograd.grad(expected, tensors, expected.detach())

    def rank(mesh):
        leaves = [place(x, mesh, p) for x, p in zip(tensors, placements, strict=True)]
        with Sent() as forward:
            y = norm(*leaves)
        with Sent() as backward:
            grads = torch.autograd.grad(y, leaves, y.detach())
        assert_same([y, grads], [expected, gradients])
        return forward.calls, backward.calls

    there, back = (3 * ROWS, 2 * ROWS) if name == "layer" else (ROWS, ROWS)
    assert on_mesh(rank, (ways,))[0] == ([(kind, there)], [("all_reduce", back)])


@pytest.mark.parametrize("where", [[S0, S2], [S1, S2], [S2, S2]], ids=str)
def test_several_dimensions_and_plain_parameters(where):
    tensors = sample(3, 3, 5), sample(3, 5), sample(3, 5)
    options = {"placements": [where, None, None], "mesh_shape": (2, 2)}
    assert check(lambda x, w, b: F.layer_norm(x, [3, 5], w, b), *tensors, **options) == (*where,)


def test_split_parameters_alone_do_not_split_the_result():
    tensors = sample(3, 6), sample(6), sample(6)
    assert check(NORMS["layer"][0], *tensors, placements=[R, S0, S0]) == (R,)


def test_a_large_mean_does_not_cancel_the_variance():
    x = torch.randn(4, 64) + 1e4
    exact = F.layer_norm(x.double(), [64])

    def rank(mesh):
        return whole(F.layer_norm(place(x, mesh, S1), [64])).cpu()

    # The mean itself is rounded to float32, in steps of 1e-3.
    assert (on_mesh(rank, (3,))[0] - exact).abs().max() < 2e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_rounded_once(dtype):
    x, weight = here(torch.randn(3, 64) * 200).to(dtype), here(torch.randn(64)).to(dtype)
    expected = F.layer_norm(x.double(), [64], weight.double()).to(dtype)
    on_mesh(lambda mesh: assert_same(F.layer_norm(place(x, mesh, S1), [64], weight), expected))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_default_epsilon_of_rms_norm(dtype):
    x, weight = here(torch.randn(3, 8) * 1e-3).to(dtype), here(torch.randn(8)).to(dtype)
    expected = F.rms_norm(x, [8], weight)
    on_mesh(lambda mesh: assert_same(F.rms_norm(place(x, mesh, S1), [8], weight), expected))


@pytest.mark.parametrize("eps", [None, 0.5])
def test_the_fused_rms_norm(eps):
    def forward(x, w):
        return aten._fused_rms_norm(x * 1e-8, [6], w, eps)

    assert check(forward, sample(3, 6), sample(6), placements=[S1, S0], grad=False) == [(S1,), (R,)]


def test_the_backward_operator_of_the_fused_rms_norm():
    """Its kernel exists only on accelerators, so the rule's function is called as a rank would."""
    x, weight, grad = map(here, (sample(3, 5), sample(5), sample(3, 5)))
    rstd = (x.square().mean(1, keepdim=True) + 0.1).rsqrt()
    leaves = [x.clone().requires_grad_(), weight.clone().requires_grad_()]
    expected = torch.autograd.grad(F.rms_norm(leaves[0], [5], leaves[1], 0.1), leaves, grad)

    def rank(mesh):
        given = [place(*each) for each in ((grad, mesh, S1), (x, mesh, S1), (rstd, mesh, R))]
        given.append(place(weight, mesh, S0))

        def arguments(grad, x, rstd, weight):
            return grad, x, [5], rstd, weight, [True, True]

        layouts = arguments(*(each._layout for each in given))
        plan = make_plan(Call(aten._fused_rms_norm_backward.default, layouts, {}))
        assert plan.targets == plan.call.operands
        parts = arguments(*(each.to_local() for each in given))
        found = plan.signature.local(Share(plan, mesh.get_coordinate()), *parts)
        wanted = zip(expected, (S1, S0), strict=True)
        assert_same(found, [place(each, mesh, p).to_local() for each, p in wanted])

    on_mesh(rank)
