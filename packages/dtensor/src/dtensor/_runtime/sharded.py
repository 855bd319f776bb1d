"""The state of a DTensor. The class with the public methods derives from this one."""

from typing import Any, Self, cast

import torch
from torch import Tensor, strided

from dtensor._caches import cached
from dtensor._errors import EagerOnlyError
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import REPLICATE
from dtensor._planning.call import flattened
from dtensor._runtime.aliases import Memory, Mirror
from dtensor._torch import increment_versions, share_storage, unobserved, view_base
from subclass_core import Transient, WrapperTensor, make_shell, set_geometry

_make_shell: Any = make_shell  # Positional arguments are parsed faster.


class Sharded(WrapperTensor):
    """A local tensor and a layout. A rank outside the mesh holds an empty vector."""

    _local_tensor: Tensor
    _layout: Layout
    _memory: Transient[Memory | None] = None
    _mirror: Transient[Mirror | None] = None
    _is_exposed: Transient[bool] = False
    """Whether the program has had a plain alias of the local tensor. `_memory` takes this over."""
    _view_chain: Transient[Any] = None
    """How a traced view was made; see `view_chains.py`."""
    _gathered: Transient[dict[Any, Any] | None] = None
    """Copies that the layers which read this tensor share; see `parallel/_tensor/inputs.py`."""
    _data_mesh = cast("DeviceMesh | None", None)
    """Set on a fully sharded parameter and what comes from it; see `_dispatch/own_batches.py`."""
    _compute_dtype = cast("torch.dtype | None", None)
    """With it: the `param_dtype` of the parameter's unit."""
    _owner: Transient["Sharded | None"] = None
    """What a loose view, or a view of one, was made from.

    A shortcut makes loose views: autograd does not know of them, and each has a version counter
    of its own, which `_note_write` keeps in step with those of its aliases.
    """

    @classmethod
    def _wrap(cls, local: Tensor, layout: Layout) -> Self:
        tensor: Self = _make_shell(
            cls,
            layout.shape,
            layout.stride,
            layout.offset,
            None,
            layout.dtype,
            strided,
            local.device,
        )
        tensor._local_tensor = local
        tensor._layout = layout
        return tensor

    def _view(self, local: Tensor, layout: Layout, mirror: Mirror | None) -> Self:
        """A new alias, whose local tensor is a view of `mirror`, or else of this one's."""
        if torch.is_inference_mode_enabled() and not self.is_inference():
            # The view must be able to share its base's version counter.
            with torch.inference_mode(False):
                view = self._wrap(local, layout)
        else:
            view = self._wrap(local, layout)
        share_storage(view, self)
        view._memory = self._memory or self._shared_memory()
        if mirror is not None:
            view._mirror = mirror
        if self._owner is not None:
            view._owner = self
        return view

    def _shared_memory(self) -> Memory:
        if self._memory is None:
            self._memory = Memory(self._local_tensor, self._layout, self._is_exposed)
        return self._memory

    def _current(self) -> Tensor:
        """The local tensor, with all writes to its aliases in it."""
        if (memory := self._memory) is not None:
            if memory.exposed_mirrors:
                memory.collect_writes(self._mirror)
            if self._mirror is not None:
                self._mirror.catch_up()
        return self._local_tensor

    def _expose(self, plain: Tensor) -> None:
        """Note that the program has `plain`, through which it can write to the local tensor."""
        if self._memory is None:
            self._is_exposed = True
        elif self._mirror is None:
            self._memory.is_exposed = True
        elif type(plain) is Tensor:
            self._mirror.expose(plain)

    def _lend(self) -> None:
        """Note that a compiled graph may save the local tensor."""
        if type(self._local_tensor) is Tensor:
            self._shared_memory().lent = True

    def _check_recorded_write(self, operands: Any) -> None:
        """Refuse what autograd would, if it knew that a loose view is a view."""
        if not torch.is_grad_enabled() or not any(
            isinstance(operand, Tensor) and operand.requires_grad for operand in flattened(operands)
        ):
            return
        root = self if (base := view_base(self)) is None else base
        if any(each() is root for each in self._shared_memory().loose):
            raise RuntimeError(
                "A view was created in no_grad mode, and a write to it now needs a gradient. Take "
                "the view with gradients on, or write under torch.no_grad() too."
            )

    def _note_write(self) -> None:
        if self._memory is not None:
            if self._memory.lent:
                # A compiled backward pass checks the versions of the local tensors that it saved,
                # which kernels below autograd leave alone.
                increment_versions((self._local_tensor, self._memory.local))
            if self._memory.marker is not None:
                raise EagerOnlyError(
                    "A graph cannot write to an input that is a view which took communication, or "
                    "that has such a view. Take the view inside the compiled function, clone() "
                    "it, or allow a graph break."
                )
            self._memory.writes += 1
            if self._mirror is not None:
                self._mirror.publish()
            if self._memory.loose:
                aliases = [alias for each in self._memory.loose if (alias := each()) is not None]
                owner = self._owner
                while owner is not None:
                    aliases.append(owner)
                    owner = owner._owner
                torch.autograd.graph.increment_version([a for a in aliases if a is not self])

    def _become(self, other: "Sharded") -> None:
        """Take the geometry and the memory of `other`, and keep this object's autograd state."""
        layout = other._layout
        with unobserved():
            share_storage(self, other)
        set_geometry(self, layout.shape, layout.stride, layout.offset)
        self._local_tensor, self._layout = other._local_tensor, layout
        self._memory, self._mirror = other._shared_memory(), other._mirror
        self._view_chain = other._view_chain


def replicated_layout(tensor: Tensor, mesh: DeviceMesh) -> Layout:
    """The layout that a plain tensor counts as having."""
    return _replicated(mesh, tensor.shape, tensor.stride(), tensor.dtype)


@cached
def _replicated(
    mesh: DeviceMesh, shape: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype
) -> Layout:
    return Layout.of(mesh, (REPLICATE,) * mesh.ndim, shape, dtype, stride=stride)
