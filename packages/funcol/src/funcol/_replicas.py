"""Operators that give a graph of collectives the gradients of one loss, which all ranks share.

A collective's gradient is that of the sum of all ranks' losses. Between `enter_ranks` and
`leave_ranks` the gradient of a replicated value is therefore spread over the ranks, and outside
them each rank has all of it. Both only copy in the forward pass. They are defined in this package
so that a saved graph needs no other.

A graph that lacks them has other gradients than one device, and `forward_only` refuses those.
`expect_equal` is how a graph claims that all ranks have the same tensor: see `_agreement`.
"""

from typing import Any

import torch
from torch import Tensor

from funcol._agreement.labels import ANONYMOUS
from funcol._async_tensor import wait_tensor
from funcol._collectives import all_reduce
from funcol._operators.ordering import AFTER, TAGS, keep_in_order
from funcol._world.context import current_world, is_initialized

_LIBRARY = torch.library.Library("shardwise", "DEF")


def _copy(tensor: Tensor, argument: Any) -> Tensor:
    return tensor.clone()


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.argument = inputs[1]


def _collect(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return wait_tensor(all_reduce(grad, "sum", ctx.argument)), None


def _spread(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return grad / ctx.argument, None


def _refuse_later(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    """A compiler traces backward passes that never run, so only the kernel may raise."""
    return torch.ops.shardwise.forward_only.default(grad, True), None


def _copy_unless_gradient(tensor: Tensor, is_gradient: bool) -> Tensor:
    if is_gradient:
        raise RuntimeError(
            "After run_decompositions(), a program exported from a sharded module would give "
            "wrong gradients. Train the program as it was exported, or one from "
            "dtensor.export.tensor_parallel_transformation()."
        )
    return tensor.clone()


for _name, _arguments, _kernel, _backward in (
    ("enter_ranks", "str group_name", _copy, _collect),
    ("leave_ranks", "int group_size", _copy, _spread),
    ("forward_only", "bool is_gradient", _copy_unless_gradient, _refuse_later),
):
    _schema = f"(Tensor input, {_arguments}) -> Tensor"
    _LIBRARY.define(_name + _schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"shardwise::{_name}", _copy, lib=_LIBRARY)
    torch.library.register_autograd(
        f"shardwise::{_name}", _backward, setup_context=_save, lib=_LIBRARY
    )


def _expect_equal(tensor: Tensor, ranks: list[int], what: str, after: Any = None) -> Tensor:
    # A graph with no collective also runs where there is no job, or in a job of another size.
    world = current_world() if is_initialized() else None
    if world and world.ledger.is_on and world.rank in ranks and max(ranks) < world.size:
        world.ledger.expect_equal(wait_tensor(tensor), tuple(ranks), what, ANONYMOUS)
    return _nothing(tensor)


def _nothing(tensor: Tensor, *_: Any) -> Tensor:
    return tensor.new_empty(0)


_LIBRARY.define(f"expect_equal(Tensor input, int[] ranks, str what, {AFTER}) -> Tensor", tags=TAGS)
_LIBRARY.impl("expect_equal", _expect_equal, "CompositeExplicitAutograd")
expect_equal = torch.ops.shardwise.expect_equal.default
torch.library.register_fake(expect_equal, _nothing, lib=_LIBRARY)
keep_in_order(expect_equal, lib=_LIBRARY)
