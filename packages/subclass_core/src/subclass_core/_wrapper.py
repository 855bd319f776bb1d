"""The base class of wrapper subclasses."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, TypeVar, get_args

import torch

from subclass_core import _state
from subclass_core._aliasing import correct_aliases, tensors_in
from subclass_core._borrowing import refuse_borrowing_from
from subclass_core._cache_keys import add_to_cache_key, stable_hash
from subclass_core._compiled_calls import with_new_leaves, wrap_compiled_graph
from subclass_core._dynamo import skip_entry_points
from subclass_core._errors import SubclassError
from subclass_core._fields import Fields
from subclass_core._fieldwise import shell_like
from subclass_core._internals import (
    Operator,
    copy_lazy_signs,
    increment_versions,
    run_with_lazy_signs,
)
from subclass_core._operators import Fallback, Handler, OperatorTable, overloads_of
from subclass_core._torch import (
    DISABLED_TORCH_FUNCTION,
    make_shell,
    record_construction,
)
from subclass_core._written_inputs import count_written_inputs

_Handler = TypeVar("_Handler", bound=Handler)


class WrapperTensor(torch.Tensor):
    """A tensor that holds other tensors and decides what each operator does with them.

    A subclass declares its inner tensors and its metadata as annotated fields, and registers
    operators with `implements`. The class keyword `fallback` decides about the others:

    - `"raise"` (the default): an error that says how to add the operator;
    - `"unwrap"`: run it on the results of `unwrap`, and return plain tensors;
    - `"rewrap"`: the same, and pass the results through `rewrap`;
    - `"decompose"`: replace it by core ATen operators, which must be registered.

    The constructor is not differentiable. The device is that of the first inner tensor.

    Args:
        *args: The fields, in the order of their declaration.
        size: The outer shape. By default that of the first inner tensor.
        stride: The outer strides. By default those of the first inner tensor, or contiguous ones if
            `size` is given.
        dtype: The outer dtype. By default that of the first inner tensor.
        requires_grad: Whether autograd follows the wrapper.
        **kwargs: The fields by name.

    Raises:
        SubclassError: A field hides an attribute of `torch.Tensor`, a `Transient` has no default,
            or the fallback is unknown. Or the constructor's arguments do not match the fields,
            include no tensor, or include a container of tensors.

    Example:
        >>> import torch
        >>> from subclass_core import WrapperTensor
        >>> class Tagged(WrapperTensor, fallback="rewrap"):
        ...     elem: torch.Tensor
        ...     tag: str = "none"
        >>> Tagged(torch.ones(2), "metres") * 2
        Tagged(elem=tensor([2., 2.]), tag='metres')
    """

    _fields: ClassVar[Fields] = Fields()
    _fallback: ClassVar[Fallback] = "raise"
    _operators: ClassVar[OperatorTable]

    __torch_function__ = DISABLED_TORCH_FUNCTION

    def __init_subclass__(cls, *, fallback: Fallback | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if fallback is not None:
            if fallback not in get_args(Fallback):
                raise SubclassError(
                    f"{cls.__name__} has fallback={fallback!r}. Choose from {get_args(Fallback)}."
                )
            cls._fallback = fallback
        fields = Fields()
        for base in reversed(cls.__mro__):
            if issubclass(base, WrapperTensor):
                fields = fields.extended_by(base)
        cls._fields = fields
        cls._operators = OperatorTable(cls)
        skip_entry_points(cls)
        torch.serialization.add_safe_globals([cls])

    def __new__(
        cls,
        *args: Any,
        size: Sequence[int] | None = None,
        stride: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        requires_grad: bool = False,
        **kwargs: Any,
    ) -> Self:
        fields = cls._fields.bind(cls, args, kwargs)
        first = next((value for value in fields.values() if isinstance(value, torch.Tensor)), None)
        if first is None:
            raise SubclassError(
                f"{cls.__name__} got no inner tensor. Declare a field such as "
                "`elem: torch.Tensor`, and pass a tensor for it."
            )
        if size is None:
            size, stride = first.size(), first.stride() if stride is None else stride
        wrapper = make_shell(
            cls,
            size,
            stride,
            None if stride is None else first.storage_offset(),
            dtype=dtype or first.dtype,
            device=first.device,
            requires_grad=requires_grad,
        )
        copy_lazy_signs(wrapper, first)
        vars(wrapper).update(fields)
        return wrapper

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Accept the arguments of any `__new__`, which has done the work."""
        if kwargs.get("requires_grad"):
            wrap_compiled_graph(with_new_leaves)
        if torch.compiler.is_exporting():
            record_construction(self, *args, **kwargs)

    @classmethod
    def implements(cls, *ops: object) -> Callable[[_Handler], _Handler]:
        """Register the decorated function for `ops`, in this class and its subclasses.

        The function is called as `fn(op, *args, **kwargs)`, below autograd. For a view it returns a
        wrapper of views. For an in-place operator it writes to the inner tensors.

        Args:
            *ops: Each is one overload (`aten.add.Tensor`), or all of an operator's (`aten.add`).

        Raises:
            SubclassError: An entry is not an operator, or is one that no subclass ever sees, such
                as `aten.linear`. Or there is none, or the class is `WrapperTensor` itself.

        Example:
            >>> import torch
            >>> from subclass_core import WrapperTensor
            >>> class Scaled(WrapperTensor):
            ...     elem: torch.Tensor
            ...     scale: float
            >>> @Scaled.implements(torch.ops.aten.neg.default)
            ... def _(op, x):
            ...     return Scaled(x.elem.clone(), -x.scale)
            >>> -Scaled(torch.ones(2), 0.5)
            Scaled(elem=tensor([1., 1.]), scale=-0.5)
        """
        if cls is WrapperTensor or not ops:
            raise SubclassError(
                "Call implements() on your own subclass, with at least one operator: "
                "`@MyTensor.implements(torch.ops.aten.mm)`."
            )
        overloads = [overload for op in ops for overload in overloads_of(op)]

        def register(handler: _Handler) -> _Handler:
            cls._operators.register(overloads, handler)
            return handler

        return register

    def unwrap(self) -> torch.Tensor:
        """The tensor that this wrapper stands for: by default, its only inner tensor.

        Raises:
            SubclassError: The default does not apply, so the subclass must define this method.
        """
        inner: torch.Tensor = getattr(self, self._only_inner("unwrap(self)"))
        return inner

    def rewrap(self, tensor: torch.Tensor) -> Self:
        """A wrapper with this one's metadata that stands for `tensor`; the inverse of `unwrap`.

        Args:
            tensor: The value, such as an operator's result.

        Raises:
            SubclassError: The default does not apply, so the subclass must define this method.
        """
        cls = type(self)
        if cls.unwrap is not WrapperTensor.unwrap:
            raise SubclassError(
                f"{cls.__name__} defines unwrap() but not its inverse. Define rewrap(self, tensor)."
            )
        fields = {name: getattr(self, name) for name in self._fields.names}
        fields[self._only_inner("rewrap(self, tensor)")] = tensor
        return shell_like(cls, tensor, fields)

    # PyTorch does the following without an operator, in memory that a wrapper does not have.

    def tolist(self) -> Any:
        """The elements of `unwrap()`, as nested lists."""
        return self.unwrap().tolist()

    def apply_(self, callable: Callable[..., Any]) -> Self:
        """Replace each element by a function of it.

        Args:
            callable: From a number to a number.
        """
        self.copy_(self.unwrap().clone().requires_grad_(self.requires_grad).apply_(callable))
        return self

    def share_memory_(self) -> Self:
        """Move the inner tensors to shared memory."""
        for name in self.__tensor_flatten__()[0]:  # A subclass may first have to complete them.
            getattr(self, name).share_memory_()
        return self

    def is_shared(self) -> bool:
        """Whether all inner tensors are in shared memory."""
        return all(tensor.is_shared() for tensor in self._fields.split(self)[0].values())

    def __dlpack__(self, **options: Any) -> Any:
        raise SubclassError(
            f"A {type(self).__name__} has no memory of its own to export. Pass the result of "
            "unwrap(), or an inner tensor."
        )

    def _only_inner(self, method: str) -> str:
        tensors = self._fields.split(self)[0]
        if len(tensors) == 1:
            ((name, tensor),) = tensors.items()
            if tensor.dtype == self.dtype and tensor.shape == self.shape:
                return name
        raise SubclassError(
            f"{type(self).__name__} does not hold exactly one tensor of its own shape and dtype "
            f"(it holds {', '.join(tensors)}), so its value is unknown. Define {method}."
        )

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Operator,
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        handler, aliasing = cls._operators[func]
        result = run_with_lazy_signs(handler, func, args, kwargs)
        if result is NotImplemented:
            return result
        for argument in aliasing.written:
            _count_write(argument.of(args, kwargs))
        return correct_aliases(aliasing, args, kwargs, result)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        tensors, metadata = self._fields.split(self)
        return list(tensors), (self.dtype, tuple(metadata.items()))

    @classmethod
    def __tensor_unflatten__(
        cls,
        inner_tensors: dict[str, torch.Tensor],
        metadata: Any,
        outer_size: Sequence[int],
        outer_stride: Sequence[int],
    ) -> "WrapperTensor":
        dtype, fields = metadata
        first = next(iter(inner_tensors.values()))
        if type(first) is not torch.Tensor:
            count_written_inputs()
            add_to_cache_key(cls._operators.fingerprint.digest())
        wrapper = make_shell(
            cls, outer_size, outer_stride, first.storage_offset(), dtype=dtype, device=first.device
        )
        copy_lazy_signs(wrapper, first)
        vars(wrapper).update(fields, **inner_tensors)
        return wrapper

    def __coerce_same_metadata_as_tangent__(
        self, metadata: Any, expected_type: type | None = None
    ) -> torch.Tensor | None:
        """Be the gradient of a compiled backward pass that expects a plain one, as for a write."""
        gradient: torch.Tensor = self
        while expected_type is torch.Tensor and isinstance(gradient, WrapperTensor):
            gradient = gradient.unwrap()
        return gradient if type(gradient) is torch.Tensor else None

    def _stable_hash_for_caching(self) -> str:
        """This input's part in the key of the compiler's disk cache."""
        return stable_hash(self)

    @property
    def data(self) -> torch.Tensor:
        """An alias outside autograd. Assigning to it calls `assign_data`."""
        alias = super().data
        if isinstance(alias, WrapperTensor):  # Writes to it must count for no other tensor.
            vars(alias).update({name: t.data for name, t in alias._fields.split(alias)[0].items()})
        return alias

    @data.setter
    def data(self, source: torch.Tensor) -> None:
        self.assign_data(source)

    def assign_data(self, source: torch.Tensor) -> None:
        """Carry out `self.data = source`: take its fields and outer metadata, reset transients.

        Args:
            source: An instance of the same class. Override this method to accept others.

        Raises:
            SubclassError: `source` is of another class.
        """
        _state.assign(self, source)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return _state.deep_copy(self, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _state.pickled(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _state.restore(self, state)

    def __repr__(self) -> str:  # type: ignore[override]
        parts = [f"{name}={getattr(self, name)!r}" for name in self._fields.names]
        if self.requires_grad:
            parts.append("requires_grad=True")
        return f"{type(self).__name__}({', '.join(parts)})"


refuse_borrowing_from(WrapperTensor)


def _count_write(written: Any) -> None:
    """A compiled graph saves inner tensors, whose versions no operator raises below autograd."""
    for wrapper in tensors_in(written):
        if isinstance(wrapper, WrapperTensor):
            inner = wrapper._fields.split(wrapper)[0].values()
            increment_versions([tensor for tensor in inner if type(tensor) is torch.Tensor])
