"""Refusing a change of dtype that would do more to a value than round it."""

import math
from functools import cache

import torch
from torch import Tensor

from dtensor._errors import CheckpointError


@cache
def may_lose(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether `require_room` can raise for values of these dtypes."""
    if source == target:
        return False
    if not _is_inexact(target) or (source.is_complex and not target.is_complex):
        return True
    if source == torch.bool:
        return False
    info = torch.finfo(source) if _is_inexact(source) else torch.iinfo(source)
    return info.max >= _overflow(target)


def require_room(values: Tensor, dtype: torch.dtype, name: str, file: object) -> None:
    """Raise if one of `values` would overflow `dtype`, or lose its fraction or imaginary part."""
    if not may_lose(values.dtype, dtype) or not values.numel():
        return
    lost = _lost(values, dtype)
    if lost.numel():
        raise CheckpointError(
            f"{name!r} in {file} has the value {lost[0].item():g}, which {dtype} cannot hold. "
            f"Load it into a tensor of {values.dtype}."
        )


def _lost(values: Tensor, dtype: torch.dtype) -> Tensor:
    if values.is_complex():
        if not dtype.is_complex and values.imag.any():
            return values[values.imag != 0]
        values = torch.view_as_real(values)
    if not _is_inexact(dtype):
        converted = values.to(dtype)
        # There and back, a negative number survives an unsigned dtype of its own width.
        return values[(converted.to(values.dtype) != values) | (_sign(converted) != _sign(values))]
    if values.itemsize == 1 or not values.is_floating_point():
        values = values.double()  # Few kernels take float8 or the unsigned integers.
    limit, (low, high) = _overflow(dtype), values.aminmax()
    if -limit < low.item() and high.item() < limit:
        return values.new_empty(0)
    beyond = values[values.double().abs() >= limit]
    return beyond[beyond.isfinite() | ~beyond.to(dtype.to_real()).to(values.dtype).isinf()]


def _sign(values: Tensor) -> Tensor:
    return values.float() < 0


def _overflow(dtype: torch.dtype) -> float:
    """The least magnitude that does not round to a finite number of `dtype`."""
    info = torch.finfo(dtype)
    return float(info.max + math.ldexp(info.eps, math.frexp(info.max)[1] - 2))


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex
