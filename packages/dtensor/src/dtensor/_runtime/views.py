"""Making the mirrors of views that take communication."""

import functools

from torch import Tensor

from dtensor._layout.layout import Layout
from dtensor._layout.strides import span
from dtensor._moves.moves import Move, move
from dtensor._moves.pieces import copy_into
from dtensor._runtime.aliases import Flips, Mirror
from dtensor._runtime.sharded import Sharded


def mirror_of(
    base: Sharded,
    target: Layout,
    cause: str,
    *,
    is_last_resort: bool = False,
    involution: Move | None = None,
) -> Mirror:
    """A mirror of `base` that lies as `target`, with `involution` applied to its values."""
    pull, push = _links(base._layout, target, cause, is_last_resort, involution, involution)
    flips = _flips_of(base, involution)
    return Mirror(base._shared_memory(), base._mirror, base._current(), pull, push, flips)


def restrided(
    tensor: Sharded, geometry: Layout, cause: str, involution: Move | None = None
) -> Sharded:
    """The replicated alias of `tensor` that reads its memory with any size, strides and offset."""
    memory, layout = tensor._shared_memory(), geometry.replicated()
    memory.collect_writes(None)
    root, flips = memory.layout, _flips_of(tensor, involution)
    if root.mesh.get_coordinate() is None:
        return tensor._view(memory.local.new_empty(0, dtype=layout.dtype), layout, None)
    encode, decode = (functools.partial(fn, root, flips) for fn in (_as_storage, _from_storage))
    pull, push = _links(root, root.replicated(), cause, True, encode, decode)
    mirror = Mirror(memory, None, memory.local, pull, push, flips)
    view = mirror.local.view(layout.dtype).as_strided(layout.shape, layout.stride, layout.offset)
    return tensor._view(view, layout, mirror)


def _flips_of(tensor: Sharded, involution: Move | None) -> Flips:
    flips = () if tensor._mirror is None else tensor._mirror.flips
    return flips if involution is None else (*flips, (involution, tensor.dtype))


def _as_storage(root: Layout, flips: Flips, whole: Tensor) -> Tensor:
    length = root.offset + span(root.shape, root.stride)
    # Rounded up so that it can be viewed as any dtype.
    storage = whole.new_zeros(length + -length % (16 // root.dtype.itemsize))
    copy_into(storage.as_strided(root.shape, root.stride, root.offset), whole)
    for flip, dtype in flips:
        storage = flip(storage.view(dtype))
    return storage


def _from_storage(root: Layout, flips: Flips, storage: Tensor) -> Tensor:
    for flip, dtype in reversed(flips):
        storage = flip(storage.view(dtype))
    return storage.view(root.dtype).as_strided(root.shape, root.stride, root.offset)


def _links(
    source: Layout,
    target: Layout,
    cause: str,
    is_last_resort: bool,
    encode: Move | None,
    decode: Move | None,
) -> tuple[Move, Move]:
    """The copying from a base to its mirror, and back."""

    def pull(local: Tensor) -> Tensor:
        copy = encode is None
        local = move(local, source, target, copy=copy, cause=cause, is_last_resort=is_last_resort)
        return local if encode is None else encode(local)

    def push(local: Tensor) -> Tensor:
        local = local if decode is None else decode(local)
        return move(local, target, source, cause=f"A write through the result of {cause}")

    return pull, push
