"""The fake copy that PyTorch makes of a graph's input, where that shares its memory."""

from collections.abc import Sequence

import torch
from torch import Tensor, UntypedStorage

from dtensor._runtime.sharded import Sharded
from dtensor._torch import share_storage, unobserved
from subclass_core import set_geometry


def view_of(base: Tensor, copy: Sharded, offset: int) -> Tensor:
    """A view of `base` with the sizes and the local tensor of `copy`.

    Running the view's operators on the fake base would give sizes in terms of the base's symbols,
    which no graph receives.
    """
    view: Sharded = torch.ops.aten.alias.default(base)
    view._local_tensor, view._layout = copy._local_tensor, copy._layout
    view._memory, view._mirror = copy._memory, copy._mirror
    set_geometry(view, copy.shape, copy.stride(), offset)
    return view


def alias_earlier_copies(fake: Sharded, mode: object, number: int) -> None:
    """Show the compiler that two inputs alias, or one would miss a write to the other."""
    copies = vars(mode).setdefault("dtensor_copies", {})
    if (first := copies.setdefault(number, fake)) is not fake:
        share_storage(fake, first)


def join_storage(
    fake: Tensor, storage: UntypedStorage, offset: int, size: Sequence[int], stride: Sequence[int]
) -> Tensor:
    """`fake.set_(...)`, for a storage that may be on the meta device, where no wrapper is."""
    if storage.device != fake.device:
        # PyTorch gives the tensor's aliases the same storage only while that is alive.
        meta, storage = storage, vars(storage).setdefault("stand_in", fake.untyped_storage())
        vars(storage)["meta"] = meta
    with unobserved():
        Tensor.set_(fake, storage, 0, [0], [1])
    set_geometry(fake, size, stride, offset)
    return fake
