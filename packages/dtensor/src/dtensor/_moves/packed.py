"""Tensor subclasses that keep their values in a code of their own, such as torchao's.

They have few operators. A rank's part stays packed, and what leaves it or is saved is plain.
"""

from typing import Any, cast

import torch
from torch import Tensor

from subclass_core import WrapperTensor


def has_own_gather(tensor: Tensor) -> bool:
    """Whether it follows FSDP2's protocol for subclasses."""
    return hasattr(type(tensor), "fsdp_pre_all_gather")


def is_packed(tensor: Tensor) -> bool:
    """A `WrapperTensor` is not, whatever it holds: collectives work on it."""
    is_coded = type(tensor).dequantize is not Tensor.dequantize or has_own_gather(tensor)
    return is_coded and not isinstance(tensor, WrapperTensor)


def is_nf4(tensor: Tensor) -> bool:
    """It cannot be copied from, and its scales depend on all of its rows."""
    return hasattr(type(tensor), "get_original_weight")


def unpacked(tensor: Tensor) -> Tensor:
    """`tensor`; or if it is packed, its values in new memory."""
    if type(tensor) is Tensor or not is_packed(tensor):
        return tensor
    values = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    with torch.no_grad():
        values.copy_(cast(Any, tensor).get_original_weight() if is_nf4(tensor) else tensor)
    return values


def inner_tensors(tensor: Any) -> dict[str, Tensor]:
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return {name: getattr(tensor, name) for name in names}


def copied(tensor: Any) -> Tensor:
    """A packed tensor with memory of its own. `clone` may quantize it again."""
    inner = {name: value.clone() for name, value in inner_tensors(tensor).items()}
    context = tensor.__tensor_flatten__()[1]
    copy: Tensor = type(tensor).__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())
    return copy
