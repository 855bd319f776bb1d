"""Operators that return a Python value. It is the global one, on every rank."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dtensor._errors import ShardingError
from dtensor._moves.events import asked_for
from dtensor._moves.moves import move
from dtensor._planning.declaring import declare
from dtensor._planning.schema import overloads
from dtensor._runtime.claims import confirm_read, sending
from dtensor._runtime.sharded import Sharded
from dtensor._torch import Operator

aten = torch.ops.aten


def whole_value(tensor: Tensor) -> Tensor:
    """The global values, outside autograd. They may alias the local tensor."""
    if not isinstance(tensor, Sharded):
        return tensor
    layout = tensor._layout
    if layout.mesh.get_coordinate() is None:
        raise ShardingError(
            f"This rank is not in {layout.mesh}, so it cannot read a tensor that lies there. Check "
            "the mesh's get_coordinate() first, or redistribute() to a mesh that has this rank."
        )
    whole = sending(tensor, move, tensor._current(), layout, layout.replicated())
    confirm_read(tensor)
    return whole


def _of_values(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return op(*(whole_value(arg) if isinstance(arg, Tensor) else arg for arg in args), **kwargs)


def _equal(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    first, second = args
    if first.shape != second.shape:
        return False
    with asked_for():
        return bool(whole_value(aten.all.default(aten.eq.Tensor(first, second))))


def _same_extent(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    first, second = (t.untyped_storage().nbytes() // t.element_size() for t in args)
    return bool(first == second)


declare([aten._local_scalar_dense, aten.allclose], handler=_of_values, labels_within=True)
declare(aten.equal, handler=_equal, labels_within=True)
declare([aten.is_same_size, aten._has_same_storage_numel], labels_within=True)
declare(aten.is_same_size, handler=lambda op, args, kwargs: bool(args[0].shape == args[1].shape))
declare(aten._has_same_storage_numel, handler=_same_extent)
# PyTorch's own CTC kernel has a rule. Even asking about a library's would gather the scores.
declare(overloads("_use_cudnn_ctc_loss _use_miopen_ctc_loss"), handler=lambda *_: False)
