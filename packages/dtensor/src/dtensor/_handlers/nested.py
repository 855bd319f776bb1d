"""PyTorch's nested tensors, in which `nn.TransformerEncoder` carries a padded batch.

No layout describes one. So it stays plain, and is padded again for an operator on DTensors.
"""

from typing import Any

import torch
from torch import Tensor

from dtensor._conversion.boundary import as_plain
from dtensor._handlers.composites import Onward, ahead_of_autograd

aten = torch.ops.aten

_FROM_MASK = aten._nested_tensor_from_mask.default


def is_ragged(tensor: Any) -> bool:
    return type(tensor) is Tensor and tensor.is_nested


def padded(batch: Tensor) -> tuple[Tensor, Tensor]:
    """The sequences of `batch`, filled up with zeros; and which positions are theirs."""
    dense = batch.to_padded_tensor(0.0)
    lengths = torch.tensor([len(sequence) for sequence in batch.unbind()], device=dense.device)
    return dense, torch.arange(dense.size(1), device=dense.device) < lengths[:, None]


def nested(dense: Tensor, present: Tensor) -> Tensor:
    return _FROM_MASK(as_plain(dense), present, mask_check=False)  # type: ignore[no-any-return]


@ahead_of_autograd(_FROM_MASK)
def _from_mask(onward: Onward, dense: Tensor, present: Tensor, *args: Any, **kwargs: Any) -> Any:
    return onward(as_plain(dense), as_plain(present), *args, **kwargs)


@ahead_of_autograd(aten._nested_tensor_from_mask_left_aligned.default)
def _is_left_aligned(onward: Onward, dense: Tensor, present: Tensor) -> Any:
    present = as_plain(present)
    return onward(present.new_empty(()).expand(dense.shape), present)  # It reads only the shape.
