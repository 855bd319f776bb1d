"""Operators that give a graph of collectives the gradients of one loss, which all ranks share.

A collective's gradient is that of the sum of all ranks' losses. Between `enter_ranks` and
`leave_ranks` the gradient of a replicated value is therefore spread over the ranks, and outside
them each rank has all of it. Both only copy in the forward pass. They are defined in this package
so that a saved graph needs no other.
"""

from typing import Any

import torch
from torch import Tensor

from funcol._async_tensor import wait_tensor
from funcol._collectives import all_reduce

_LIBRARY = torch.library.Library("shardwise", "DEF")


def _copy(tensor: Tensor, argument: Any) -> Tensor:
    return tensor.clone()


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.argument = inputs[1]


def _collect(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return wait_tensor(all_reduce(grad, "sum", ctx.argument)), None


def _spread(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return grad / ctx.argument, None


for _name, _schema, _backward in (
    ("enter_ranks", "(Tensor input, str group_name) -> Tensor", _collect),
    ("leave_ranks", "(Tensor input, int group_size) -> Tensor", _spread),
):
    _LIBRARY.define(_name + _schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(_name, _copy, "CompositeExplicitAutograd")
    torch.library.register_fake(f"shardwise::{_name}", _copy, lib=_LIBRARY)
    torch.library.register_autograd(
        f"shardwise::{_name}", _backward, setup_context=_save, lib=_LIBRARY
    )
