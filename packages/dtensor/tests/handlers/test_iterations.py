"""Products that take one matrix twice, inside an optimizer's step and outside it."""

import pytest
import torch
from oracle import S0, S1, R, assert_same, on_every_device, on_mesh, place, sample, whole
from torch.utils._python_dispatch import TorchDispatchMode

import dtensor

pytestmark = on_every_device


class Traffic(TorchDispatchMode):
    """The bytes of each collective: of its operand or its result, whichever is larger."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if dtensor.DTensor in types:
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        if "funcol" in func.namespace and any(k in func.name() for k in ("all_", "reduce")):
            self.sizes.append(max(args[0].nbytes, result.nbytes))
        return result


@pytest.mark.parametrize("shape", [(64, 64), (192, 64), (64, 192), (16, 512)], ids=str)
@pytest.mark.parametrize("placements", [[S0, R], [S1, R], [S0, S0], [S0, S1]], ids=str)
@pytest.mark.sampled
def test_muon_sends_about_its_matrix_once(shape, placements):
    # Whole numbers, so that the first norm does not depend on the order of its sum.
    grad = torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(0)).float()

    def step(mesh, where):
        parameter = torch.nn.Parameter(place(torch.zeros(shape), mesh, where))
        parameter.grad = place(grad, mesh, where)
        optimizer = torch.optim.Muon([parameter], lr=1, momentum=0.5)
        with Traffic() as traffic:
            optimizer.step()
        optimizer.step()
        return parameter.detach(), traffic.sizes

    def rank(mesh):
        (expected, _), (found, sizes) = step(mesh, None), step(mesh, placements)
        splits = [placement.dim for placement in placements if placement != R]
        assert sum(sizes) <= 8 + grad.nbytes * (1.5 if len(splits) == 2 else 1)
        if all(shape[dim] > min(shape) for dim in splits):  # Each round reduces a small square.
            assert sizes[1:] == [min(shape) ** 2 * 2] * 5
            assert (found.full_tensor() - expected).norm() < 0.05 * expected.norm()
        else:  # A norm and two gathers in bfloat16, each of which may take two steps.
            assert 3 <= len(sizes) <= 1 + 2 * len(splits)
            assert_same(found, expected, exact=True)

    on_mesh(rank, (2, 2))


class Stepping(torch.optim.Optimizer):
    def __init__(self, parameter):
        super().__init__([parameter], {})

    @torch.no_grad()
    def step(self, work):
        return work()


PRODUCTS = {
    "with its transpose": (lambda x, y: x @ x.T, True),
    "the other way round": (lambda x, y: x.T @ x, True),
    "with itself": (lambda x, y: torch.addmm(x, x, x, beta=2, alpha=3), True),
    "beside another": (lambda x, y: torch.addmm(x, whole(y), x), True),
    "of two matrices": (lambda x, y: x @ y.T, False),
    "of two parts of one": (lambda x, y: x[:, :128] @ x[:, 128:].T, False),
}


@pytest.mark.parametrize(("product", "is_round"), PRODUCTS.values(), ids=PRODUCTS)
def test_only_a_step_gathers_for_later_rounds(product, is_round):
    values = sample(256, 256), sample(256, 256)

    def rank(mesh):
        x, y = (place(value, mesh, S0) for value in values)
        optimizer = Stepping(torch.nn.Parameter(x))
        for _ in range(2):
            inside, outside = optimizer.step(lambda: product(x, y)), product(x, y)
            assert_same([inside, outside], [product(*values)] * 2)
            assert (inside.placements == (R,)) == is_round
            assert outside.placements != (R,)
        with dtensor.strict(), pytest.raises(dtensor.ShardingError, match=r"aten\.mm"):
            optimizer.step(lambda: x @ x.T)

    on_mesh(rank)
