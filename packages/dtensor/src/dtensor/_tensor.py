"""`DTensor`: a tensor whose elements lie on the ranks of a mesh."""

from __future__ import annotations

from collections.abc import Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any, Self, final

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from dtensor._compile.hooks import CompilerHooks
from dtensor._conversion import boundary, gradients, pickling
from dtensor._conversion.checkpoint_hooks import CheckpointHooks
from dtensor._conversion.intake import checked_local, fitted, target_of
from dtensor._conversion.optimizer_state import cut_like
from dtensor._conversion.replicas import agree_on_shape, broadcast_replicas
from dtensor._conversion.transforms import layout_of
from dtensor._errors import EagerOnlyError, ShardingError
from dtensor._handlers import flex
from dtensor._handlers.direct_access import DirectAccess
from dtensor._handlers.entry import dispatch
from dtensor._layout.checks import checked_local_gradient, checked_placements
from dtensor._layout.layout import rebuild_layout
from dtensor._layout.mesh import DeviceMesh, rebuild_mesh
from dtensor._layout.mesh_sources import as_mesh
from dtensor._layout.placement import Placement
from dtensor._runtime import compiled
from dtensor._runtime.claims import confirm_read
from dtensor._runtime.labels import born, label_of, relabel
from dtensor._runtime.sharded import Sharded, replicated_layout
from dtensor._torch import Operator, allow_foreach
from dtensor._torch.dynamo import graph_node, may_break_graph
from subclass_core import skip_dynamo

torch.serialization.add_safe_globals([rebuild_layout, rebuild_mesh])


@final
class DTensor(CompilerHooks, CheckpointHooks, DirectAccess):
    """A tensor that behaves as if it were on one device, while each rank holds a part of it.

    Its shape, strides and values are those of the whole tensor, and PyTorch's operators work on
    it. Every rank of the mesh makes the same calls. A plain tensor that meets it counts as
    replicated.

    Most DTensors come from `distribute_tensor` or `from_local`. The constructor is like
    `from_local`, but gives a leaf: no gradient reaches `local_tensor`.

    Args:
        local_tensor: This rank's part.
        device_mesh: The ranks.
        placements: How the tensor lies along each mesh dimension.
        shape: The global shape. By default all ranks' parts are taken to be equally large.
        dtype: Must be that of `local_tensor`.
        requires_grad: Whether the DTensor requires a gradient.
        stride: The global strides.

    Raises:
        ShardingError: The placements do not fit the mesh or the shape, `local_tensor` is not
            this rank's part of such a tensor, or it has another dtype than `dtype`.

    Example:
        >>> import torch, funcol
        >>> from dtensor import Shard, distribute_tensor, init_device_mesh
        >>> def main():
        ...     mesh = init_device_mesh("cpu", (2,))
        ...     x = distribute_tensor(torch.arange(5), mesh, [Shard(0)]) * 10
        ...     return x.shape, x.to_local(), x.sum().item()
        >>> for result in funcol.simulate(main, 2):
        ...     print(*result)
        torch.Size([5]) tensor([ 0, 10, 20]) 100
        torch.Size([5]) tensor([30, 40]) 100
    """

    def __new__(
        cls,
        local_tensor: Tensor,
        device_mesh: Any,
        placements: Sequence[Placement],
        *,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        requires_grad: bool = False,
        stride: Sequence[int] | None = None,
    ) -> Self:
        local = checked_local(local_tensor)
        if requires_grad and may_break_graph():
            raise EagerOnlyError("A graph cannot return a new leaf that requires a gradient.")
        if dtype is not None and dtype != local.dtype:
            raise ShardingError(
                f"dtype is {dtype}, but the local tensor has {local.dtype}. Convert it first."
            )
        local, layout = fitted(local, as_mesh(device_mesh), placements, shape, stride, None)
        return born(boundary.sharing(local, layout)).requires_grad_(requires_grad)  # type: ignore[no-any-return]

    @staticmethod
    def from_local(
        local_tensor: Tensor,
        device_mesh: Any = None,
        placements: Sequence[Placement] | None = None,
        *,
        run_check: bool = False,
        shape: Sequence[int] | None = None,
        stride: Sequence[int] | None = None,
        grad_placements: Sequence[Placement] | None = None,
        order: Sequence[int | str] | None = None,
    ) -> DTensor:
        """The DTensor of which each rank passes its part. It shares that part's memory.

        Args:
            local_tensor: This rank's part. Its gradient is that part of the global gradient.
            device_mesh: The ranks; by default the mesh of an enclosing `with mesh:`.
            placements: How the tensor lies along each mesh dimension; by default replicated.
            run_check: Compare the ranks' shapes, so that uneven parts need no `shape`, and give
                replicas the first rank's values. Without it, nothing is communicated.
            shape: The global shape. By default all parts are taken to be equally large.
            stride: The global strides.
            grad_placements: How the gradients of the ranks' `local_tensor`s are to lie, with the
                Shards of `placements`. By default they are replicated along the other mesh
                dimensions. With `Partial` there, each rank gets a term and none is sent.
            order: The mesh dimensions, in the order in which they split a tensor dimension that
                several of them split. By default left to right.

        Raises:
            ShardingError: The placements do not fit the mesh or the shape, or `local_tensor` is
                not this rank's part of such a tensor, or it is not a plain, dense tensor, or
                `grad_placements` would split its gradient in another way.

        Example:
            >>> import torch, funcol
            >>> from dtensor import DTensor, Shard, init_device_mesh
            >>> def main():
            ...     mesh = init_device_mesh("cpu", (2,))
            ...     part = torch.full((2,), mesh.get_rank())
            ...     return DTensor.from_local(part, mesh, [Shard(0)]).full_tensor()
            >>> funcol.simulate(main, 2)
            [tensor([0, 0, 1, 1]), tensor([0, 0, 1, 1])]
        """
        mesh = as_mesh(device_mesh)
        return _from_local(
            local_tensor, mesh, placements, run_check, shape, stride, grad_placements, order
        )

    def to_local(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        """This rank's part, which shares the DTensor's memory and passes gradients back to it.

        A rank outside the mesh gets an empty vector. A write to the result reaches the other
        aliases. Where one is a view that took communication, every rank must make the write.

        Args:
            grad_placements: How the gradients of the ranks' results lie. By default like this
                tensor, and replicated where it is `Partial`.

        Raises:
            ShardingError: `grad_placements` do not fit the mesh or the tensor.
        """
        result: Tensor = boundary.to_local(self, _of_gradient(self, grad_placements))
        return result

    def redistribute(
        self,
        device_mesh: Any = None,
        placements: Sequence[Placement] | None = None,
        *,
        async_op: bool = False,
        forward_dtype: torch.dtype | None = None,
        backward_dtype: torch.dtype | None = None,
        order: Sequence[int | str] | None = None,
    ) -> DTensor:
        """A copy that lies differently; or this very tensor, if it already lies so.

        Args:
            device_mesh: By default this tensor's mesh. All ranks of both meshes must call.
            placements: How the result lies along each mesh dimension; by default replicated.
            async_op: Accepted for compatibility; the result is always complete.
            forward_dtype: Convert to this dtype before communicating.
            backward_dtype: Communicate the gradient in this dtype.
            order: As for `from_local`.

        Raises:
            ShardingError: The placements do not fit the mesh or the shape.

        Example:
            >>> import torch, funcol
            >>> from dtensor import Shard, distribute_tensor, init_device_mesh
            >>> def main():
            ...     mesh = init_device_mesh("cpu", (2,))
            ...     rows = distribute_tensor(torch.tensor([[1, 2], [3, 4]]), mesh, [Shard(0)])
            ...     columns = rows.redistribute(placements=[Shard(1)])
            ...     return rows.to_local().tolist(), columns.to_local().tolist()
            >>> funcol.simulate(main, 2)
            [([[1, 2]], [[1], [3]]), ([[3, 4]], [[2], [4]])]
        """
        like = layout_of(self)
        mesh = like.mesh if device_mesh is None else as_mesh(device_mesh)
        if forward_dtype or backward_dtype:
            like = like.dense(forward_dtype or self.dtype)
            backward_dtype = backward_dtype or like.dtype
        target = target_of(like, mesh, placements, order)
        result: DTensor = boundary.redistribute(self, target, backward_dtype)
        return result

    def full_tensor(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        """The whole tensor, as a plain one with memory of its own, on every rank of the mesh.

        Args:
            grad_placements: How the gradients of the ranks' results lie; by default replicated.

        Raises:
            ShardingError: `grad_placements` do not fit the mesh or the tensor.
        """
        result = DTensor._whole(self, _of_gradient(self, grad_placements))
        # A transform's wrapper is no DTensor, and an accelerator's result is not read yet.
        if isinstance(self, DTensor) and result.is_cpu:
            confirm_read(self)
        return result

    def _whole(self, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        """`full_tensor`, where the program does not read the values."""
        result: Tensor = boundary.copy_to_local(self, layout_of(self).replicated(), grad_placements)
        return result

    @property
    def device_mesh(self) -> DeviceMesh:
        """The ranks that the tensor lies on."""
        return self._layout.mesh

    @property
    def placements(self) -> tuple[Placement, ...]:
        """How it lies along each mesh dimension."""
        return self._layout.placements

    @property
    def split_order(self) -> tuple[int, ...]:
        """The mesh dimensions, with an outer split of a tensor dimension before an inner one."""
        return self._layout.order

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Operator,
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = compiled.enter(func, args, kwargs)
        return dispatch(func, args, kwargs or {}) if result is NotImplemented else result

    _is_param = property(gradients.is_parameter, gradients.mark_as_parameter)

    def register_hook(self, hook: Any) -> Any:
        """As on a plain tensor. The hook sees the global gradient, which may lie in any way.

        Args:
            hook: Gets the gradient, and may return another in its place.
        """
        if not is_dynamo_compiling():
            gradients.revive_hooks(self)
            if self._data_mesh is not None and self._is_param:
                hook = gradients.UnlessNone(hook)
        return Tensor.register_hook(self, hook)  # type: ignore[no-untyped-call]

    def assign_data(self, source: Tensor) -> None:
        """Carry out `self.data = source`. A plain tensor counts as replicated.

        A fully sharded parameter keeps only its part of a plain tensor with as many dimensions.

        Args:
            source: The tensor whose memory, shape and placements this one takes.
        """
        if not isinstance(source, DTensor) and self._data_mesh is not None and self._is_param:
            source = cut_like(self, source) if source.ndim == self.ndim else source
        if not isinstance(source, DTensor):
            source = self._wrap(source.detach(), replicated_layout(source, self._layout.mesh))
            source._label, source._is_doubted = label_of(self), True
        memory, mirror = source._shared_memory(), source._mirror
        super().assign_data(source)
        self._memory, self._mirror = memory, mirror
        self._path, self._is_doubted = source._path, source._is_doubted

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        self._current()
        result = super().__deepcopy__(memo)
        if self._is_param:
            result._is_param = True  # Copying the mark alone would leave out its hook.
        relabel(result, label_of(self))
        result._is_doubted = self._is_doubted
        return born(result) if self._is_param else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._current()
        rebuild, (*shell, state) = super().__reduce_ex__(protocol)
        pickling.sign(self, state)
        return rebuild, (*shell, state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(pickling.claim(state))
        born(self)

    if not TYPE_CHECKING:
        _local_tensor = pickling.UnclaimedPart()
        __class__ = property(compiled.class_of, vars(object)["__class__"].__set__)

    def __repr__(self) -> str:  # type: ignore[override]
        layout = self._layout
        stale = self._mirror is not None and self._mirror.is_stale
        local = "<to be refreshed>" if stale else repr(self._local_tensor)
        grad = ", requires_grad=True" if self.requires_grad else ""
        return (
            f"DTensor(local_tensor={local}, shape={list(layout.shape)}, "
            f"device_mesh={layout.mesh}, placements={layout.placements}{grad})"
        )


def _of_gradient(tensor: Tensor, placements: Any) -> tuple[Placement, ...] | None:
    if placements is None:
        return None
    return checked_placements(placements, layout_of(tensor).mesh, tensor.ndim)


@graph_node
def _from_local(
    local: Tensor,
    mesh: Any,
    placements: Any,
    run_check: bool,
    shape: Any,
    stride: Any,
    grad_placements: Any,
    order: Any,
) -> DTensor:
    local, mesh = checked_local(local), as_mesh(mesh)
    if run_check:
        shape = agree_on_shape(local, mesh, placements, shape, order)
    local, layout = fitted(local, mesh, placements, shape, stride, order)
    grad_placements = checked_local_gradient(grad_placements, layout)
    if run_check:
        local = broadcast_replicas(local, layout)
    result: DTensor = born(boundary.from_local(local, layout, grad_placements))
    return result


Sharded._public = DTensor
compiled.configure()
allow_foreach(DTensor)
flex.register(DTensor)

# After a graph break Dynamo would compile each of these methods as a frame of its own.
for _base in (DTensor, CompilerHooks, CheckpointHooks, DirectAccess):
    for _member in vars(_base).values():
        if isinstance(_function := getattr(_member, "fget", _member), FunctionType | staticmethod):
            skip_dynamo(_function)
