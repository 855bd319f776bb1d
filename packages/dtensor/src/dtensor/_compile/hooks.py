"""The methods through which the compiler takes a DTensor apart, and puts it together again."""

from collections.abc import Callable, Sequence
from typing import Any, Self, final

from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting

from dtensor._compile import alias_markers, fakes, symbolic, tangents, view_chains
from dtensor._conversion.recorded import forward_only
from dtensor._layout import guards
from dtensor._layout.layout import Layout
from dtensor._runtime.claims import labelling_graph
from dtensor._runtime.sharded import Sharded
from dtensor._torch import FakeTensor, is_being_faked
from dtensor._torch.frames import (
    FAKING_A_VIEW,
    REMAKING_A_VIEW,
    caller_unwraps_outputs,
    module_assigns_data,
    storage_being_faked,
)
from subclass_core import count_written_inputs, skip_dynamo, wrap_compiled_graph


@final
class _HiddenFromConversion:
    """A method that `Module.to` does not find, so that it converts a parameter as a plain one."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self.method: Any = skip_dynamo(method)

    @skip_dynamo
    def __get__(self, tensor: Any, cls: type | None = None) -> Any:
        if tensor is not None and module_assigns_data():
            raise AttributeError(self.method.__name__)
        return self.method.__get__(tensor, cls)


class CompilerHooks(Sharded):
    """A base of `DTensor`. The public methods are here because the compiler calls them too."""

    _numbers = property(symbolic.carrier)

    @_HiddenFromConversion
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        self._current()
        if type(self._local_tensor) is FakeTensor and is_exporting() and caller_unwraps_outputs():
            self._local_tensor = forward_only(self._local_tensor)
        layout, (names, placements, chain) = self._layout, symbolic.opened(self)
        marker = alias_markers.marker_of(self)
        data = () if self._data_mesh is None else (self._data_mesh,)
        return names, (layout.mesh, placements, layout.order, marker, chain, *data)

    @classmethod
    def __tensor_unflatten__(
        cls,
        inner_tensors: dict[str, Tensor],
        metadata: Any,
        outer_size: Sequence[int],
        outer_stride: Sequence[int],
    ) -> Self:
        local = inner_tensors["_local_tensor"]
        mesh, placements, order, marker, chain, *data = metadata
        if "_numbers" in inner_tensors:
            placements, chain = symbolic.closed(placements, chain, inner_tensors["_numbers"])
        if type(local) is not Tensor:
            outer_size, outer_stride = map(symbolic.tracked, (outer_size, outer_stride))
        layout = Layout.of(
            mesh, placements, outer_size, local.dtype, stride=outer_stride, order=order
        )
        if type(local) is not Tensor:
            symbolic.pin_fixed_sizes(local, layout)
            symbolic.keep_local_sizes(local)
            count_written_inputs()
            wrap_compiled_graph(labelling_graph)
        guards.guard_on_situation()
        tangents.accept_plain_gradients(cls)
        tensor = cls._wrap(local, layout)
        tensor._is_exposed = is_exporting()  # Whoever runs the program holds its inputs' parts.
        if data:
            (tensor._data_mesh,) = data
        if type(local) is FakeTensor and (storage := storage_being_faked()) is not None:
            fakes.alias_earlier_copies(tensor, local.fake_mode, storage)
        view_chains.restore(tensor, chain)
        if marker is not None:
            alias_markers.restore(tensor, marker)
        return tensor

    def as_strided(self, *args: Any, **kwargs: Any) -> Tensor:
        """A view by global sizes and strides. Unless nothing changes, it gathers the tensor.

        Args:
            *args: `size`, `stride` and `storage_offset`, as for the whole tensor.
            **kwargs: The same, by name.

        Raises:
            RuntimeError: The view reaches past the end of the whole tensor's memory.
        """
        if not is_dynamo_compiling() and (remaking := REMAKING_A_VIEW.read(1)):
            return view_chains.follow(*remaking)
        return Tensor.as_strided(self, *args, **kwargs)

    def _view_func_unsafe(self, base: Tensor, *visitors: Any) -> Tensor:
        if prepared := FAKING_A_VIEW.read(2):
            return fakes.view_of(base, *prepared)
        return Tensor._view_func_unsafe(self, base, *visitors)  # type: ignore[no-any-return]

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """Take the memory, shape and placements of `source`. Plain memory counts as replicated.

        Args:
            *args: `source`, a tensor or a storage; then its offset, size and strides, if new.
            **kwargs: The same, by name.
        """
        if not is_dynamo_compiling() and is_being_faked(self._local_tensor):
            return fakes.join_storage(self, *args)
        return Tensor.set_(self, *args, **kwargs)

    def _stable_hash_for_caching(self) -> str:
        return f"{super()._stable_hash_for_caching()} {guards.cache_key()}"

    def __coerce_tangent_metadata__(self) -> Tensor:
        return tangents.expected(self)

    def __coerce_same_metadata_as_tangent__(
        self, metadata: Any, expected_type: type | None = None
    ) -> Any:
        if expected_type not in (None, Tensor, type(self)):
            return None
        return tangents.coerced(self, metadata)
