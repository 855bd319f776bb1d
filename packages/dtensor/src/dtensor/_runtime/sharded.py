"""The state of a DTensor. The class with the public methods derives from this one."""

from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

import torch
from torch import Tensor, strided

from dtensor._caches import cached
from dtensor._errors import EagerOnlyError
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import REPLICATE
from dtensor._runtime.aliases import Memory, Mirror
from dtensor._torch import increment_versions, share_storage, unobserved
from funcol._internals import ANONYMOUS, Label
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
    _label: Transient[Label] = ANONYMOUS
    """Which tensor this is, to the other ranks; see `labels.py`. `_memory` takes this over."""
    _path: Transient[int] = 0
    """For a view, a hash of the operators that lead to it."""
    _is_doubted: Transient[bool] = False
    """Whether the program has supplied its replicas, and no one has claimed that they are equal."""
    _view_chain: Transient[Any] = None
    """How a traced view was made; see `view_chains.py`."""
    _gathered: Transient[dict[Any, Any] | None] = None
    """Copies that the layers which read this tensor share; see `parallel/_tensor/inputs.py`."""
    _data_mesh = cast("DeviceMesh | None", None)
    """Set on a fully sharded parameter and what comes from it; see `_handlers/own_batches.py`."""
    _compute_dtype = cast("torch.dtype | None", None)
    """With it: the `param_dtype` of the parameter's unit."""

    if TYPE_CHECKING:
        _public: ClassVar[type["Sharded"]]
        """`DTensor`, of which every instance is."""

    @classmethod
    def _wrap(cls, local: Tensor, layout: Layout) -> Self:
        tensor: Self = _make_shell(
            cls._public,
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
        return view

    def _shared_memory(self) -> Memory:
        if self._memory is None:
            self._memory = Memory(self._local_tensor, self._layout, self._is_exposed, self._label)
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

    def _note_write(self) -> None:
        memory, local = self._memory, self._local_tensor
        if type(local) is Tensor:
            # A backward pass, compiled or after `to_local`, checks the versions of the local
            # tensors that it saved, which kernels below autograd leave alone.
            is_root = memory is None or memory.local is local
            increment_versions((local,) if is_root else (local, memory.local))  # type: ignore[union-attr]
        if memory is None:
            return
        if memory.marker is not None:
            raise EagerOnlyError(
                "A graph cannot write to an input that is a view which took communication, or "
                "that has such a view. Take the view inside the compiled function, clone() "
                "it, or allow a graph break."
            )
        memory.writes += 1
        if self._mirror is not None:
            self._mirror.publish()

    def _become(self, other: "Sharded") -> None:
        """Take the geometry and the memory of `other`, and keep this object's autograd state."""
        layout = other._layout
        with unobserved():
            share_storage(self, other)
        set_geometry(self, layout.shape, layout.stride, layout.offset)
        self._local_tensor, self._layout = other._local_tensor, layout
        self._memory, self._mirror = other._shared_memory(), other._mirror
        self._view_chain, self._path = other._view_chain, other._path
        self._is_doubted = other._is_doubted


def replicated_layout(tensor: Tensor, mesh: DeviceMesh) -> Layout:
    """The layout that a plain tensor counts as having."""
    return _replicated(mesh, tensor.shape, tensor.stride(), tensor.dtype)


@cached
def _replicated(
    mesh: DeviceMesh, shape: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype
) -> Layout:
    return Layout.of(mesh, (REPLICATE,) * mesh.ndim, shape, dtype, stride=stride)
