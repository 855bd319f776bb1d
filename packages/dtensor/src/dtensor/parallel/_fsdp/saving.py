"""Keeping gathered parameters out of the autograd graph, so that they can be freed.

For a view of one, or for autocast's copy of one, the graph gets a note of how to make it again.
No memory is taken from under a tensor: an output that aliases a parameter stays valid.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, final

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from dtensor._layout.layout import Layout
from dtensor._moves.runs import is_bare
from dtensor._tensor import DTensor
from dtensor._torch import current_saved_tensors_hooks, is_ordinary, version_of, view_base
from dtensor.parallel._fsdp.gathering import Gathered
from subclass_core import skip_dynamo


@final
class Saving:
    """The hooks of one forward pass. Other tensors go to the hooks that were there before."""

    def __init__(self, gathered: Gathered, tensors: Sequence[Tensor]) -> None:
        self.gathered = gathered
        self.outer = current_saved_tensors_hooks()
        self.storages = [value.untyped_storage() for value in gathered.fetch()]
        self.by_storage = {id(storage): index for index, storage in enumerate(self.storages)}
        self.by_edge = {
            (tensor.grad_fn, tensor.output_nr): index
            for index, tensor in enumerate(tensors)
            if tensor.requires_grad
        }

    @contextlib.contextmanager
    def hooks(self) -> Iterator[None]:
        try:
            with saved_tensors_hooks(self._pack, _unpack):
                yield
        finally:  # The graph keeps this object, which must keep neither the values nor the graph.
            self.storages, self.by_storage, self.by_edge = [], {}, {}

    @skip_dynamo
    def _pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        """What gives `tensor` back."""
        local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
        if (index := self._source(tensor, local)) is not None:
            geometry = (local.shape, local.stride(), local.storage_offset())
            layout = tensor._layout if isinstance(tensor, DTensor) else None
            return partial(self._made_again, index, local.dtype, geometry, layout)
        if self.outer is not None:
            return partial(self.outer[1], self.outer[0](tensor))
        return partial(_unchanged, tensor.detach(), version_of(tensor))

    def _source(self, tensor: Tensor, local: Tensor) -> int | None:
        """The parameter from which `tensor` can be made again."""
        if not is_bare(local) or not is_ordinary(local) or local.is_conj() or local.is_neg():
            return None
        if (index := self.by_storage.get(id(local.untyped_storage()))) is not None:
            return index if local.dtype == self.gathered.dtypes[index] else None
        base = tensor if (viewed := view_base(tensor)) is None else viewed
        if (node := base.grad_fn) is None or node.name() != "ToCopyBackward0":
            return None
        if (index := self.by_edge.get(node.next_functions[0])) is None:
            return None
        copy = base._local_tensor if isinstance(base, DTensor) else base
        value = self.gathered.fetch()[index]
        same = (copy.shape, copy.stride(), copy.device, copy.dtype, version_of(base))
        fits = same == (value.shape, value.stride(), value.device, local.dtype, 0)
        return index if fits and copy.untyped_storage() is local.untyped_storage() else None

    def _made_again(
        self, index: int, dtype: torch.dtype, geometry: tuple[Any, ...], layout: Layout | None
    ) -> Tensor:
        if not self.gathered.is_current(index):
            raise _modified(self.gathered.parameters[index])
        local = self.gathered.fetch()[index].to(dtype).as_strided(*geometry)
        return local if layout is None else DTensor._wrap(local, layout)


@skip_dynamo
def _unpack(packed: Callable[[], Tensor]) -> Tensor:
    return packed()


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    if version_of(tensor) != version:  # Autograd leaves this check to whoever has hooks.
        raise _modified(tensor)
    return tensor


def _modified(tensor: Tensor) -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: {tensor.dtype}{list(tensor.shape)}. Write to a copy, or after backward()."
    )
