"""Operators that PyTorch takes apart before a subclass is asked, in a way that does not suit one.

Each gets a kernel ahead of autograd, under a dispatch key that plain tensors do not have. A call
with no DTensor, such as another subclass's, goes on from there unchanged.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtensor._handlers.values import whole_value
from dtensor._moves.runs import Run, run_of
from dtensor._planning.call import flattened
from dtensor._planning.schema import describe
from dtensor._rules import grouped
from dtensor._runtime import compiled
from dtensor._runtime.sharded import Sharded
from dtensor._torch import BELOW_AUTOGRAD, SUBCLASS_ENTRY, Operator, is_transformed, unrecorded
from subclass_core import skip_dynamo

aten = torch.ops.aten

_LIBRARY = torch.library.Library("aten", "IMPL")  # Kernels last as long as their library does.
_NEGATIVE = torch.iinfo(torch.int64).max

Kernel = Callable[..., Any]
"""It gets an `Onward`, and the call's arguments."""


class Onward(NamedTuple):
    """PyTorch's own way to run a call."""

    op: Operator
    kernel: Any
    keys: Any

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _has_dtensor(args, kwargs):
            return self.kernel.call_boxed(self.keys, *args, **kwargs)
        return self.op(*args, **kwargs)  # `keys` would send it to a subclass that it no longer has.

    def below_autograd(self, *args: Any) -> Any:
        """Hand the operator on whole, as `inference_mode` does."""
        return self.kernel.call_boxed(self.keys & BELOW_AUTOGRAD, *args)


def ahead_of_autograd(*ops: Operator) -> Callable[[Kernel], Kernel]:
    def register(kernel: Kernel) -> Kernel:
        for op in ops:
            enter = functools.partial(
                _enter, kernel, op, torch.library.get_kernel(op, SUBCLASS_ENTRY)
            )
            _LIBRARY.impl(op, enter, SUBCLASS_ENTRY, with_keyset=True)
        return kernel

    return register


@skip_dynamo
def _enter(
    kernel: Kernel, op: Operator, usual: Any, keys: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if (result := compiled.shortcut(op, args, kwargs)) is not NotImplemented:
        return result
    if not _has_dtensor(args, kwargs):
        return usual.call_boxed(keys, *args, **kwargs)
    return kernel(Onward(op, usual, keys), *args, **kwargs)


def _has_dtensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    kinds = {*map(type, args), *map(type, kwargs.values())}
    if list in kinds:
        kinds.update(map(type, flattened((args, kwargs))))
    return Sharded._public in kinds


@ahead_of_autograd(aten.one_hot.default)
def _one_hot(onward: Onward, classes: Tensor, count: int = -1) -> Any:
    """For a subclass PyTorch compares with each class, and so gives zeros for one out of range."""
    if classes.dtype != torch.int64 or classes.numel() == 0:
        return onward(classes, count)
    count = torch.sym_max(classes.max().item() + 1 if count == -1 else count, 0)
    zeros = torch.zeros_like(classes).unsqueeze(-1).expand(*classes.shape, count)
    return zeros.scatter(-1, classes.unsqueeze(-1), 1)


@ahead_of_autograd(aten.bincount.default)
def _bincount(onward: Onward, ids: Tensor, weights: Tensor | None = None, least: int = 0) -> Any:
    """The largest id says how many bins there are. With that known, each rank counts its own."""
    fits = ids.ndim == 1 and ids.numel() > 0 and ids.dtype in (torch.int32, torch.int64)
    if weights is not None:
        is_wide = weights.dtype in (torch.float32, torch.float64)
        fits = fits and is_wide and weights.shape == ids.shape and not weights.requires_grad
    if fits and least >= 0 and run_of(getattr(ids, "_local_tensor", ids)) is Run.REAL:
        count = int(torch.where(ids < 0, _NEGATIVE, ids.long() + 1).max())
        if count != _NEGATIVE:
            terms = torch.ones_like(ids, dtype=torch.int64) if weights is None else weights
            bins = torch.zeros(max(count, least), dtype=terms.dtype, device=ids.device)
            return bins.scatter_add(0, ids.long(), terms)
    return onward(ids, weights, least)


@ahead_of_autograd(aten._grouped_mm.default)
def _grouped_mm(onward: Onward, rows: Tensor, stack: Tensor, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's product for a stack's gradient is not told how that lies, and makes it whole."""
    is_global = isinstance(stack, Sharded) and stack._data_mesh is None
    is_tracked = torch.is_grad_enabled() and stack.requires_grad and not is_transformed()
    is_usual = (rows.ndim, stack.ndim, len(args)) == (2, 3, 1) and grouped.fits(rows, stack, *args)
    if is_global and is_tracked and is_usual:
        return grouped.PRODUCT(rows, stack, *grouped.ranges(args[0]))
    return onward(rows, stack, *args, **kwargs)


@ahead_of_autograd(
    *(aten.linalg_matrix_rank.out, aten.linalg_matrix_rank.out_tol_tensor),
    *(aten.linalg_matrix_rank.atol_rtol_tensor_out, aten.linalg_matrix_rank.atol_rtol_float_out),
)
def _rank_into(onward: Onward, *args: Any, out: Tensor, **kwargs: Any) -> Tensor:
    """For a subclass PyTorch leaves `out` unwritten, and returns another tensor."""
    if not torch.can_cast(torch.int64, out.dtype):
        onward(*args, **kwargs, out=out)  # For PyTorch's own error.
    ranks = onward.op.overloadpacket(*args, **kwargs)
    return out.resize_(ranks.shape).copy_(ranks)


@ahead_of_autograd(aten.quantile.default, aten.quantile.out)
@ahead_of_autograd(aten.nanquantile.default, aten.nanquantile.out)
def _quantile(onward: Onward, tensor: Tensor, q: Tensor, *args: Any, **kwargs: Any) -> Any:
    """PyTorch checks the range of `q` on the CPU, but not for a subclass."""
    if tensor.is_cpu and run_of(getattr(q, "_local_tensor", q)) is Run.REAL:
        values = whole_value(q).detach()
        with unrecorded():  # Nor under a mode.
            torch.quantile(values.new_zeros(1), values)
    return onward(tensor, q, *args, **kwargs)


@ahead_of_autograd(aten.ctc_loss.Tensor)
def _ctc_loss(onward: Onward, scores: Tensor, *args: Any, **kwargs: Any) -> Any:
    """For a subclass PyTorch divides by the targets' lengths, and leaves them on their device."""
    targets, lengths, target_lengths, *rest = args
    return onward(scores, targets, lengths, target_lengths.to(scores.device), *rest, **kwargs)


def _reading(name: str) -> Kernel:
    """For an operator that reads the memory of its argument `name`, which holds a few integers."""

    def kernel(onward: Onward, *args: Any, **kwargs: Any) -> Any:
        place = describe(onward.op).names.index(name)
        return onward(*args[:place], whole_value(args[place]), *args[place + 1 :], **kwargs)

    return kernel


ahead_of_autograd(aten.tensor_split.tensor_indices_or_sections)(
    _reading("tensor_indices_or_sections")
)
ahead_of_autograd(aten._reshape_from_tensor.default)(_reading("shape"))
ahead_of_autograd(
    *(aten.lstm.data, aten.gru.data, aten.rnn_tanh.data, aten.rnn_relu.data),
    *(aten._pad_packed_sequence.default, aten._pack_padded_sequence_backward.default),
)(_reading("batch_sizes"))
