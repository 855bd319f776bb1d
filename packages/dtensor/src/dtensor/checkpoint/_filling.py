"""Giving tensors their values from safetensors files, once all that can be at fault is checked.

A rank reads its part in small pieces, so that its memory stays near its share.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

from torch import Tensor

from dtensor._conversion.boxes import boxes, cut, local_part
from dtensor._errors import CheckpointError
from dtensor.checkpoint._casts import may_lose, require_room
from dtensor.checkpoint._checksums import Blocks, Span, own_share, verify_blocks
from dtensor.checkpoint._errors import HALF_LOADED, UNCHANGED
from dtensor.checkpoint._lazy import Lazy, Region, halves, leaves, region_at, volume
from dtensor.checkpoint._safetensors import Stored
from dtensor.checkpoint._team import Team
from dtensor.checkpoint._tensors import allocated, as_bytes, overwriting


class Load(NamedTuple):
    tensor: Tensor
    source: Lazy
    twins: list[Lazy]
    """What the files have for the tensor's other names, which must be equal."""


def stored_in(lazy: Lazy) -> list[Stored]:
    """The tensors in the files that `lazy` is made from."""
    return list({leaf: None for leaf, _ in leaves(lazy) if isinstance(leaf, Stored)})


def fill(
    loads: list[Load], device: str, verify: bool, team: Team, activity: str
) -> list[tuple[Tensor, Tensor]]:
    """Overwrite the real tensors, and return each meta one with its value. All ranks call."""
    stored = [x for _, source, twins in loads for lazy in (source, *twins) for x in stored_in(lazy)]
    with team.together(activity, UNCHANGED):
        for leaf in stored if verify else ():
            leaf.blocks = leaf.checksums()
        targets = [allocated(t, device=device) if t.is_meta else t for t, _, _ in loads]
        pairs = list(zip(loads, targets, strict=True))
        for pair in pairs:
            try:
                _check_values(*pair)
            except CheckpointError:
                verify_blocks(_pending(*pair))  # Damage may be why a value is at fault.
                raise
        needed = {span: blocks for pair in pairs if verify for span, blocks in _pending(*pair)}
    share = own_share(needed, team)
    with team.together(activity, UNCHANGED):
        verify_blocks(share.items())
    for leaf in stored:
        leaf.blocks = None
    with ExitStack() as writes:
        real = [(writes.enter_context(overwriting(t)), s) for t, s, _ in loads if not t.is_meta]
        with team.together(activity, HALF_LOADED):
            for target, source in real:
                for region, memory in _pieces(target, source):
                    memory.copy_(source.read(region))
    return [(load.tensor, target) for load, target in pairs if load.tensor.is_meta]


def _pending(load: Load, target: Tensor) -> Iterator[tuple[Span, Blocks]]:
    """The blocks that this rank's part comes from, and that it has not verified."""
    for lazy in (load.source, *load.twins):
        for offsets, box in boxes(target).items():
            for leaf, region in leaves(lazy, region_at(offsets, box.sizes)):
                if isinstance(leaf, Stored) and (blocks := leaf.blocks):
                    yield from ((span, blocks) for span in blocks.pending(leaf.extent(region)))


def _check_values(load: Load, target: Tensor) -> None:
    """New memory is filled on the way, since nothing is lost if the load fails after that."""
    tensor, source, twins = load
    if not (tensor.is_meta or twins or may_lose(source.dtype, tensor.dtype)):
        return
    for region, memory in _pieces(target, source):
        values = source.read(region)
        if may_lose(values.dtype, tensor.dtype):
            first = next(leaf for leaf, _ in leaves(source, region) if isinstance(leaf, Stored))
            require_room(values, tensor.dtype, first.name, first.file)
        if tensor.is_meta:
            memory.copy_(values)
        for twin in twins:
            one, two = (x.to(tensor.dtype).contiguous() for x in (values, twin.read(region)))
            # Bytes settle it where a weight holds NaN.
            if not one.equal(two) and as_bytes(one) != as_bytes(two):
                first, other = stored_in(source)[0], stored_in(twin)[0]
                raise CheckpointError(
                    f"The model ties {first.name!r} and {other.name!r}, but they differ in "
                    f"{other.file}. Build it untied, for example with tie_word_embeddings=False."
                )


def _pieces(tensor: Tensor, source: Lazy) -> Iterator[tuple[Region, Tensor]]:
    """This rank's part of `tensor`: small regions of it, each with the memory that it lies in."""
    local = local_part(tensor)
    for offsets, box in boxes(tensor).items() if tensor.numel() else ():
        region = region_at(offsets, box.sizes)
        for piece in _split(region, source.piece_bytes / source.dtype.itemsize):
            moved = zip(piece, offsets, box.local_offsets, strict=True)
            starts = [side.start - at + local_at for side, at, local_at in moved]
            yield piece, cut(local, starts, [len(side) for side in piece])


def _split(region: Region, most: float) -> Iterator[Region]:
    if volume(region) <= max(most, 1):
        yield region
        return
    for half in halves(region, next(dim for dim, side in enumerate(region) if len(side) > 1)):
        yield from _split(half, most)
