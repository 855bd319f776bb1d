"""Embeddings. With a sharded vocabulary, each rank looks up its own rows and gives zeros else."""

from typing import Any

import torch
from torch import Tensor

from dtensor._planning.call import Call
from dtensor._planning.signature import Signature
from dtensor._planning.table import rule
from dtensor._rules.dims import numbered
from dtensor._runtime.share import Share

aten = torch.ops.aten


def check_range(index: Tensor, size: int) -> None:
    """Raise PyTorch's own error for an index that no rank would otherwise claim."""
    index.new_empty(1).expand(size).index_select(0, index.reshape(-1))


def _look_up(share: Share, weight: Tensor, index: Tensor, *_: Any) -> Tensor:
    check_range(index, share.size("v"))
    if weight.numel() == 0:
        return weight.new_zeros(share.shape)
    if not share.is_divided("v"):
        return torch.embedding(weight, index)
    rows, held = share.locate("v", index)
    return torch.embedding(weight, rows).masked_fill_(~held.unsqueeze(-1), 0)


rule(aten.embedding, "v d, ... -> ... d", linear="weight", local=_look_up, when="v d")


@rule(aten.embedding_dense_backward)
def _backward(call: Call) -> Signature:
    ndim = call["indices"].ndim
    # A token's frequency counts the whole batch.
    batch = numbered(ndim, whole=range(ndim) if call["scale_grad_by_freq"] else ())
    return Signature([[*batch, "d"], batch], ["_ d"], linear="grad_output")
