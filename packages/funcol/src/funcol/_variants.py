"""Collectives that are made of the five basic ones."""

from collections.abc import Sequence

from torch import Tensor

from funcol._arguments import checked_permutation, checked_reduction, checked_tensor, scatter_layout
from funcol._collectives import (
    all_gather_tensor,
    all_reduce,
    all_to_all_single,
    reduce_scatter_tensor,
)
from funcol._operators.tracing import locate
from funcol._world.groups import GroupLike


def permute_tensor(self: Tensor, src_dst: Sequence[int], group: GroupLike, tag: str = "") -> Tensor:
    """Send this rank's tensor to one rank, and return the tensor that another sent to this one.

    Args:
        self: This rank's tensor. All ranks pass the same shape and dtype.
        src_dst: The rank at position `i` of the group sends to position `src_dst[i]`. All ranks
            pass the same list.
        group: The ranks that take part, in any form of `GroupLike`.
        tag: Lists of the same ranks with different tags are independent groups.

    Raises:
        ValueError: `src_dst` is not a permutation, or `group` is not a group of this rank.
        TypeError: The input is not a dense, unquantized tensor.
        CollectiveError: The ranks' calls differ, or a rank is lost or late. See its subclasses.

    Example:
        >>> import torch, funcol
        >>> def main():
        ...     x = torch.tensor(funcol.get_rank())
        ...     return funcol.permute_tensor(x, [1, 2, 0], [0, 1, 2]).item()
        >>> funcol.simulate(main, 3)
        [2, 0, 1]
    """
    place = locate(group, tag)
    targets = checked_permutation(src_dst, place.size)
    sent = [int(peer == targets[place.rank]) for peer in range(place.size)]
    received = [int(target == place.rank) for target in targets]
    row = checked_tensor(self).unsqueeze(0)
    return all_to_all_single(row, received, sent, place.name).squeeze(0)


# A list goes tensor by tensor. Packing it would cost the engine more in copies than it saves in
# calls, hide the shapes from the call check, and tie the results to one block of memory. Arguments
# are checked first, so that a bad one leaves nothing half sent.


def all_reduce_coalesced(
    self: Sequence[Tensor], reduceOp: str, group: GroupLike, tag: str = ""
) -> list[Tensor]:
    """Return `all_reduce` of each tensor of a list, from one collective a tensor.

    Args:
        self: This rank's tensors, which may differ from each other in shape and dtype.
        reduceOp: One of the reductions of `all_reduce`.
        group: The ranks that take part, in any form of `GroupLike`.
        tag: Lists of the same ranks with different tags are independent groups.

    Raises:
        TypeError: The input is not a list or tuple of tensors. Other errors are as for one tensor.
    """
    name = locate(group, tag).name
    for tensor in _checked_list(self):
        checked_reduction(reduceOp, tensor.dtype)
    return [all_reduce(tensor, reduceOp, name) for tensor in self]


def all_gather_into_tensor_coalesced(
    self: Sequence[Tensor], group: GroupLike, tag: str = ""
) -> list[Tensor]:
    """Return `all_gather_tensor` of each tensor of a list, along dimension 0.

    Args:
        self: This rank's tensors, which may differ from each other in shape and dtype.
        group: The ranks that take part, in any form of `GroupLike`.
        tag: Lists of the same ranks with different tags are independent groups.

    Raises:
        TypeError: The input is not a list or tuple of tensors. Other errors are as for one tensor.
    """
    name = locate(group, tag).name
    return [all_gather_tensor(tensor, 0, name) for tensor in _checked_list(self)]


def reduce_scatter_tensor_coalesced(
    inputs: Sequence[Tensor],
    reduceOp: str,
    scatter_dim: Sequence[int],
    group: GroupLike,
    tag: str = "",
) -> list[Tensor]:
    """Return `reduce_scatter_tensor` of each tensor of a list, from one collective a tensor.

    Args:
        inputs: This rank's tensors, which may differ from each other in shape and dtype.
        reduceOp: One of the reductions of `all_reduce`.
        scatter_dim: For each tensor, the dimension to split as `torch.chunk` does.
        group: The ranks that take part, in any form of `GroupLike`.
        tag: Lists of the same ranks with different tags are independent groups.

    Raises:
        ValueError: `scatter_dim` is not a list with one dimension for each tensor.
        TypeError: The input is not a list or tuple of tensors. Other errors are as for one tensor.
    """
    place, inputs = locate(group, tag), _checked_list(inputs)
    if not isinstance(scatter_dim, list | tuple) or len(scatter_dim) != len(inputs):
        raise ValueError(
            f"scatter_dim={scatter_dim!r} does not fit {len(inputs)} tensors. "
            "Pass a list with one dimension for each."
        )
    pairs = list(zip(inputs, scatter_dim, strict=True))
    for tensor, dim in pairs:
        checked_reduction(reduceOp, tensor.dtype)
        scatter_layout(tensor.shape, dim, None, place.size)
    return [reduce_scatter_tensor(tensor, reduceOp, dim, place.name) for tensor, dim in pairs]


def _checked_list(tensors: Sequence[Tensor]) -> list[Tensor]:
    if not isinstance(tensors, list | tuple):
        raise TypeError(
            f"A coalesced collective takes a list of tensors, not {type(tensors).__name__}. "
            "Pass a list or a tuple."
        )
    return [checked_tensor(tensor) for tensor in tensors]


# PyTorch's other names. Every collective here is differentiable, so `_autograd` adds nothing.
all_gather_single = all_gather_single_autograd = all_gather_tensor_autograd = all_gather_tensor
reduce_scatter_single = reduce_scatter_tensor
reduce_scatter_single_autograd = reduce_scatter_tensor_autograd = reduce_scatter_tensor
all_to_all_single_autograd = all_to_all_single
all_gather_single_coalesced = all_gather_into_tensor_coalesced
reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced
