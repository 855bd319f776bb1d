"""Kernels for the products of a linear layer on few tokens, where PyTorch's own are slow.

On AMD processors PyTorch's BLAS, MKL, multiplies a float32 matrix by a vector at about half the
speed that the memory allows. On some dozens of tokens it is a tenth to a fifth slower than ours.
With several hundred it is as fast, and is left to do the work. One token in bfloat16 is ours
wherever there is AVX2.
"""

import math
from typing import Any

import torch
from torch import Tensor

from dtensor._torch import is_traced

try:
    from dtensor import _kernels
except ImportError:
    has_kernels = has_avx2 = has_threads = is_available = False
else:
    has_kernels, has_avx2, has_threads = True, bool(_kernels.has_avx2), bool(_kernels.has_threads)
    is_available = has_avx2 and bool(_kernels.is_amd) and torch.backends.mkl.is_available()

KINDS = {torch.float32: 0, torch.bfloat16: 1}
"""`Type` in kernels/kernels.h."""

_FEWEST_WEIGHTS = 2**15  # A smaller matrix is likely to be in the cache, where nothing is gained.
_PLAIN = (Tensor, torch.nn.Parameter)
_FEW_TOKENS = range(4, 193)


def suit(tensor: Any, rows: int, depth: int, columns: int) -> bool:
    """Whether they suit a product of these global sizes. Its rows or its depth count the tokens."""
    if type(rows * depth * columns) is not int:
        return False
    if tensor.dtype == torch.bfloat16:
        return has_avx2 and rows == 1 and depth * columns >= _FEWEST_WEIGHTS
    if not is_available or tensor.dtype != torch.float32:
        return False
    if depth in _FEW_TOKENS and rows * columns >= _FEWEST_WEIGHTS:
        return True
    return (rows == 1 or rows in _FEW_TOKENS) and depth * columns >= _FEWEST_WEIGHTS


def linear(tensor: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    (columns, depth), (across, down) = weight.shape, weight.stride()
    result = _product(tensor.contiguous(), (depth, 1), weight, (down, across), depth, columns, bias)
    return torch.nn.functional.linear(tensor, weight, bias) if result is None else result


def mm(left: Tensor, right: Tensor) -> Tensor:
    result = _product(left, left.stride(), right, right.stride(), len(right), right.shape[1])
    return left.mm(right) if result is None else result


def addmm(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
    result = _product(left, left.stride(), right, right.stride(), len(right), right.shape[1], bias)
    return bias.addmm(left, right) if result is None else result


def _product(
    left: Tensor,
    left_steps: tuple[int, ...],
    right: Tensor,
    right_steps: tuple[int, ...],
    depth: int,
    columns: int,
    bias: Tensor | None = None,
) -> Tensor | None:
    """None where PyTorch has to do it: a graph would not record our kernels."""
    *leading, width = left.shape
    rows = math.prod(leading)
    if width != depth or not rows * depth * columns or torch.get_num_threads() != 1 or is_traced():
        return None
    if rows == 1 and (left_steps[1] != 1 or 1 not in right_steps):
        return None
    if rows > 1 and left.dtype != torch.float32:
        return None
    # `suit` has seen their dtype. A new tensor may be fake.
    result = left.new_empty(*leading, columns)
    first, second = _address(left), _address(right)
    if not (first and second and type(result) is Tensor):
        return None
    if rows > 1:
        sizes = rows, depth, columns
        _kernels.times_matrix(first, left_steps, second, right_steps, result.data_ptr(), *sizes)
        return result if bias is None else result.add_(bias)
    added = 0
    if bias is not None:
        is_row = bias.shape == (columns,) and bias.is_contiguous() and bias.dtype == left.dtype
        if not (is_row and (added := _address(bias))):
            return None
    kind, into = KINDS[left.dtype], result.data_ptr()
    _kernels.times_vector(kind, first, second, right_steps, added, into, depth, columns)
    return result


def _address(tensor: Tensor) -> int:
    """0 unless its memory holds its values. A tensor that is known to be zero has none."""
    is_plain = type(tensor) in _PLAIN and tensor.is_cpu and not tensor.is_neg()
    return tensor.data_ptr() if is_plain else 0
