"""Operators as maps. Each function takes its operator's arguments, and may decline with None."""

from collections.abc import Callable
from typing import Any

import torch

from dtensor._capture.formulas import Term, exp, load, rsqrt
from dtensor._capture.fusion import Fusion
from dtensor._capture.kernels import Ending, Index, Map, temporary
from dtensor._capture.strides import broadcast, rearranged
from dtensor._rules.products import KINDS
from proxy_trace._internals import Sizes, Step, View

_Maps = list[Map] | None


def elementwise(fusion: Fusion, step: Step, formula: Callable[..., Term | None]) -> _Maps:
    target, name = step.writes[0] if step.writes else step.made[0].whole, step.op.__name__
    dtype, dtypes = target.buffer.dtype, {view.buffer.dtype for view in step.reads}
    is_narrowed = torch.float32 in dtypes - {dtype} and "copy" not in name  # PyTorch rounds first.
    if dtype not in KINDS or torch.int64 in dtypes or is_narrowed:
        return None
    args: list[Any] = [fusion.term(x, target) if type(x) is View else x for x in step.args]
    options = step.kwargs
    if dtype == torch.bfloat16 and not name.startswith(("mul", "div")):
        args, options = list(map(_rounded, args)), {k: _rounded(v) for k, v in options.items()}
    if (found := formula(*args, **options)) is None:
        return None
    return [Map(target, found) if step.writes else fusion.offer(Map(target, found))]


def _rounded(value: Any) -> Any:
    """PyTorch keeps a factor or a divisor in float32, and rounds any other number."""
    is_number = type(value) in (int, float)
    return float(torch.tensor(value, dtype=torch.bfloat16, device="cpu")) if is_number else value


def cat(fusion: Fusion, step: Step, /, tensors: list[View], dim: int) -> _Maps:
    whole, start, maps = step.made[0].whole, 0, []
    if {view.buffer.dtype for view in tensors} != {whole.buffer.dtype} & KINDS.keys():
        return None
    for view in tensors:
        part = View(whole.buffer, start * whole.stride[dim], view.size, whole.stride)
        maps.append(Map(part, fusion.term(view, part)))
        start += view.size[dim]
    return maps


def index_copy(
    fusion: Fusion, step: Step, /, self: View, dim: int, index: View, source: View
) -> _Maps:
    rank = len(self.size)
    if (
        self.buffer.dtype not in KINDS
        or len(source.size) != rank
        or len(index.size) != 1
        or not rank
    ):
        return None
    dim %= rank
    extra = [None] * (dim == rank - 1)  # A row has one position.
    size = source.size + (1,) * len(extra)
    target = rearranged(self, size, [*(None if d == dim else d for d in range(rank)), *extra])
    positions = rearranged(index, size, [*(0 if d == dim else None for d in range(rank)), *extra])
    formula = fusion.term(rearranged(source, size, [*range(rank), *extra]), target)
    return [
        Map(target, formula, Ending.INDEXED, Index(positions, self.size[dim], self.stride[dim]))
    ]


def sum_or_mean(
    fusion: Fusion, step: Step, /, self: View, dim: Any, keepdim: bool, dtype: Any
) -> _Maps:
    result = step.made[0]
    if not _is_along_rows(self, dim) or result.dtype != self.buffer.dtype:
        return None
    sums = _one_a_row(self.size)
    summing = Map(broadcast(sums, self.size), fusion.term(self, self), Ending.SUMMED)
    total = load(sums if keepdim else View(sums.buffer, 0, result.size, sums.stride[:-1]))
    is_mean = "mean" in step.op.__name__
    return [summing, fusion.offer(Map(result.whole, total / self.size[-1] if is_mean else total))]


def softmax(fusion: Fusion, step: Step, /, self: View, dim: int, half_to_float: bool) -> _Maps:
    if not _is_along_rows(self, [dim]):
        return None
    largest, sums = (broadcast(_one_a_row(self.size), self.size) for _ in range(2))
    powers = temporary(self.size)
    return [
        Map(largest, load(self), Ending.LARGEST),
        Map(powers, exp(load(self) - load(largest))),
        Map(sums, load(powers), Ending.SUMMED),
        Map(step.made[0].whole, load(powers) / load(sums)),
    ]


def layer_norm(
    fusion: Fusion,
    step: Step,
    /,
    input: View,
    normalized_shape: Any,
    weight: Any,
    bias: Any,
    eps: float,
) -> _Maps:
    (result, *statistics), size = step.made, input.size
    if any(map(fusion.is_wanted, statistics)) or len(normalized_shape) != 1:
        return None
    if not _is_along_rows(input, [-1]):
        return None
    sums, squares, scales = (_one_a_row(size) for _ in range(3))
    # From a row's first element, so that a mean which is far from zero loses no digits.
    shifted = load(input) - load(View(input.buffer, input.offset, size, (*input.stride[:-1], 0)))
    centred = shifted - load(broadcast(sums, size)) / size[-1]
    formula = centred * load(broadcast(scales, size))
    formula = formula if weight is None else formula * load(broadcast(weight, size))
    formula = formula if bias is None else formula + load(broadcast(bias, size))
    return [
        Map(broadcast(sums, size), shifted, Ending.SUMMED),
        Map(broadcast(squares, size), centred * centred, Ending.SUMMED),
        Map(scales, rsqrt(load(squares) / size[-1] + eps)),
        Map(result.whole, formula),
    ]


def _is_along_rows(view: View, dims: Any) -> bool:
    rank = len(view.size)
    return view.buffer.dtype in KINDS and rank > 0 and dims in ([-1], [rank - 1])


def _one_a_row(size: Sizes) -> View:
    return temporary((*size[:-1], 1))
