"""Taking symbols out of a graph: a placement's unit or period, and the arguments of a view.

AOTAutograd stores an output's metadata once, for all calls, and computes only its inner tensors.
So such numbers leave the graph as the sizes of one more inner tensor, which has no elements.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import SymInt, Tensor

from dtensor._compile import view_chains
from dtensor._layout.layout import Layout, read_placement, spell
from dtensor._layout.placement import Shard
from dtensor._layout.sizes import is_static, known
from dtensor._moves.pieces import blank_part
from dtensor._planning.call import flattened, map_nested
from dtensor._runtime.sharded import Sharded
from dtensor._torch import usable
from dtensor._torch.dynamo import is_dynamo_tracing, keep_as_graph_input
from dtensor._torch.symbols import size_tracker

_SYMBOL = "<symbol>"


def _is_open(placement: Any) -> bool:
    return isinstance(placement, Shard) and not is_static(*flattened(placement.sections(0)))


def _contents(tensor: Sharded) -> tuple[Any, Any]:
    """The placements and the view chain, as nested values in which each symbol is an item."""
    placements: tuple[Any, ...] = tensor._layout.placements
    if type(tensor._layout) is not Layout:
        placements = tuple(spell(p) if _is_open(p) else p for p in placements)
    return placements, view_chains.stored(tensor)


def opened(tensor: Sharded) -> tuple[list[str], Any, Any]:
    """The names of the inner tensors; the placements and the view chain, with marks for symbols."""
    placements, chain = contents = _contents(tensor)
    may_be_open = chain is not None or type(tensor._layout) is not Layout
    if may_be_open and any(isinstance(item, SymInt) for item in flattened(contents)):
        placements, chain = map_nested(lambda n: _SYMBOL if isinstance(n, SymInt) else n, contents)
        return ["_local_tensor", "_numbers"], placements, chain
    return ["_local_tensor"], placements, chain


def carrier(tensor: Sharded) -> Tensor:
    """The inner tensor `_numbers`. A symbol may be negative, so it is a difference of two sizes."""
    shape = [0]
    for n in flattened(_contents(tensor)):
        if isinstance(n, SymInt):
            shape += (n, 0) if known(n >= 0) else (torch.sym_max(n, 0), torch.sym_max(-n, 0))  # type: ignore[arg-type]
    return usable(tensor._local_tensor).new_empty_strided(shape, [0] * len(shape))


def closed(placements: Any, chain: Any, numbers: Tensor) -> tuple[Any, Any]:
    """The inverse of `opened`, given the `carrier`."""
    sizes = iter(numbers.shape[1:])

    def filled(item: Any) -> Any:
        return next(sizes) - next(sizes) if type(item) is str and item == _SYMBOL else item

    placements, chain = map_nested(filled, (placements, chain))
    return [read_placement(p) if type(p) is tuple else p for p in placements], chain


def tracked(sizes: Sequence[int]) -> list[int]:
    """Sizes that the graph can return. PyTorch cannot work out a square, such as a stride."""
    return list(map(size_tracker([n for n in sizes if isinstance(n, SymInt)]), sizes))


def pin_fixed_sizes(local: Tensor, layout: Layout) -> None:
    """Fix each symbolic local size that can only be a fixed global one.

    Dynamo makes such a symbol after a change of placement. If the backward pass were the first to
    fix it, AOTAutograd would already have counted it among the graph's outputs.
    """
    if layout.mesh.get_coordinate() is not None:
        for dim, (own, size) in enumerate(zip(local.shape, layout.shape, strict=False)):
            if isinstance(own, SymInt) and type(size) is int and not layout.splits_of(dim):
                bool(own == size)  # This adds the guard.


def keep_local_sizes(local: Tensor) -> None:
    """Pass the graph each symbol of an input's local tensor, as Dynamo does a plain tensor's.

    The backward pass may get only a flattened tensor, from whose size Inductor cannot tell them.
    """
    if is_dynamo_tracing():
        for size in local.shape:
            if isinstance(size, SymInt):
                keep_as_graph_input(size)


def with_plain_shards(tensor: Sharded) -> Sharded:
    """`tensor`, or a blank stand-in if its placements hold symbols, as an input's must not."""
    layout = tensor._layout
    if not any(map(_is_open, layout.placements)):
        return tensor
    placements = [Shard(p.dim) if _is_open(p) else p for p in layout.placements]  # type: ignore[attr-defined]
    layout = layout.placed(placements, layout.order)
    return tensor._wrap(blank_part(tensor._local_tensor, layout), layout)
