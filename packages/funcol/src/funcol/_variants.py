"""Collectives that are made of the five basic ones."""

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from funcol._arguments import checked_permutation, checked_reduction, checked_tensor, scatter_layout
from funcol._backend import current_backend
from funcol._collectives import (
    all_gather_tensor,
    all_reduce,
    all_to_all_single,
    dispatch,
    reduce_scatter_tensor,
)
from funcol._operators.library import run_directly
from funcol._operators.observers import can_skip_dispatcher
from funcol._operators.tracing import locate
from funcol._transports.arithmetic import concatenate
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


# Arguments are checked first, so that a bad one leaves nothing half sent.


def all_reduce_coalesced(
    self: Sequence[Tensor], reduceOp: str, group: GroupLike, tag: str = ""
) -> list[Tensor]:
    """Return `all_reduce` of each tensor of a list, from one collective for each dtype.

    Args:
        self: This rank's tensors, which may differ from each other in shape and dtype.
        reduceOp: One of the reductions of `all_reduce`.
        group: The ranks that take part, in any form of `GroupLike`.
        tag: Lists of the same ranks with different tags are independent groups.

    Raises:
        TypeError: The input is not a list or tuple of tensors. Other errors are as for one tensor.
    """
    name = locate(group, tag).name
    reductions = [checked_reduction(reduceOp, tensor.dtype) for tensor in _checked_list(self)]

    def carry_out(tensors: list[Tensor], dims: list[int]) -> list[Tensor]:
        if len(tensors) == 1:
            return [all_reduce(tensors[0], reduceOp, name)]
        shapes = _shapes(tensors, dims)
        total = _send("all_reduce.coalesced", _packed(tensors), reductions[0], shapes, name)
        return _unpacked(total, [tensor.shape for tensor in tensors], tensors)

    return _by_pack(carry_out, list(self), [0] * len(self))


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
    place = locate(group, tag)

    def carry_out(tensors: list[Tensor], dims: list[int]) -> list[Tensor]:
        if len(tensors) == 1:
            return [all_gather_tensor(tensors[0], 0, place.name)]
        own = _packed(tensors)
        arguments = 0, [own.size(0)] * place.size, _shapes(tensors, dims), place.name
        rows = _send("all_gather_into_tensor.coalesced", own, *arguments)
        shapes = [(place.size * (t.size(0) if t.ndim else 1), *t.shape[1:]) for t in tensors]
        return _unpacked(rows.view(place.size, own.size(0)), shapes, tensors)

    return _by_pack(carry_out, _checked_list(self), [0] * len(self))


def reduce_scatter_tensor_coalesced(
    inputs: Sequence[Tensor],
    reduceOp: str,
    scatter_dim: Sequence[int],
    group: GroupLike,
    tag: str = "",
) -> list[Tensor]:
    """Return `reduce_scatter_tensor` of each tensor of a list, from one collective for each dtype.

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
    reductions = [checked_reduction(reduceOp, tensor.dtype) for tensor in inputs]
    pairs = zip(inputs, scatter_dim, strict=True)
    checked = [scatter_layout(tensor.shape, dim, None, place.size)[0] for tensor, dim in pairs]

    def carry_out(tensors: list[Tensor], dims: list[int]) -> list[Tensor]:
        if len(tensors) == 1:
            return [reduce_scatter_tensor(tensors[0], reduceOp, dims[0], place.name)]
        splits = [
            tensor.split_with_sizes(scatter_layout(tensor.shape, dim, None, place.size)[1], dim)
            for tensor, dim in zip(tensors, dims, strict=True)
        ]
        rows = [[pieces[rank] for pieces in splits] for rank in range(place.size)]
        sizes = [sum([piece.numel() for piece in row]) for row in rows]
        arguments = reductions[0], 0, sizes, sizes[place.rank], _shapes(tensors, dims), place.name
        whole = _packed([piece for row in rows for piece in row])
        total = _send("reduce_scatter_tensor.coalesced", whole, *arguments)
        return _unpacked(total, [piece.shape for piece in rows[place.rank]], tensors)

    return _by_pack(carry_out, inputs, checked)


def _by_pack(
    carry_out: Callable[[list[Tensor], list[int]], list[Tensor]],
    tensors: list[Tensor],
    dims: list[int],
) -> list[Tensor]:
    """On legacy each tensor goes alone, since unpacking would wait for the result."""
    packs: dict[Any, list[int]] = {}
    is_native = current_backend() == "native"
    for index, tensor in enumerate(tensors):
        can_pack = is_native and tensor.layout == torch.strided and not tensor.is_quantized
        key = (tensor.dtype, tensor.device) if can_pack else index
        packs.setdefault(key, []).append(index)
    results = list(tensors)
    for pack in packs.values():
        made = carry_out([tensors[at] for at in pack], [dims[at] for at in pack])
        for at, result in zip(pack, made, strict=True):
            results[at] = result
    return results


def _send(name: str, packed: Tensor, *arguments: Any) -> Tensor:
    return (run_directly if can_skip_dispatcher(packed) else dispatch)(name, packed, *arguments)


def _shapes(tensors: list[Tensor], dims: list[int]) -> list[int]:
    """As `_calls.coalesced` takes them."""
    return [n for t, dim in zip(tensors, dims, strict=True) for n in (dim, t.ndim, *t.shape)]


def _packed(tensors: list[Tensor]) -> Tensor:
    vectors = [tensor.flatten() for tensor in tensors]
    if not is_dynamo_compiling():
        return concatenate(vectors)
    with torch.autocast(vectors[0].device.type, enabled=False):  # The way that Dynamo can follow.
        return torch.cat(vectors)


def _unpacked(
    packed: Tensor, shapes: Sequence[Sequence[int]], inputs: list[Tensor]
) -> list[Tensor]:
    """Split along the last dimension, into results that each own their memory."""
    rows = packed.size(0) if packed.ndim == 2 else 1
    lengths = [math.prod(shape) // rows for shape in shapes]
    if rows == 1 and can_skip_dispatcher(packed):  # The same, in fewer operators.
        copies = cast(list[Tensor], torch.split_with_sizes_copy(packed, lengths, -1))
        return [copy.resize_(shape) for copy, shape in zip(copies, shapes, strict=True)]
    results = []
    for part, shape, given in zip(
        packed.split_with_sizes(lengths, -1), shapes, inputs, strict=True
    ):
        part = part.detach() if part.requires_grad and not given.requires_grad else part
        results.append(part.reshape(shape).clone(memory_format=torch.contiguous_format))
    return results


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
