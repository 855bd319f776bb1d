"""Operators of our own, which say more than PyTorch's do, so that a rule can be written."""

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("dtensor", "FRAGMENT")


def define(signature: str, kernel: Callable[..., Any], results: int = 1) -> Any:
    """An operator with no derivative, which gives that many tensors."""
    name = _LIBRARY.define(f"{signature} -> ({', '.join(['Tensor'] * results)})")
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    return getattr(torch.ops.dtensor, name).default
