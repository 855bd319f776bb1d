"""Kernels for the products of a linear layer on few tokens, where PyTorch's own are slow.

On AMD processors PyTorch's BLAS, MKL, multiplies a matrix by a vector at about half the speed that
the memory allows. On some dozens of tokens it is a tenth to a fifth slower than ours. With several
hundred it is as fast, and is left to do the work.
"""

import math

import torch
from torch import Tensor

from dtensor._torch import is_traced

try:
    from dtensor._products import times_matrix, times_vector
except ImportError:
    is_available = False
else:
    is_available = torch.backends.mkl.is_available()

_FEWEST_WEIGHTS = 2**15  # A smaller matrix is likely to be in the cache, where nothing is gained.
_PLAIN = (Tensor, torch.nn.Parameter)
_FEW_TOKENS = range(4, 193)


def suit(tensor: Tensor, rows: int, depth: int, columns: int) -> bool:
    """Whether they suit a product of these global sizes. Its rows or its depth count the tokens."""
    if not is_available or tensor.dtype != torch.float32 or type(rows * depth * columns) is not int:
        return False
    if depth in _FEW_TOKENS and rows * columns >= _FEWEST_WEIGHTS:
        return True
    return (rows == 1 or rows in _FEW_TOKENS) and depth * columns >= _FEWEST_WEIGHTS


def linear(tensor: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    (columns, depth), (across, down) = weight.shape, weight.stride()
    result = _product(tensor.contiguous(), (depth, 1), weight, (down, across), depth, columns)
    if result is None:
        return torch.nn.functional.linear(tensor, weight, bias)
    return result if bias is None else result.add_(bias)


def mm(left: Tensor, right: Tensor) -> Tensor:
    result = _product(left, left.stride(), right, right.stride(), *right.shape)
    return left.mm(right) if result is None else result


def addmm(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
    result = _product(left, left.stride(), right, right.stride(), *right.shape)
    return bias.addmm(left, right) if result is None else result.add_(bias)


def _product(
    left: Tensor,
    left_steps: tuple[int, ...],
    right: Tensor,
    right_steps: tuple[int, ...],
    depth: int,
    columns: int,
) -> Tensor | None:
    """None where PyTorch has to do it: a graph would not record our kernels."""
    *leading, width = left.shape
    rows = math.prod(leading)
    if width != depth or not rows * depth * columns or torch.get_num_threads() != 1 or is_traced():
        return None
    # `suit` has seen their dtype.
    is_plain = type(left) in _PLAIN and type(right) in _PLAIN and left.is_cpu and right.is_cpu
    if not is_plain or left.is_neg() or right.is_neg():
        return None
    if rows == 1 and (left_steps[1], *right_steps) != (1, 1, depth):
        return None
    first, second, result = left.data_ptr(), right.data_ptr(), left.new_empty(*leading, columns)
    # A tensor that is known to be zero has no memory, and a new one may be fake.
    if not (first and second and type(result) is Tensor):
        return None
    if rows == 1:
        times_vector(second, first, result.data_ptr(), columns, depth)
    else:
        times_matrix(
            first, left_steps, second, right_steps, result.data_ptr(), rows, depth, columns
        )
    return result
