"""A plain tensor that meets a DTensor counts as replicated, and gets a plain gradient."""

import pytest
import torch
from oracle import (
    S0,
    S1,
    P,
    assert_same,
    check,
    collectives,
    here,
    on_every_device,
    on_mesh,
    place,
    sample,
)

pytestmark = on_every_device


def written_before_and_after(x, w):
    h = w * 1
    first = x + h
    h.mul_(2)
    return first + x * h


def copied_into_a_plain_buffer(x, w):
    buffer = w.repeat(4, 1)
    buffer[1:] = x
    return buffer * buffer


def added_to_a_plain_tensor(x, w):
    total = w * 2
    total += x.sum(0)
    return total * x


def used_plainly_too(x, w):
    h = w.sin()
    return (x * h).sum() + h.cos().sum()


USES = {
    "broadcast": lambda x, w: x * w,
    "first": lambda x, w: w - x,
    "product": lambda x, w: x @ w,
    "views": lambda x, w: x[:, :2] * w[:2] + x[:, 2:] * w.view(2, 2)[1],
    "one of several results": lambda x, w: x[:, :2] * w.exp().chunk(2)[1],
    "in a list": lambda x, w: torch.cat([x, w[None]]),
    "no rule": lambda x, w: torch.linalg.cross(x[:, :3], w[None, :3]),
    "written to a DTensor": lambda x, w: (x * 1).mul_(w),
    "written before and after": written_before_and_after,
    "copied into a plain buffer": copied_into_a_plain_buffer,
    "added to a plain tensor": added_to_a_plain_tensor,
    "used plainly too": used_plainly_too,
}


@pytest.mark.parametrize("placement", [S0, S1, P], ids=str)
@pytest.mark.parametrize("fn", USES.values(), ids=USES)
def test_values_and_plain_gradients(fn, placement):
    check(fn, sample(3, 4), sample(4), placements=[placement, None])


def test_the_gradients_of_several_uses_are_reduced_together():
    def rank(mesh):
        x, w = here(torch.ones(2, 3, 4, requires_grad=True)), place(torch.ones(4, 6), mesh, S1)
        loss = (x @ w).sum() + (x @ w).sum() + (x @ w).sum()
        assert collectives(loss.backward)[1] == {"all_reduce": 1}
        assert_same(x.grad, torch.full_like(x, 18))

    on_mesh(rank)


def test_second_gradients():
    x, w = sample(3, 4), sample(4)

    def gradients(x):
        leaf = w.clone().requires_grad_()
        (first,) = torch.autograd.grad(((x * leaf) ** 3).sum(), leaf, create_graph=True)
        (second,) = torch.autograd.grad(first.square().sum(), leaf)
        assert type(first) is type(second) is torch.Tensor
        return first, second

    on_mesh(lambda mesh: assert_same(gradients(place(x, mesh, S0)), gradients(x)))


def test_an_optimizer_steps_plain_and_sharded_parameters():
    x, w, b = sample(5, 4), sample(4, 3), sample(3)

    def train(x, w):
        parameters = [torch.nn.Parameter(w.clone()), torch.nn.Parameter(b.clone())]
        optimizer = torch.optim.Adam(parameters, lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            (x @ parameters[0] + parameters[1]).square().mean().backward()
            optimizer.step()
        assert type(parameters[1].grad) is torch.Tensor
        return parameters

    expected = train(x, w)
    on_mesh(lambda mesh: assert_same(train(place(x, mesh, S0), place(w, mesh, S1)), expected))


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b.t()

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return grad * b.t(), (grad * a).t()


def test_a_plain_input_of_an_autograd_function_gets_a_plain_gradient():
    check(Product.apply, sample(4, 6), sample(6, 4), placements=[S0, None])
