"""Each fused attention kernel of the device, on parts and on whole tensors."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from oracle import S0, S1, S2, R, collectives, here, on_every_device, on_mesh, place
from torch.nn.attention import SDPBackend, sdpa_kernel

from dtensor import Shard

pytestmark = on_every_device

FLASH, EFFICIENT = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
CUDNN = SDPBackend.CUDNN_ATTENTION


class Case(NamedTuple):
    placements: tuple = (S1, S1, S1)
    ways: int = 2
    query_heads: int = 3
    causal: bool = False
    mask: tuple | None = None
    """Its batch and head sizes."""
    heads_inside: bool = False
    """Whether a token's heads lie together in memory, as after a model's projection."""
    moves: bool = False


CASES = {
    "uneven heads": Case(causal=True, heads_inside=True),
    "a rank with no head": Case(ways=4),
    "batch": Case((S0, S0, S0)),
    "grouped queries": Case((Shard(1, unit=3), S1, S1), query_heads=9, heads_inside=True),
    "plain keys and values": Case((S1, None, None), moves=True),
    "sequence": Case((S2, S2, R), causal=True, moves=True),
    "a plain mask": Case(mask=(2, 1)),
    "a mask for each head": Case(mask=(1, 3)),
}


def skip_unless_served(kernel, dtype, case, device):
    if device == "cpu":
        served = kernel == FLASH
    elif kernel == EFFICIENT:
        served = case.query_heads == 3
    else:
        served = dtype != torch.float32 and (kernel == CUDNN or case.mask is None)
    if not served:
        pytest.skip("The device has no such kernel for this call.")


def assert_near(actual, expected):
    """Within a few roundings of the largest value: a kernel's tiles depend on the shapes."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (actual - expected).abs().max() <= 4 * torch.finfo(
        actual.dtype
    ).eps * expected.abs().max()


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        (FLASH, torch.bfloat16),
        (FLASH, torch.float16),
        (EFFICIENT, torch.float16),
        (EFFICIENT, torch.float32),
        (CUDNN, torch.bfloat16),
    ],
    ids=lambda value: str(value).split(".")[1],
)
def test_values_and_gradients(kernel, dtype, case, device):
    skip_unless_served(kernel, dtype, case, device)
    # The memory-efficient kernel pads a mask and its statistics to a multiple of its own.
    length = 64 if kernel == CUDNN else 37
    q, k, v, seed = (
        here(torch.randn(2, heads, length, 64).to(dtype))
        for heads in (case.query_heads, 3, 3, case.query_heads)
    )
    mask = case.mask and here(torch.randn(*case.mask, length, length).to(dtype))
    options = {"attn_mask": mask, "is_causal": case.causal, "enable_gqa": case.query_heads > 3}

    def run(*tensors):
        if case.heads_inside:
            tensors = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors]
        leaves = [x.detach().requires_grad_() for x in tensors[:3]]
        with torch.no_grad():
            inferred = F.scaled_dot_product_attention(*leaves, **options)
        output = F.scaled_dot_product_attention(*leaves, **options)
        return inferred, output.detach(), *torch.autograd.grad(output, leaves, tensors[3])

    def rank(mesh):
        placements = (*case.placements, case.placements[0])
        placed = [place(x, mesh, p) for x, p in zip((q, k, v, seed), placements, strict=True)]
        results, counts = collectives(lambda: run(*placed))
        assert bool(counts) == case.moves
        for actual, wanted in zip(results, expected, strict=True):
            assert_near(actual if type(actual) is torch.Tensor else actual.full_tensor(), wanted)

    with sdpa_kernel(kernel):
        expected = run(q, k, v, seed)
        on_mesh(rank, (case.ways,))


@pytest.mark.parametrize("placement", [S1, S2, None], ids=str)
def test_a_learned_bias_gets_its_gradient(placement, device):
    tensors = [here(torch.randn(2, 3, 21, 16)) for _ in range(3)] + [
        here(torch.randn(1, 3, 21, 21))
    ]

    def gradients(*given):
        leaves = [x.detach().requires_grad_() for x in given]
        return torch.autograd.grad(F.scaled_dot_product_attention(*leaves).square().sum(), leaves)

    def rank(mesh):
        placed = [place(x, mesh, p) for x, p in zip(tensors, [S1] * 3 + [placement], strict=True)]
        for actual, wanted in zip(gradients(*placed), expected, strict=True):
            whole = actual if type(actual) is torch.Tensor else actual.full_tensor()
            torch.testing.assert_close(whole, wanted)

    with sdpa_kernel(SDPBackend.MATH if device == "cpu" else EFFICIENT):
        expected = gradients(*tensors)
        on_mesh(rank)
