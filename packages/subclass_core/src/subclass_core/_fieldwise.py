"""Operators that treat each inner tensor alike, and so suit any subclass.

`nn.Parameter`, `Module.to`, `state_dict` and `load_state_dict` need no more than these.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from subclass_core._errors import SubclassError
from subclass_core._internals import Operator, copy_lazy_signs
from subclass_core._torch import PIN_MEMORY, make_shell

if TYPE_CHECKING:
    from subclass_core._wrapper import WrapperTensor

aten = torch.ops.aten
_Wrapper = TypeVar("_Wrapper", bound="WrapperTensor")


def shell_like(cls: type[_Wrapper], like: torch.Tensor, fields: dict[str, Any]) -> _Wrapper:
    """A `cls` with the outer metadata of `like`, made without calling its constructor."""
    shell = make_shell(
        cls, like.size(), like.stride(), like.storage_offset(), dtype=like.dtype, device=like.device
    )
    copy_lazy_signs(shell, like)
    vars(shell).update(fields)
    return shell


def copy_fields(target: WrapperTensor, source: WrapperTensor, non_blocking: bool = False) -> None:
    """Write the inner tensors of `source` into those of `target`, so that all aliases see it."""
    if not _same_structure(target, source):
        raise SubclassError(
            f"Cannot copy between two {type(target).__name__}s whose metadata or inner shapes "
            f"differ: {_structure(source)} into {_structure(target)}. Convert the source first, "
            "or register aten.copy_ with `implements`."
        )
    for name, tensor in target._fields.split(target)[0].items():
        tensor.copy_(getattr(source, name), non_blocking)


def can_copy_fields(target: Any, source: Any) -> bool:
    return type(target) is type(source) and _same_structure(target, source)


def _structure(wrapper: WrapperTensor) -> dict[str, Any]:
    tensors, metadata = wrapper._fields.split(wrapper)
    return {name: list(tensor.shape) for name, tensor in tensors.items()} | metadata


def _same_structure(first: WrapperTensor, second: WrapperTensor) -> bool:
    return first.shape == second.shape and _structure(first) == _structure(second)


def _alias(op: Operator, wrapper: WrapperTensor) -> WrapperTensor:
    tensors, metadata = wrapper._fields.split(wrapper)
    aliases = {name: op(tensor) for name, tensor in tensors.items()}
    return shell_like(type(wrapper), wrapper, aliases | metadata)


def can_cast_fields(wrapper: WrapperTensor, dtype: torch.dtype | None) -> bool:
    """Whether casting the inner tensors casts the value. Truncating a scale does not."""
    if dtype is None or dtype == wrapper.dtype:
        return True
    return dtype.is_floating_point and wrapper.dtype.is_floating_point


def _copy(op: Operator, wrapper: WrapperTensor, **options: Any) -> WrapperTensor:
    """`clone` and `_to_copy`. A cast reaches the inner tensors that have the outer dtype."""
    tensors, metadata = wrapper._fields.split(wrapper)
    copies = {}
    for name, tensor in tensors.items():
        own = dict(options)
        if tensor.dtype != wrapper.dtype:
            own.pop("dtype", None)
        if tensor.dim() != wrapper.dim():
            own.pop("memory_format", None)
        copies[name] = op(tensor, **own)
    name, first = next(iter(copies.items()))
    # Without a first tensor of the outer shape there are no strides to follow.
    stride = first.stride() if tensors[name].shape == wrapper.shape else None
    dtype = options.get("dtype") or wrapper.dtype
    shell = make_shell(type(wrapper), wrapper.size(), stride, dtype=dtype, device=first.device)
    vars(shell).update(copies | metadata)
    return shell


def _pin(op: Operator, wrapper: WrapperTensor, *args: Any, **kwargs: Any) -> Any:
    # A subclass whose fields may not be read at any time has registered `clone`.
    clone = wrapper.clone()
    if type(clone) is not type(wrapper):
        return op(clone, *args, **kwargs)
    for name, tensor in wrapper._fields.split(clone)[0].items():
        vars(clone)[name] = op(tensor, *args, **kwargs)
    return clone


def _is_pinned(op: Operator, wrapper: WrapperTensor, *args: Any, **kwargs: Any) -> bool:
    return all(op(tensor, *args, **kwargs) for tensor in wrapper._fields.split(wrapper)[0].values())


def _record_stream(op: Operator, wrapper: WrapperTensor, stream: torch.Stream) -> None:
    """Its schema calls it a write, so a fallback would store a computed value back."""
    for tensor in wrapper._fields.split(wrapper)[0].values():
        if tensor.device == wrapper.device:
            op(tensor, stream)


FIELDWISE: dict[Operator, Callable[..., Any]] = {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    aten.clone.default: _copy,
    aten._to_copy.default: _copy,
    PIN_MEMORY: _pin,
    aten.is_pinned.default: _is_pinned,
    aten.record_stream.default: _record_stream,
}
