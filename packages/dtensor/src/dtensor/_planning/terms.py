"""Where the terms of a pending sum could give another answer than one device's total does."""

from typing import Any

import torch

from dtensor._layout.layout import Layout
from dtensor._layout.placement import Placement
from dtensor._planning.call import Call

HALVES = (torch.float16, torch.bfloat16)
FLOAT16 = (torch.float16,)
"""What the operators in which a model spends its time accumulate. bfloat16 has the range of
float32, so there a term is only rounded, which is not worth a float32 copy of each weight."""


def is_additive(placement: Placement) -> bool:
    return placement.is_partial("sum") or placement.is_partial("avg")


def rounds_terms(call: Call, results: list[Any]) -> bool:
    """Whether a result's terms would each be rounded, and could overflow where the total fits."""
    return any(
        ways > 1 and (is_additive(placement) or placement.is_partial("product"))
        for result in results
        if isinstance(result, Layout) and result.dtype in call.record.accumulates
        for ways, placement in zip(result.mesh.shape, result.placements, strict=True)
    )


def in_float32(item: Any) -> Any:
    """A layout or a dtype, with float32 in place of a half-precision type."""
    if isinstance(item, Layout) and item.dtype in HALVES:
        return item.dense(torch.float32)
    return torch.float32 if isinstance(item, torch.dtype) and item in HALVES else item
