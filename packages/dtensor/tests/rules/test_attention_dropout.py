"""Fused attention with dropout gives one device's mask, with no communication."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from oracle import S0, S1, R, check, here, on_every_device
from test_attention_on_cuda import backward, efficient, forward
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = on_every_device


@contextlib.contextmanager
def on_the_cpu():
    """The memory-efficient operator, with a CPU kernel that also draws by position."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_efficient_attention", forward, "CPU")
        library.impl("_scaled_dot_product_efficient_attention_backward", backward, "CPU")
        yield lambda q, k, v, bias=None: efficient(q, k, v, bias, True, 0.25)[0]


@contextlib.contextmanager
def on_cuda(kernel):
    with sdpa_kernel(getattr(SDPBackend, f"{kernel}_ATTENTION")):
        yield lambda q, k, v, bias=None: F.scaled_dot_product_attention(q, k, v, bias, 0.25)


def gpu(*values):
    return pytest.param(*values, "cuda", marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("mesh_shape", "where"),
    [((2,), [S0]), ((4,), [S1]), ((2, 2), [S0, S1]), ((2, 2), [R, S1])],
    ids=["batch", "a rank with no head", "both", "replicas"],
)
@pytest.mark.parametrize(
    ("kernel", "has_bias", "device"),
    [
        *(("EFFICIENT", has_bias, "cpu") for has_bias in (False, True)),
        *(gpu("EFFICIENT", has_bias) for has_bias in (False, True)),
        *(gpu(kernel, False) for kernel in ("FLASH", "CUDNN")),
    ],
    indirect=["device"],
)
def test_values_gradients_and_generator(kernel, has_bias, device, mesh_shape, where):
    dtype, size = (torch.float64, 32) if device == "cpu" else (torch.bfloat16, 64)
    tensors = [here(torch.randn(2, 3, size, size, dtype=dtype) / 4) for _ in range(3 + has_bias)]

    def program(*operands):
        torch.manual_seed(3)
        return attend(*operands), torch.rand(3, device=device)

    with on_the_cpu() if device == "cpu" else on_cuda(kernel) as attend:
        placements = [where] * len(tensors)
        check(program, *tensors, mesh_shape=mesh_shape, placements=placements, strict=True)
