"""Keeping gathered parameters out of the autograd graph, so that they can be freed.

For a view of one, or for autocast's copy of one, the graph gets a note of how to make it again.
No memory is taken from under a tensor: an output that aliases a parameter stays valid.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, final

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from dtensor._layout.layout import Layout
from dtensor._moves.runs import is_bare
from dtensor._tensor import DTensor
from dtensor._torch import (
    current_saved_tensors_hooks,
    is_ordinary,
    node_number,
    saved_by,
    version_of,
    view_base,
)
from dtensor.parallel._fsdp.gathering import Gathered
from subclass_core import skip_dynamo


@final
class Saving:
    """What one forward pass has saved is exchanged at its end, since `torch.func` takes no hooks.

    But a saved tensor takes only one pair of them. So where the program has its own, ours come
    first, and pass the other tensors on.
    """

    def __init__(self, gathered: Gathered, tensors: Sequence[Tensor], first_node: int) -> None:
        self.gathered, self.first_node, self.seen = gathered, first_node, set[Any]()
        self.outer = current_saved_tensors_hooks()
        self.storages = [value.untyped_storage() for value in gathered.fetch()]
        self.by_storage = {id(storage): index for index, storage in enumerate(self.storages)}
        self.packed = {id(tensors[index]): index for index in gathered.packed}
        self.by_edge = {
            (tensor.grad_fn, tensor.output_nr): index
            for index, tensor in enumerate(tensors)
            if tensor.requires_grad
        }

    @contextlib.contextmanager
    def hooks(self) -> Iterator[None]:
        try:
            with (
                saved_tensors_hooks(self._pack, _unpack) if self.outer else contextlib.nullcontext()
            ):
                yield
        finally:  # The graph keeps this object, which must keep neither the values nor the graph.
            self.storages, self.by_storage, self.by_edge, self.packed = [], {}, {}, {}
            self.seen.clear()

    def release(self, outputs: Iterable[Tensor]) -> None:
        """Exchange what this call's nodes that lead to `outputs` have saved of the parameters."""
        waiting: list[Any] = [output.grad_fn for output in outputs]
        while waiting and not self.outer:
            node = waiting.pop()
            if node is None or node in self.seen or node_number(node) < self.first_node:
                continue
            self.seen.add(node)
            waiting += (following for following, _ in node.next_functions)
            for saved in saved_by(node):
                if (note := self._note(saved.data)) is not None:
                    saved.register_hooks(partial(_instead, note), _unpack)

    @skip_dynamo
    def _pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        return self._note(tensor) or partial(self.outer[1], self.outer[0](tensor))

    def _note(self, tensor: Tensor) -> Callable[[], Tensor] | None:
        """What makes `tensor` again, if it comes from a parameter."""
        if id(tensor) in self.packed:
            return partial(self._value, self.packed[id(tensor)])
        local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
        if (index := self._source(tensor, local)) is None:
            return None
        geometry = (local.shape, local.stride(), local.storage_offset())
        layout = tensor._layout if isinstance(tensor, DTensor) else None
        return partial(self._made_again, index, local.dtype, geometry, layout)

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
        local = self._value(index).to(dtype).as_strided(*geometry)
        return local if layout is None else DTensor._wrap(local, layout)

    def _value(self, index: int) -> Tensor:
        if not self.gathered.is_current(index):
            raise _modified(self.gathered.parameters[index])
        return self.gathered.fetch()[index]


@skip_dynamo
def _unpack(packed: Callable[[], Tensor]) -> Tensor:
    return packed()


def _instead(note: Callable[[], Tensor], tensor: Tensor) -> Callable[[], Tensor]:
    return note


def _modified(tensor: Tensor) -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: {tensor.dtype}{list(tensor.shape)}. Write to a copy, or after backward()."
    )
