"""Kernels that take contiguous operands for granted, or warn of others."""

from typing import Any

from torch import Tag, Tensor

from dtensor._moves.share import Share
from dtensor._planning.declaring import declare

# They get what their forward pass saved.
declare(lambda op: "backward" in op.name() and Tag.pointwise not in op.tags, trusts_strides=True)


def on_contiguous(share: Share, *args: Any, **kwargs: Any) -> Any:
    """The operator itself. A part of a contiguous tensor need not be contiguous."""
    named = {name: _contiguous(arg) for name, arg in kwargs.items()}
    return share.op(*map(_contiguous, args), **named)


def _contiguous(arg: Any) -> Any:
    return arg.contiguous() if isinstance(arg, Tensor) else arg
