"""Embedding lookups whose backward pass makes only this rank's rows of the gradient.

PyTorch's backward operator is told only the size of the table, so no rule for it could know how the
table lies. The operator here takes the table itself.
"""

from collections.abc import Callable
from typing import Any, ClassVar, final

import torch
from torch import Tensor, nn
from torch.compiler import is_exporting
from torch.overrides import TorchFunctionMode

from dtensor._conversion.recorded import LIBRARY
from dtensor._moves.share import Share
from dtensor._planning.call import Call
from dtensor._planning.signature import Signature
from dtensor._planning.table import rule
from dtensor._rules.dims import numbered
from dtensor._tensor import DTensor
from dtensor._torch.dynamo import graph_node
from subclass_core import skip_dynamo

aten = torch.ops.aten


def _all_rows(grad: Tensor, index: Tensor, weight: Tensor, padding: int, scaled: bool) -> Any:
    return aten.embedding_dense_backward(grad, index, weight.size(0), padding, scaled)


LIBRARY.define(
    "embedding_backward(Tensor grad, Tensor index, Tensor weight, int padding, bool scaled)"
    " -> Tensor"
)
LIBRARY.impl("embedding_backward", _all_rows, "CompositeExplicitAutograd")
_BACKWARD = torch.ops.dtensor.embedding_backward.default


def _own_rows(
    share: Share, grad: Tensor, index: Tensor, weight: Tensor, padding: int, scaled: bool
) -> Any:
    count = share.length("v")
    rows, held = share.locate("v", index)
    # Other ranks' tokens go to one more row, which the kernel skips as padding.
    rows = rows.masked_fill(~held | (index == padding), count)
    return aten.embedding_dense_backward(grad, rows, count + 1, count, scaled)[:count]


@rule(_BACKWARD)
def _signature(call: Call) -> Signature:
    ndim = call["index"].ndim
    # A token's frequency counts the whole batch.
    batch = numbered(ndim, whole=range(ndim) if call["scaled"] else ())
    inputs: Any = [[*batch, "d"], batch, "v d"]
    return Signature(
        inputs, ["v d"], linear="grad", unread="weight", local=_own_rows, when="v", always=True
    )


class _Lookup(torch.autograd.Function):
    apply: ClassVar[Callable[..., Any]]  # PyTorch leaves it without annotations.

    @staticmethod
    @skip_dynamo
    def forward(ctx: Any, weight: Tensor, index: Tensor, padding: int, scaled: bool) -> Tensor:
        ctx.save_for_backward(index)
        # A stand-in with the table's layout and no data, so that the table need not stay alive.
        local, layout = weight._local_tensor, weight._layout  # type: ignore[attr-defined]
        ctx.table = DTensor._wrap(local.new_empty(()).expand(local.shape), layout)
        ctx.table._data_mesh = weight._data_mesh  # type: ignore[attr-defined]
        ctx.options = (padding, scaled)
        return torch.embedding(weight, index, padding, scaled)

    @staticmethod
    @skip_dynamo
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        # Only PyTorch's operator has a derivative of its own.
        backward: Any = _all_rows if torch.is_grad_enabled() else _BACKWARD
        return backward(grad, *ctx.saved_tensors, ctx.table, *ctx.options), None, None, None


@graph_node
def look_up(weight: DTensor, index: Tensor, padding: int, scaled: bool) -> Any:
    if is_exporting() or not any(p.is_shard(0) for p in weight.placements):
        return torch.embedding(weight, index, padding, scaled)
    return _Lookup.apply(weight, index, padding, scaled)


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    padding = -1 if padding_idx is None else padding_idx
    is_usual = max_norm is None and not sparse and (padding_idx is None or padding_idx >= 0)
    if isinstance(weight, DTensor) and is_usual and padding < weight.size(0):
        return look_up(weight, input, padding, scale_grad_by_freq)
    options = (padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
    return nn.functional.embedding(input, weight, *options)


@final
class ShardedLookups(TorchFunctionMode):
    """Takes over `F.embedding`, so that subclasses of `nn.Embedding` keep their own `forward`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_embedding if func is nn.functional.embedding else func)(*args, **(kwargs or {}))
