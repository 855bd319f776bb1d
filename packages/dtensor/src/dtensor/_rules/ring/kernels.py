"""Attention on one tile: by the call's own kernel where that takes it, else by plain arithmetic."""

import math
from typing import Any, NamedTuple, final

import torch
from torch import Tensor

from dtensor._rules.reductions import summation_dtype
from dtensor._torch import Operator

aten = torch.ops.aten

_BIAS_ALIGNMENT, _STATISTIC_ALIGNMENT = 8, 32
_SHORTEST_FOR_CUDNN = 64
_LARGEST_LOG = 16  # Of a number of keys.


class Operands(NamedTuple):
    """Those of one tile. The mask and `kept` have four dimensions, and the mask is added."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    kept: Tensor | None = None
    """The weights that dropout keeps."""
    is_causal: bool = False


class Softmax(NamedTuple):
    """Attention over some of the keys. A query's weights add up to `total * exp(top)`.

    One logarithm would not do: a mask of -1e9 rounds away how many keys have been seen.
    """

    output: Tensor
    top: Tensor
    """Minus infinity for a query that has seen no key."""
    total: Tensor

    @property
    def statistic(self) -> Tensor:
        """The two terms of the logarithm of that sum, or zeros as the kernels have them."""
        return torch.stack([_finite(self.top), self.total.clamp(min=1).log()], -1)

    def add_(self, rows: slice, other: "Softmax") -> None:
        output, top, total = (each[:, :, rows] for each in self)
        highest = torch.maximum(top, other.top)
        weight = other.total * (other.top - _finite(highest)).exp()
        total.mul_((top - _finite(highest)).exp()).add_(weight)
        output.lerp_(other.output.to(output.dtype), (weight / total.clamp(min=1)).unsqueeze(-1))
        top.copy_(highest)


def _finite(top: Tensor) -> Tensor:
    return top.masked_fill(top.isneginf(), 0)


def hiding(seen: Tensor, mask: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`mask`, with minus infinity wherever `seen` is False."""
    zero = torch.zeros((), dtype=dtype, device=seen.device)
    return torch.where(seen, zero if mask is None else mask, -math.inf)


def aligned(bias: Tensor) -> Tensor:
    """`bias`, with rows that start where CUDA's kernels need them to."""
    if bias.stride(-1) == 1 and not any(step % _BIAS_ALIGNMENT for step in bias.stride()[:-1]):
        return bias
    length = bias.size(-1)
    return torch.constant_pad_nd(bias, [0, -length % _BIAS_ALIGNMENT]).contiguous()[..., :length]


@final
class Plain:
    """It makes the scores, takes dropout's mask, and can be differentiated."""

    def __init__(self, scale: float | None, rate: float = 0) -> None:
        self.scale, self.rate = scale, rate

    def forward(self, tile: Operands) -> Softmax:
        scores, value = self._scores(tile), _wide(tile.value)
        top = scores.detach().amax(-1)
        weights = (scores - _finite(top).unsqueeze(-1)).exp_()
        total = weights.sum(-1)
        output = _product(self._dropped(weights, tile), value)
        return Softmax(output / total.clamp(min=1).unsqueeze(-1), top, total)

    def backward(self, tile: Operands, grad: Tensor, output: Tensor, statistic: Tensor) -> Any:
        query, key, value, grad = map(_wide, (*tile[:3], grad))
        weights = self._scores(tile)
        for term in statistic.unbind(-1):
            weights = weights - term.unsqueeze(-1)
        weights = weights.exp_()
        of_weights = self._dropped(_product(grad, value.mT), tile)
        of_scores = (of_weights - (grad * output).sum(-1, keepdim=True)) * weights
        scale, groups = self._scale(query), key.size(1)
        return (
            _product(of_scores, key) * scale,
            _grouped(of_scores, groups).mT @ _grouped(query, groups) * scale,
            _grouped(self._dropped(weights, tile), groups).mT @ _grouped(grad, groups),
        )

    def _scale(self, query: Tensor) -> float:
        return 1 / math.sqrt(query.size(-1)) if self.scale is None else self.scale

    def _scores(self, tile: Operands) -> Tensor:
        scores = _product(_wide(tile.query) * self._scale(tile.query), _wide(tile.key).mT)
        if (mask := tile.mask) is not None:
            is_seen = mask.dtype == torch.bool
            scores = hiding(mask, scores, scores.dtype) if is_seen else scores + mask
        if tile.is_causal:
            seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
            scores = hiding(seen, scores, scores.dtype)
        return scores

    def _dropped(self, weights: Tensor, tile: Operands) -> Tensor:
        return weights if tile.kept is None else (weights * tile.kept).div_(1 - self.rate)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(summation_dtype(tensor.dtype))


def _grouped(rows: Tensor, groups: int) -> Tensor:
    """The query heads of each key head, as the rows of one matrix."""
    batch, heads, length, width = rows.shape
    return rows.reshape(batch, groups, heads // groups * length, width)


def _product(rows: Tensor, matrices: Tensor) -> Tensor:
    product = _grouped(rows, matrices.size(1)) @ matrices
    return product.view(*rows.shape[:3], matrices.size(3))


@final
class Fused:
    """One of PyTorch's operators, forward or backward, with the other arguments of its call."""

    def __init__(self, op: Operator, given: dict[str, Any]) -> None:
        self.op, self.given = op, given
        self.mask_name = next((name for name in ("attn_mask", "attn_bias") if name in given), None)
        self.is_cudnn, self.is_efficient = "cudnn" in op.name(), "efficient" in op.name()

    def takes(self, tile: Operands, adds_mask: bool) -> bool:
        """`adds_mask` says that the tile hides keys by their positions."""
        if self.is_cudnn:  # It fails on short sequences, and on minus infinity.
            shortest = min(tile.query.size(2), tile.key.size(2))
            return shortest >= _SHORTEST_FOR_CUDNN and not adds_mask
        return tile.mask is None or self.mask_name is not None

    def forward(self, tile: Operands) -> Softmax:
        output, statistic, *_ = self._call(tile, compute_log_sumexp=True, return_debug_mask=False)
        top = statistic.flatten(2)[..., : output.size(2)]
        if (mask := tile.mask) is None:
            return Softmax(output, top, top.new_ones(()))
        highest = mask.amax(-1).to(top.dtype)
        is_blind, is_rounded = highest.isneginf(), highest + _LARGEST_LOG == highest
        count = (mask == highest.unsqueeze(-1)).expand(-1, -1, -1, tile.key.size(2)).sum(-1)
        output = output.masked_fill(is_blind.unsqueeze(-1), 0)
        return Softmax(output, top.masked_fill(is_blind, -math.inf), count.where(is_rounded, 1))

    def backward(self, tile: Operands, grad: Tensor, output: Tensor, statistic: Tensor) -> Any:
        sums, rows = statistic[..., 0].contiguous(), tile.query.size(2)
        if self.is_efficient:
            sums = torch.constant_pad_nd(sums, [0, -rows % _STATISTIC_ALIGNMENT], math.inf)
        if not grad.is_cpu:  # These kernels count on the order that their own output has.
            grad, output = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (grad, output))
        results = {"grad_out": grad, "grad_out_": grad, "out": output}
        results["logsumexp"] = sums.unsqueeze(-1) if self.given["logsumexp"].ndim == 4 else sums
        return self._call(tile, max_q=rows, max_k=tile.key.size(2), **results)[:3]

    def _call(self, tile: Operands, **more: Any) -> Any:
        own = more | tile._asdict()
        if (mask := tile.mask) is not None and self.mask_name == "attn_bias":
            shape = (*tile.query.shape[:3], tile.key.size(2))
            # A copy is aligned at its start too.
            mask = aligned(mask.expand(-1, -1, -1, shape[-1]).clone()).expand(shape)
        own[self.mask_name or "mask"] = mask
        return self.op(**{name: own.get(name, value) for name, value in self.given.items()})
