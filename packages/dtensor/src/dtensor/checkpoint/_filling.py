"""Giving tensors their values from either format, once all that can be at fault is checked.

A rank reads its part in small pieces, so that its memory stays near its share.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, final

import torch
from torch import Tensor

from dtensor._conversion.boxes import Region, is_held_packed, local_part
from dtensor._conversion.checkpoint_hooks import is_partial
from dtensor._errors import CheckpointError
from dtensor._moves.control import as_bytes
from dtensor._moves.packed import is_nf4
from dtensor._runtime.labels import born
from dtensor._tensor import DTensor
from dtensor.checkpoint._casts import may_lose, require_room
from dtensor.checkpoint._checksums import Digest, Saved, own_share, saved_in, verify_all
from dtensor.checkpoint._errors import HALF_LOADED, UNCHANGED
from dtensor.checkpoint._lazy import Lazy, halves, leaves, volume
from dtensor.checkpoint._team import Team
from dtensor.checkpoint._tensors import allocated, parts


class Read(NamedTuple):
    """`memory` is to get that region of `source`."""

    memory: Tensor
    source: Lazy
    region: Region
    twins: Sequence[Lazy] = ()
    """What the files have for the tensor's other names, which must be equal."""


def reads_from(sources: Sequence[Lazy], tensor: Tensor) -> list[Read]:
    """This rank's part of `tensor` from the first of `sources`, which all have its shape."""
    return [Read(memory, sources[0], region, sources[1:]) for region, memory in parts(tensor)]


@final
class Filling:
    """The reads of one load.

    New memory is filled while the files are checked, since nothing is lost if the load then fails.
    What the caller had is overwritten only after that.
    """

    def __init__(self) -> None:
        self._new: dict[int, Tensor] = {}
        self._reads: list[tuple[Read, torch.dtype, bool]] = []
        self._overwritten: list[DTensor] = []
        self.copies: list[tuple[Tensor, Tensor]] = []
        """Tensors that get their value by `copy_` at the end, each with that value."""

    def new(self, like: Tensor, dtype: torch.dtype | None = None, device: str = "cpu") -> Tensor:
        """A tensor that is split as `like` is, and that the caller gets only if all goes well."""
        made = allocated(like, dtype, device)
        self._new[id(made)] = made
        return made

    def add(
        self,
        tensor: Tensor,
        reads: Callable[[Tensor], Iterable[Read]],
        dtype: torch.dtype | None = None,
    ) -> None:
        """Plan to fill `tensor`. Its values must fit `dtype`, if its owner will convert them."""
        is_indirect = isinstance(tensor, DTensor) and (
            tensor._mirror is not None or is_partial(tensor)
        )
        if is_indirect or is_held_packed(tensor):
            self.copies.append((tensor, tensor := self.new(tensor)))
        is_new = id(tensor) in self._new
        if isinstance(tensor, DTensor) and not is_new:
            self._overwritten.append(tensor)
        self._reads += [(read, dtype or tensor.dtype, is_new) for read in reads(tensor)]

    def run(self, verify: bool, team: Team, activity: str) -> None:
        """All ranks call."""
        with team.together(activity, UNCHANGED):
            needed: dict[Digest, Saved] = {}
            for read, dtype, is_new in self._reads:
                needed |= (digests := _digests(read) if verify else {})
                try:
                    _check_values(read, dtype, is_new)
                except CheckpointError:
                    verify_all(digests)  # Damage may be why a value is at fault.
                    raise
            self.copies = [pair for pair in self.copies if not _is_kept(*pair)]
        share = own_share(needed, team)
        with team.together(activity, UNCHANGED):
            verify_all(share)
        for saved in needed.values():
            saved.digests.clear()
        for tensor in self._overwritten:
            born(tensor)._note_write()
            torch.autograd.graph.increment_version(tensor)
        with team.together(activity, HALF_LOADED):
            for read, _, is_new in self._reads:
                for memory, source, region, _ in () if is_new else _pieces(read):
                    memory.copy_(source.read(region))
        with torch.no_grad():
            for target, values in self.copies:
                target.copy_(values)


def _is_kept(target: Tensor, values: Tensor) -> bool:
    """Whether a quantized tensor has these values. Quantizing them again could change them."""
    if not is_held_packed(target):
        return False
    if isinstance(target, DTensor) and not is_nf4(target._local_tensor):
        return False  # The ranks make the same calls.
    is_equal = local_part(target).equal(local_part(values))
    if not is_equal and isinstance(target, DTensor):
        raise CheckpointError(
            f"The file has other values for a quantized weight of shape {list(target.shape)}, "
            "which cannot be quantized part by part. Load the weights, then quantize them, and "
            "then call fully_shard."
        )
    return is_equal


def _digests(read: Read) -> dict[Digest, Saved]:
    found = (pair for lazy in (read.source, *read.twins) for pair in leaves(lazy, read.region))
    return {d: x for x, region in found if isinstance(x, Saved) for d in x.watch(region)}


def _check_values(read: Read, dtype: torch.dtype, is_new: bool) -> None:
    if not (is_new or read.twins or may_lose(read.source.dtype, dtype)):
        return
    for memory, source, region, _ in _pieces(read):
        values = source.read(region)
        if may_lose(values.dtype, dtype):
            first = saved_in(source, region)[0]
            require_room(values, dtype, first.name, first.file)
        if is_new:
            memory.copy_(values)
        for twin in read.twins:
            one, two = (x.to(dtype).contiguous() for x in (values, twin.read(region)))
            # Bytes settle it where a weight holds NaN.
            if not one.equal(two) and as_bytes(one) != as_bytes(two):
                first, other = saved_in(source)[0], saved_in(twin)[0]
                raise CheckpointError(
                    f"The model ties {first.name!r} and {other.name!r}, but they differ in "
                    f"{other.file}. Build it untied, for example with tie_word_embeddings=False."
                )


def _pieces(read: Read) -> Iterator[Read]:
    memory, source, region, _ = read
    if volume(region) <= max(source.piece_bytes / source.dtype.itemsize, 1):
        yield read
        return
    dim = next(dim for dim, side in enumerate(region) if len(side) > 1)
    for half in halves(region, dim):
        part = memory.narrow(dim, half[dim].start - region[dim].start, len(half[dim]))
        yield from _pieces(Read(part, source, half))
