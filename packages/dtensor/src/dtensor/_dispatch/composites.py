"""Operators that PyTorch takes apart before a subclass is asked, in a way that is wrong for one.

Each gets a kernel ahead of autograd, under a dispatch key that plain tensors do not have. A call
with no DTensor, such as another subclass's, goes on from there unchanged.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dtensor._dispatch.values import whole_value
from dtensor._moves.agreement import is_readable
from dtensor._planning.call import flattened
from dtensor._planning.schema import describe
from dtensor._runtime.sharded import Sharded
from dtensor._torch import SUBCLASS_ENTRY, Operator, unrecorded
from subclass_core import skip_dynamo

aten = torch.ops.aten

_LIBRARY = torch.library.Library("aten", "IMPL")  # Kernels last as long as their library does.

Kernel = Callable[..., Any]
"""It gets the operator, PyTorch's own way to run it, and the arguments."""


def _one_hot(op: Operator, usual: Any, classes: Tensor, count: int = -1) -> Any:
    """For a subclass PyTorch compares with each class, and so gives zeros for one out of range."""
    if classes.dtype != torch.int64 or classes.numel() == 0:
        return usual(classes, count)
    count = torch.sym_max(classes.max().item() + 1 if count == -1 else count, 0)
    zeros = torch.zeros_like(classes).unsqueeze(-1).expand(*classes.shape, count)
    return zeros.scatter(-1, classes.unsqueeze(-1), 1)


def _rank_into(op: Operator, usual: Any, *args: Any, out: Tensor, **kwargs: Any) -> Tensor:
    """For a subclass PyTorch leaves `out` unwritten, and returns another tensor."""
    if not torch.can_cast(torch.int64, out.dtype):
        usual(*args, **kwargs, out=out)  # For PyTorch's own error.
    ranks = op.overloadpacket(*args, **kwargs)
    return out.resize_(ranks.shape).copy_(ranks)


def _quantile(
    op: Operator, usual: Any, tensor: Tensor, q: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """PyTorch checks the range of `q` on the CPU, but not for a subclass."""
    if tensor.is_cpu and is_readable(q._local_tensor if isinstance(q, Sharded) else q):
        values = whole_value(q).detach()
        with unrecorded():  # Nor under a mode.
            torch.quantile(values.new_zeros(1), values)
    return usual(tensor, q, *args, **kwargs)


def _reading(name: str) -> Kernel:
    """For an operator that reads the memory of its argument `name`, which holds a few integers."""

    def kernel(op: Operator, usual: Any, *args: Any, **kwargs: Any) -> Any:
        place = describe(op).names.index(name)
        return usual(*args[:place], whole_value(args[place]), *args[place + 1 :], **kwargs)

    return kernel


_PACKED = (aten.lstm.data, aten.gru.data, aten.rnn_tanh.data, aten.rnn_relu.data)
_RANK = aten.linalg_matrix_rank

_KERNELS: dict[Operator, Kernel] = {
    aten.one_hot.default: _one_hot,
    aten.tensor_split.tensor_indices_or_sections: _reading("tensor_indices_or_sections"),
    aten._reshape_from_tensor.default: _reading("shape"),
    **dict.fromkeys(
        (*_PACKED, aten._pad_packed_sequence.default, aten._pack_padded_sequence_backward.default),
        _reading("batch_sizes"),
    ),
    aten.quantile.default: _quantile,
    aten.quantile.out: _quantile,
    aten.nanquantile.default: _quantile,
    aten.nanquantile.out: _quantile,
    _RANK.out: _rank_into,
    _RANK.out_tol_tensor: _rank_into,
    _RANK.atol_rtol_tensor_out: _rank_into,
    _RANK.atol_rtol_float_out: _rank_into,
}


@skip_dynamo
def _enter(op: Operator, onward: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    if not _has_dtensor(args, kwargs):
        return onward.call_boxed(keys, *args, **kwargs)

    def usual(*args: Any, **kwargs: Any) -> Any:
        if _has_dtensor(args, kwargs):
            return onward.call_boxed(keys, *args, **kwargs)
        return op(*args, **kwargs)  # `keys` would send it to a subclass that it no longer has.

    return _KERNELS[op](op, usual, *args, **kwargs)


def _has_dtensor(*arguments: Any) -> bool:
    return any(isinstance(argument, Sharded) for argument in flattened(arguments))


def register() -> None:
    for op in _KERNELS:
        enter = functools.partial(_enter, op, torch.library.get_kernel(op, SUBCLASS_ENTRY))
        _LIBRARY.impl(op, enter, SUBCLASS_ENTRY, with_keyset=True)
