"""A collective's gradient is that of the sum of all ranks' losses, as one process computes it."""

import pytest
import torch
from gpus import on_device

import funcol

GROUP = (2, 0, 1)
SIZES = [1, 0, 3]
SENT = [[1, 1, 2], [4, 0, 0], [0, 3, 1]]
REDUCERS = {
    "sum": lambda parts: torch.stack(parts).sum(0),
    "avg": lambda parts: torch.stack(parts).mean(0),
    "product": lambda parts: torch.stack(parts).prod(0),
    "min": lambda parts: torch.stack(parts).amin(0),
    "max": lambda parts: torch.stack(parts).amax(0),
}
CASES = [(kind, reduction) for kind in ("all_reduce", "reduce_scatter") for reduction in REDUCERS]
CASES += [("all_gather", None), ("all_to_all", None), ("broadcast", None)]


def on_a_rank(kind, reduction, x, index):
    if kind == "all_reduce":
        return funcol.all_reduce(x, reduction, GROUP)
    if kind == "reduce_scatter":
        return funcol.reduce_scatter_tensor(x, reduction, -1, GROUP, sizes=SIZES)
    if kind == "all_gather":
        return funcol.all_gather_tensor(x[:, : SIZES[index]], 1, GROUP, sizes=SIZES)
    if kind == "all_to_all":
        return funcol.all_to_all_single(x, [row[index] for row in SENT], SENT[index], GROUP)
    return funcol.broadcast(x, 1, GROUP)


def in_one_process(kind, reduction, xs, index):
    if kind == "all_reduce":
        return REDUCERS[reduction](xs)
    if kind == "reduce_scatter":
        return REDUCERS[reduction](xs).split(SIZES, -1)[index]
    if kind == "all_gather":
        return torch.cat([x[:, :length] for x, length in zip(xs, SIZES, strict=True)], 1)
    if kind == "all_to_all":
        return torch.cat([x.split(rows)[index] for x, rows in zip(xs, SENT, strict=True)])
    return xs[1] + 0 * xs[index]


def make_input(index, device="cpu"):
    # Few values, so that there are ties for min and max, and zeros for product.
    values = torch.randint(-1, 3, (4, 4), generator=torch.Generator().manual_seed(index))
    return values.to(device, torch.float64).requires_grad_()


def loss(result, index):
    return (result + index).sin().sum()


def two_gradients(total, xs):
    first = torch.autograd.grad(total, xs, create_graph=True)
    second = torch.autograd.grad(sum(grad.square().sum() for grad in first), xs)
    return [(a.detach(), b) for a, b in zip(first, second, strict=True)]


def gradients_on_a_rank(kind, reduction, device):
    index = GROUP.index(funcol.get_rank())
    x = make_input(index, device)
    return two_gradients(loss(on_a_rank(kind, reduction, x, index), index), [x])[0]


@pytest.mark.parametrize(("kind", "reduction"), CASES)
def test_first_and_second_gradients(run, device, kind, reduction):
    xs = [make_input(index) for index in range(3)]
    total = sum(loss(in_one_process(kind, reduction, xs, index), index) for index in range(3))
    results = run(3, on_device, device, gradients_on_a_rank, kind, reduction, device)
    torch.testing.assert_close([results[rank] for rank in GROUP], two_gradients(total, xs))


def without_gradients():
    weight = torch.nn.Parameter(torch.ones(2))
    with torch.no_grad():
        quiet = funcol.all_reduce(weight, "sum", (0, 1))
    with torch.inference_mode():
        inferred = funcol.all_reduce(weight * 2, "sum", (0, 1)).view(2, 1) + 1
    return quiet.requires_grad, quiet.tolist(), inferred.tolist()


def test_no_grad_and_inference_mode(run):
    assert run(2, without_gradients) == [(False, [2.0, 2.0], [[5.0], [5.0]])] * 2


def write_to_the_result():
    x = torch.ones(2, requires_grad=True)
    result = funcol.wait_tensor(funcol.all_reduce(x, "sum", (0, 1)))
    result.mul_(3).sum().backward()
    return x.grad.tolist()


def test_a_result_can_be_written_in_place(run):
    assert run(2, write_to_the_result) == [[6.0, 6.0]] * 2
