"""A local function for kernels that take contiguous operands for granted, or warn of others."""

from typing import Any

from torch import Tensor

from dtensor._moves.share import Share


def on_contiguous(share: Share, *args: Any, **kwargs: Any) -> Any:
    """The operator itself. A part of a contiguous tensor need not be contiguous."""
    named = {name: _contiguous(arg) for name, arg in kwargs.items()}
    return share.op(*map(_contiguous, args), **named)


def _contiguous(arg: Any) -> Any:
    return arg.contiguous() if isinstance(arg, Tensor) else arg
