"""Refusing sparse tensors, which have no parts that a placement could describe."""

import torch
from torch import Tensor

from dtensor._errors import ShardingError


def refuse_sparse(tensor: Tensor, op: object, verb: str) -> None:
    if tensor.layout is not torch.strided:
        raise ShardingError(
            f"{op} {verb} a tensor of layout {tensor.layout}, but DTensors are dense and do not "
            "mix with sparse tensors. Use to_dense() on the sparse tensor, full_tensor() on the "
            "DTensor, or sparse=False in the layer."
        )
