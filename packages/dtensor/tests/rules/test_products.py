"""Linear layers on few tokens, which have kernels of their own on AMD processors."""

import copy
import itertools

import pytest
import torch
from oracle import device_type, here, on_every_device, whole
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import funcol
from dtensor import Shard, distribute_tensor, init_device_mesh
from dtensor._rules import products
from dtensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

pytestmark = on_every_device

STRIDES = {
    "rows": lambda x: x,
    "columns": lambda x: x.t().contiguous().t(),
    "unaligned": lambda x: nn.functional.pad(x, (1, 2), value=torch.nan)[:, 1:-2],
    "spaced": lambda x: torch.stack((x, x * torch.nan), 2)[..., 0],
    "repeated row": lambda x: x[:1].expand_as(x),
    "repeated column": lambda x: x[:, :1].expand_as(x),
}


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The names of the kernels that ran."""
    names = []
    for name in ("times_vector", "times_matrix") if products.has_avx2 else ():

        def noted(*args, name=name, kernel=getattr(products._kernels, name)):  # noqa: B008
            names.append(name)
            kernel(*args)

        monkeypatch.setattr(products._kernels, name, noted)
    return names


def has_kernels():
    return products.is_available and device_type() == "cpu"


def whole_numbers(*shape):
    """Their sums are exact in any order."""
    return here(torch.randint(-2, 3, shape).float())


def plain_and_sharded(width, hidden, bias=True, ranks=3):
    torch.set_num_threads(1)
    model = here(nn.Sequential(nn.Linear(width, hidden, bias), nn.Linear(hidden, width, bias)))
    for parameter in model.parameters():
        parameter.data = whole_numbers(*parameter.shape)
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    mesh = init_device_mesh(device_type(), (ranks,))
    return copy.deepcopy(model), parallelize_module(model, mesh, plan)


@pytest.mark.parametrize(("first", "second"), list(itertools.product(STRIDES, repeat=2)))
def test_products_are_exact_at_every_edge_of_a_tile(first, second, calls):
    torch.manual_seed(0)
    sizes = [(rows, 7, 33) for rows in range(1, 17)] + [(7, 5, columns) for columns in range(1, 34)]
    sizes += [(9, depth, 35) for depth in (1, 2, 3, 4, 255, 256, 257, 515)] + [(8, 131, 1100)]
    for rows, depth, columns in sizes:
        left = STRIDES[first](whole_numbers(rows, depth))
        right = STRIDES[second](whole_numbers(depth, columns))
        left[-1, 0] = torch.inf if rows % 2 else 1
        mm = products.mm if products.is_available else torch.mm
        expected = (left[:, :, None] * right).sum(1)
        assert_close(mm(left, right), expected, rtol=0, atol=0, equal_nan=True)
    assert calls.count("times_matrix") == (len(sizes) - 1) * has_kernels()  # But for one row.


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    ("tokens", "width", "hidden"),
    [((2, 64), 256, 384), ((5,), 203, 331), ((3, 1, 7), 9, 4001), ((4,), 20_000, 2)],
    ids=["whole tiles", "uneven", "narrow", "an empty shard"],
)
@pytest.mark.sampled
def test_layers_and_their_gradients_are_exact(tokens, width, hidden, bias, calls):
    def run():
        plain, model = plain_and_sharded(width, hidden, bias)
        dense, other = whole_numbers(2, *tokens, width)
        strided = whole_numbers(*tokens, width, 2)[..., 0]
        for x, grad in ((dense, other), (strided, strided), (dense, other[..., :1])):
            found = []
            for each in (plain, model):
                output = each(leaf := x.detach().requires_grad_())
                wanted = [leaf, *each.parameters()]
                grads = torch.autograd.grad(output, wanted, grad.expand_as(output))
                with torch.no_grad():
                    found.append([output, each(x), *grads])
            for expected, tensor in zip(*found, strict=True):
                assert torch.equal(whole(tensor), expected)

    funcol.simulate(run, 3)
    assert bool(calls) == has_kernels()


def test_a_long_sum_keeps_its_accuracy():
    torch.manual_seed(0)
    left, right = here(torch.randn(5, 25_000)), here(torch.randn(25_000, 40))
    exact = left.double() @ right.double()
    mm = products.mm if products.is_available else torch.mm
    assert_close(mm(left, right).double(), exact, rtol=0, atol=2e-6 * exact.abs().max().item())


def test_what_watches_or_changes_only_the_backward_pass_has_its_effect():
    def run():
        found, x = [], whole_numbers(8, 256).requires_grad_()
        grad = whole_numbers(8, 256)
        for model in plain_and_sharded(256, 256, ranks=1):
            first, second, wanted = model(x), model(x), [x, *model.parameters()]
            with FlopCounterMode(display=False) as counter:
                torch.autograd.grad(first, wanted, grad)
            with torch.autocast(device_type(), torch.bfloat16):
                rounded = torch.autograd.grad(second, wanted, grad)
            found.append([counter.get_total_flops(), *map(whole, rounded)])
        assert_close(found[1], found[0], rtol=0, atol=0)

    funcol.simulate(run, 1)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("width", "hidden"), [(256, 384), (203, 331), (7, 5001)])
def test_layers_on_one_token_are_right_and_repeat_their_bits(width, hidden, bias, calls):
    @torch.no_grad()
    def run():
        torch.set_num_threads(1)
        model = here(nn.Sequential(nn.Linear(width, hidden, bias), nn.Linear(hidden, width, bias)))
        exact = copy.deepcopy(model).double()
        plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
        parallelize_module(model, init_device_mesh(device_type(), (3,)), plan)
        values = here(torch.randn(2 * width + 1))
        unaligned, strided = values[1 : width + 1], values[None, 1::2]
        infinite = here(torch.zeros(1, 1, width).index_fill(2, torch.tensor(width - 1), torch.inf))
        for x in (values[None, None, :width], unaligned, strided):
            first = model(x)
            assert_close(first, exact(x.double()).float())
            assert torch.equal(model(x), first)
        assert_close(model[0](infinite).full_tensor(), exact[0](infinite.double()).float())
        for wrong in (values, values[:width].double()):
            with pytest.raises(RuntimeError):
                model(wrong)

    funcol.simulate(run, 3)
    assert set(calls) == ({"times_vector"} if has_kernels() else set())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_one_token_times_a_weight_that_lies_either_way_is_rounded_once(dtype, calls):
    @torch.no_grad()
    def run():
        torch.set_num_threads(1)
        mesh = init_device_mesh(device_type(), (2,))
        x, bias = whole_numbers(1, 700).to(dtype) * 8, whole_numbers(301).to(dtype)
        for strided in (STRIDES["rows"], STRIDES["columns"]):
            weight = strided(whole_numbers(700, 301).to(dtype) * 3)
            sharded = distribute_tensor(weight, mesh, [Shard(1)])
            exact = torch.addmm(bias.double(), x.double(), weight.double()).to(dtype)
            assert torch.equal(whole(torch.addmm(bias, x, sharded)), exact)
            assert torch.equal(whole(nn.functional.linear(x, sharded.t(), bias)), exact)
            two = torch.cat([x, -x])  # Its call differs from those in sizes alone.
            assert_close(whole(nn.functional.linear(two, sharded.t(), bias))[:1], exact)

    funcol.simulate(run, 2)
    is_ours = has_kernels() or (
        products.has_avx2 and device_type() == "cpu" and dtype.itemsize == 2
    )
    assert calls == ["times_vector"] * 8 * is_ours
