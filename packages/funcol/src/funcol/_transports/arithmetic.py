"""What collectives compute, in plain PyTorch, for transports that hold every rank's data."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from funcol._arguments import SIGNED, UNSIGNED
from funcol._calls import Call, Kind
from subclass_core._internals import without_autocast

_COMBINE: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}

ACCUMULATORS = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.complex32: torch.complex64,
}

# PyTorch has almost no arithmetic for unsigned types wider than a byte.
_SIGNED_TWINS = dict(zip(UNSIGNED[1:], SIGNED[1:], strict=True))


def reduce(parts: Sequence[Tensor], reduction: str) -> Tensor:
    """Reduce the ranks' parts in rank order, as the engine does, into a fresh tensor."""
    dtype = parts[0].dtype
    if len(parts) == 1:
        return parts[0].clone(memory_format=torch.contiguous_format)
    if dtype in ACCUMULATORS and reduction not in ("min", "max"):
        return reduce([part.to(ACCUMULATORS[dtype]) for part in parts], reduction).to(dtype)
    if dtype in _SIGNED_TWINS:
        signed = _SIGNED_TWINS[dtype]
        # Flipping the top bit maps the unsigned order onto the signed one.
        flip = torch.iinfo(signed).min if reduction in ("min", "max") else 0
        return (reduce([part.view(signed) ^ flip for part in parts], reduction) ^ flip).view(dtype)
    total = functools.reduce(_COMBINE[reduction], parts).contiguous()
    if reduction == "avg":
        divide(total, len(parts))
    return total


def reduce_into(out: Tensor, parts: Sequence[Tensor], reduction: str) -> None:
    """`reduce` for two or more parts, of which `out` may be one."""
    dtype = parts[0].dtype
    if dtype in ACCUMULATORS or dtype in _SIGNED_TWINS:
        out.copy_(reduce(parts, reduction))
        return
    combine = _COMBINE[reduction]
    combine(functools.reduce(combine, parts[:-1]), parts[-1], out=out)
    if reduction == "avg":
        divide(out, len(parts))


def divide(total: Tensor, count: int) -> None:
    """Turn a sum into an average in place. As in the engine, complex numbers go part by part."""
    (torch.view_as_real(total) if total.is_complex() else total).div_(count)


def as_bytes(tensor: Tensor) -> Tensor:
    # A contiguous tensor of one element or none may have any strides, which `view` refuses.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def concatenate(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    # `cat` answers in channels-last when its inputs can be read that way.
    with without_autocast():  # It refuses every narrow dtype but its own.
        return torch.cat(list(parts), dim).contiguous()


def evaluate(calls: Sequence[Call], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return every rank's result, given every rank's call and input."""
    call = calls[0]
    if call.kind is Kind.REDUCE_SCATTER:
        pieces = [tensor.split_with_sizes(call.sent, call.dim) for tensor in inputs]
        return [reduce(parts, call.reduction) for parts in zip(*pieces, strict=True)]
    if call.kind is Kind.ALL_TO_ALL:
        pieces = [x.split_with_sizes(own.sent) for own, x in zip(calls, inputs, strict=True)]
        return [concatenate(parts, 0) for parts in zip(*pieces, strict=True)]
    if call.kind is Kind.ALL_REDUCE:
        result = reduce(inputs, call.reduction)
    elif call.kind is Kind.ALL_GATHER:
        result = concatenate(inputs, call.dim)
    else:
        result = inputs[call.source].clone(memory_format=torch.contiguous_format)
    return [result, *(result.clone() for _ in inputs[1:])]
