"""Grouped products of experts that are sharded by hand, and the counting that routers do."""

import pytest
import torch
from oracle import S0, S1, R, assert_same, check, check_all, here, on_every_device, on_mesh, place

from dtensor import Partial, Shard
from dtensor._rules import grouped
from dtensor.debug import CommDebugMode, explain

pytestmark = on_every_device

OFFSETS = torch.tensor([4, 4, 12], dtype=torch.int32)


def whole_numbers(*shape):
    """Their sums are exact in any order, and PyTorch's operator has no float64."""
    return torch.randint(-3, 4, shape).float()


def product(left, right):
    offsets = None if left.ndim == right.ndim == 3 else OFFSETS.to(left.device)
    return torch._grouped_mm(left, right, offs=offsets)


@pytest.mark.parametrize("mesh_shape", [(2,), (2, 2)])
@pytest.mark.parametrize(
    "shapes",
    [((12, 4), (3, 4, 8)), ((3, 8, 4), (4, 12)), ((4, 12), (12, 8)), ((3, 4, 8), (3, 8, 4))],
    ids=str,
)
def test_every_form_in_every_placement(shapes, mesh_shape):
    check_all(product, *(whole_numbers(*s) for s in shapes), mesh_shape=mesh_shape, limit=24)


@pytest.mark.parametrize(
    ("rows", "stack", "result"),
    [(R, S0, Partial()), (R, Shard(2), S1), (S1, S1, Partial()), (S0, R, S0)],
    ids=str,
)
def test_a_sharded_stack_needs_no_communication(rows, stack, result):
    operands = whole_numbers(12, 4), whole_numbers(3, 4, 8)
    found = check(
        product, *operands, mesh_shape=(3,), placements=[[rows], [stack]], strict="forward"
    )
    assert found == (result,)


@pytest.mark.parametrize("rows", [R, S0, S1], ids=str)
def test_a_stack_and_its_gradient_stay_split_by_expert(rows):
    operands = whole_numbers(12, 4).requires_grad_(), whole_numbers(3, 8, 4).requires_grad_()

    def rank(mesh):
        x, stack = place(operands[0], mesh, [rows]), place(operands[1], mesh, [S0])
        report = explain(lambda: torch.autograd.grad(product(x, stack.mT).square().sum(), stack))
        assert report.output[0].placements == (S0,)
        assert report.output[0].is_contiguous()
        assert not any(len(c.shape) == 3 or c.is_last_resort for c in report.collectives)

    on_mesh(rank)


def test_a_call_that_pytorch_refuses_raises_its_error():
    def rank(mesh):
        stack = place(whole_numbers(2, 4, 8).requires_grad_(), mesh, [S0])
        with pytest.raises(RuntimeError, match="batch sizes have to match"):
            product(here(whole_numbers(12, 4)), stack)

    on_mesh(rank)


@pytest.mark.parametrize(
    "bounds", [[(2, 5), (5, 5), (8, 11)], [(0, 0), (0, 12), (12, 12)]], ids=str
)
def test_pytorchs_kernel_serves_ranges_with_gaps(bounds):
    """A GPU takes this way, which reads no range on the host."""
    rows, stack, other = (here(whole_numbers(*s)) for s in ((12, 8), (3, 8, 16), (12, 16)))
    starts, stops = here(torch.tensor(bounds, dtype=torch.int32)).unbind(1)
    expected = torch.zeros_like(other)
    for matrix, (start, stop) in zip(stack, bounds, strict=True):
        expected[start:stop] = rows[start:stop] @ matrix
    outer = torch.stack([rows[start:stop].T @ other[start:stop] for start, stop in bounds])
    for dtype in (torch.float32, torch.bfloat16):
        x, w, y = (each.to(dtype) for each in (rows, stack, other))
        for way in (grouped.native_product, grouped.PRODUCT):
            assert_same(way(x, w, starts, stops), expected.to(dtype), exact=True)
        assert_same(grouped.native_outer(x, y, starts, stops), outer.to(dtype), exact=True)
        assert_same(grouped.OUTER(x, y, starts, stops, w), outer.to(dtype), exact=True)


def test_our_product_has_two_derivatives():
    operands = [here(torch.randn(s).double()).requires_grad_() for s in ((7, 3), (2, 3, 5))]
    bounds = here(torch.tensor([[1, 4], [3, 6]]))
    assert torch.autograd.gradcheck(lambda *x: grouped.PRODUCT(*x, *bounds), operands)
    assert torch.autograd.gradgradcheck(lambda *x: grouped.PRODUCT(*x, *bounds), operands)


@pytest.mark.parametrize("mesh_shape", [(3,), (2, 2)])
def test_counting(mesh_shape):
    ids, weights = torch.tensor([3, 0, 3, 5]), whole_numbers(4)
    options = {"mesh_shape": mesh_shape, "grad": False, "limit": 12}
    check_all(lambda x: torch.histc(x.view(2, 2), 4, 0, 4), ids.float(), **options)
    check_all(lambda x: torch.histc(x, 4), ids.float(), **options)
    check_all(lambda x: (x.bincount(), x.int().bincount(minlength=8)), ids, **options)
    check_all(torch.bincount, ids, weights, **options)


def test_each_rank_counts_its_own_tokens():
    def rank(mesh):
        ids = place(torch.tensor([3, 0, 3, 5]), mesh, [S0])
        with CommDebugMode() as mode:
            counts = torch.histc(ids.float(), 6, 0, 6), ids.bincount()
        assert [each.placements for each in counts] == [(Partial(),)] * 2
        assert dict(mode.get_comm_counts()) == {"all_reduce": 1}
        with pytest.raises(RuntimeError, match="non-negative"):
            (ids - 1).bincount()

    on_mesh(rank)
