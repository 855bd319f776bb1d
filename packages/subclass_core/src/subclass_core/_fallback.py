"""Runs an operator that a subclass did not register on the tensors that its wrappers stand for."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from subclass_core._aliasing import aliasing_of, tensors_in
from subclass_core._errors import SubclassError
from subclass_core._fieldwise import copy_fields, shell_like
from subclass_core._internals import Operator
from subclass_core._torch import set_geometry

if TYPE_CHECKING:
    from subclass_core._wrapper import WrapperTensor


def how_to_register(cls: type, op: Operator) -> str:
    return (
        f"Register it:\n\n    @{cls.__name__}.implements(torch.ops.{op})\n"
        "    def _(op, *args, **kwargs): ...\n"
    )


def run_unwrapped(
    cls: type[WrapperTensor], rewrap: bool, op: Operator, /, *args: Any, **kwargs: Any
) -> Any:
    """Unwrap each `cls` among the arguments, run `op`, and make its writes and views hold."""
    aliasing = aliasing_of(op)
    wrappers: list[WrapperTensor] = []
    values: dict[int, torch.Tensor] = {}

    def unwrap(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, cls):
            return tensor
        if id(tensor) not in values:
            wrappers.append(tensor)
            values[id(tensor)] = tensor.unwrap()
        return values[id(tensor)]

    plain_args = _map_tensors(unwrap, args)
    plain_kwargs = {name: _map_tensors(unwrap, value) for name, value in kwargs.items()}

    if aliasing.viewed is not None and isinstance(base := aliasing.viewed.of(args, kwargs), cls):
        return _view(op, base, values[id(base)], plain_args, plain_kwargs)

    if op is torch.ops.aten.set_.source_Tensor and any(
        _field_holding(wrapper, values[id(wrapper)]) is None for wrapper in wrappers
    ):
        raise SubclassError(
            f"set_() makes two tensors share memory, but {cls.__name__}.unwrap() computes a new "
            f"tensor, so a write to one would not reach the other. {how_to_register(cls, op)}"
        )

    written = [
        tensor
        for argument in aliasing.written
        for tensor in tensors_in(argument.of(args, kwargs))
        if isinstance(tensor, cls)
    ]
    result = op(*plain_args, **plain_kwargs)
    for wrapper in written:
        _write_back(op, wrapper, values[id(wrapper)])
    if not rewrap or (aliasing.returned and all(aliasing.returned)):
        return result
    return _map_tensors(wrappers[0].rewrap, result)


def _map_tensors(fn: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return fn(value)
    if isinstance(value, list):
        return [_map_tensors(fn, item) for item in value]
    if isinstance(value, tuple):
        return tuple(_map_tensors(fn, item) for item in value)
    return value


def _field_holding(wrapper: WrapperTensor, value: torch.Tensor) -> str | None:
    """The field that `unwrap` returned, or None if it computed the value."""
    return next((name for name in wrapper._fields.names if getattr(wrapper, name) is value), None)


def _view(
    op: Operator,
    base: WrapperTensor,
    value: torch.Tensor,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    cls, name = type(base), _field_holding(base, value)
    if name is None:
        raise SubclassError(
            f"{op} returns a view, but {cls.__name__}.unwrap() computes a new tensor, so a write "
            f"to the view would be lost. {how_to_register(cls, op)}"
        )
    # Not `rewrap`, which is free to copy.
    fields = {field: getattr(base, field) for field in base._fields.names}
    views = op(*args, **kwargs)
    return _map_tensors(lambda view: shell_like(cls, view, fields | {name: view}), views)


def _write_back(op: Operator, wrapper: WrapperTensor, value: torch.Tensor) -> None:
    if _field_holding(wrapper, value) is None:
        copy_fields(wrapper, _rewrap_written(op, wrapper, value))
    elif torch.Tag.inplace_view in op.tags or wrapper.shape != value.shape:
        set_geometry(wrapper, value.size(), value.stride(), value.storage_offset())


def _rewrap_written(op: Operator, wrapper: WrapperTensor, value: torch.Tensor) -> WrapperTensor:
    try:
        return wrapper.rewrap(value)
    except SubclassError as error:
        cls = type(wrapper)
        raise SubclassError(
            f"{op} writes to a {cls.__name__}, whose unwrap() computes a new tensor, so the "
            f"result has to be stored back. {error}"
        ) from None


def become_view(view_op: Operator, op: Operator, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`t_()` and its kin: take the fields and the geometry of the matching view.

    The inner tensors are replaced, not reshaped, since other wrappers may hold them too.
    """
    view = view_op(wrapper, *args, **kwargs)
    if type(view) is not type(wrapper):
        cls = type(wrapper)
        raise SubclassError(
            f"{op} is derived from {view_op}, which returned a {type(view).__name__} and not a "
            f"{cls.__name__}. {how_to_register(cls, op)}"
        )
    vars(wrapper).update({name: getattr(view, name) for name in wrapper._fields.names})
    set_geometry(wrapper, view.size(), view.stride(), view.storage_offset())
    return wrapper
