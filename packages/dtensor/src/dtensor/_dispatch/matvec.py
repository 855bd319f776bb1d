"""A linear layer on one token, where PyTorch's own kernel is slow.

On AMD processors PyTorch's BLAS, MKL, multiplies a matrix by a vector with its generic kernel,
which reads memory at about half the possible speed. Most of a decoding step is spent there.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear

from dtensor._layout.layout import Layout

try:
    from dtensor._matvec import multiply
except ImportError:
    is_available = False
else:
    is_available = torch.backends.mkl.is_available()

_FEWEST_WEIGHTS = 2**15  # A smaller matrix is likely to be in the cache, where nothing is gained.


def fastest_linear(tensor: Layout, weight: Layout) -> Callable[..., Tensor]:
    """`linear`, for the local tensors of such operands when gradients are off."""
    one_token = math.prod(tensor.shape[:-1]) == 1 and weight.ndim == 2
    large = math.prod(weight.shape) >= _FEWEST_WEIGHTS
    suits = one_token and large and tensor.dtype == weight.dtype == torch.float32
    return _on_one_token if is_available and suits else linear


def _on_one_token(vector: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    (rows, columns), shape = weight.shape, vector.shape
    if not (
        shape[-1] == columns
        and (bias is None or bias.dtype is torch.float32)
        and torch.get_num_threads() == 1
        and (matrix := _address(weight))
        and (values := _address(vector))
    ):
        return linear(vector, weight, bias)
    result = vector.new_empty(*shape[:-1], rows)
    multiply(matrix, values, result.data_ptr(), rows, columns)
    return result if bias is None else result.add_(bias)


def _address(tensor: Tensor) -> int:
    """Where the values lie in row-major order; 0 if they do not."""
    plain = type(tensor) is Tensor and tensor.is_cpu and not tensor.is_neg()
    return tensor.data_ptr() if plain and tensor.is_contiguous() else 0
