"""The products of a linear layer on few tokens, where PyTorch's own kernels are slow.

On AMD processors PyTorch's BLAS, MKL, multiplies a matrix by a vector at about half the speed that
the memory allows. On some dozens of tokens it is a tenth to a fifth slower than ours. With several
hundred it is as fast, and is left to do the work.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear

from dtensor._layout.layout import Layout
from dtensor._torch import is_ordinary

try:
    from dtensor._products import times_matrix, times_vector
except ImportError:
    is_available = False
else:
    is_available = torch.backends.mkl.is_available()

_FEWEST_WEIGHTS = 2**15  # A smaller matrix is likely to be in the cache, where nothing is gained.
_FEW_TOKENS = range(4, 193)


def fastest_linear(tensor: Layout, weight: Layout) -> Callable[..., Tensor]:
    """`linear`, for the local tensors of such operands. Autograd may not see it."""
    tokens = _tokens(tensor, weight)
    return _linear if tokens == 1 or tokens in _FEW_TOKENS else linear


def fastest_mm(tensor: Layout, weight: Layout) -> Callable[[Tensor, Tensor], Tensor]:
    """`mm`, for the local products that give the gradients of such a layer."""
    return _mm if _tokens(tensor, weight) in _FEW_TOKENS else torch.mm


def _tokens(tensor: Layout, weight: Layout) -> int:
    """How many the layer has; 0 if our kernels do not suit it."""
    tokens, weights = math.prod(tensor.shape[:-1]), math.prod(weight.shape)
    if not is_available or type(tokens * weights) is not int or weights < _FEWEST_WEIGHTS:
        return 0
    return tokens if weight.ndim == 2 and tensor.dtype == weight.dtype == torch.float32 else 0


def _linear(tensor: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    (rows, columns), shape = weight.shape, tensor.shape
    if not (
        shape[-1] == columns
        and (bias is None or bias.dtype is torch.float32)
        and torch.get_num_threads() == 1
        and (matrix := _address(weight))
        and (values := _address(tensor))
        and weight.is_contiguous()
        and tensor.is_contiguous()
        and (target := _address(result := tensor.new_empty(*shape[:-1], rows)))
    ):
        return linear(tensor, weight, bias)
    if (tokens := tensor.numel() // columns) == 1:
        times_vector(matrix, values, target, rows, columns)
    else:
        times_matrix(values, (columns, 1), matrix, (1, columns), target, tokens, columns, rows)
    return result if bias is None else result.add_(bias)


def _mm(left: Tensor, right: Tensor) -> Tensor:
    (rows, depth), (height, columns) = left.shape, right.shape
    if not (
        depth == height
        and torch.get_num_threads() == 1
        and (first := _address(left))
        and (second := _address(right))
        and (target := _address(result := left.new_empty(rows, columns)))
    ):
        return left.mm(right)
    times_matrix(first, left.stride(), second, right.stride(), target, rows, depth, columns)
    return result


def _address(tensor: Tensor) -> int:
    """Where the first of its float32 values lies; 0 if it has none that a kernel can read."""
    plain = type(tensor) is Tensor and tensor.is_cpu and is_ordinary(tensor) and not tensor.is_neg()
    return tensor.data_ptr() if plain and tensor.dtype is torch.float32 and tensor.numel() else 0
