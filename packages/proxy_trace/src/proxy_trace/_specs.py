"""Describes one leaf of a function's arguments or results, and the graph values that carry it.

A plain tensor or a Python value is one graph value; a wrapper is those of its inner tensors.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from proxy_trace._checks import same_value
from proxy_trace._errors import TraceError
from proxy_trace._objects import Snapshot
from proxy_trace._torch import redispatches
from proxy_trace._wrappers import Shell, take_apart


def mismatch(name: str, what: str, traced: object, given: object) -> TraceError:
    return TraceError(
        f"`{name}` had {what} {traced} when the function was traced, but now has {what} {given}. "
        "The graph holds only for what it was traced with: trace again with these arguments."
    )


@dataclass(frozen=True)
class ValueSpec:
    """A Python value, which the function may have used in any way."""

    value: Any
    snapshot: Snapshot

    def flatten(self, name: str, value: Any, flat: list[Any], check: bool) -> None:
        if check:
            if type(value) is type(self.value) and not self.snapshot.describes(value):
                raise TraceError(
                    f"`{name}` holds other tensors or numbers than when the function was traced. "
                    "Trace again, or pass them as arguments of their own."
                )
            if not same_value(value, self.value):
                raise mismatch(name, "the value", _brief(self.value), _brief(value))
        flat.append(value)

    def build(self, flat: Iterator[Any]) -> Any:
        return next(flat)


@dataclass(frozen=True)
class TensorSpec:
    """A tensor that operators run on directly."""

    properties: dict[str, Any]

    def flatten(self, name: str, value: Any, flat: list[Any], check: bool) -> None:
        if check:
            if not isinstance(value, torch.Tensor) or redispatches(type(value)):
                raise mismatch(name, "type", "Tensor", type(value).__name__)
            _compare(name, self.properties, value)
        flat.append(value)

    def build(self, flat: Iterator[Any]) -> Any:
        return next(flat)


@dataclass(frozen=True)
class WrapperSpec:
    """A wrapper subclass, which the graph never sees."""

    shell: Shell
    properties: dict[str, Any]
    inner: tuple["Spec", ...]

    def flatten(self, name: str, value: Any, flat: list[Any], check: bool) -> None:
        if type(value) is not self.shell.cls:
            raise mismatch(name, "type", self.shell.cls.__name__, type(value).__name__)
        shell, tensors = take_apart(value)
        if shell.names != self.shell.names:
            raise mismatch(name, "the inner tensors", self.shell.names, shell.names)
        if check:
            _compare(name, self.properties, value)
            if not same_value(shell.metadata, self.shell.metadata):
                raise mismatch(name, "the metadata", self.shell.metadata, shell.metadata)
        for field, spec, tensor in zip(shell.names, self.inner, tensors, strict=True):
            spec.flatten(f"{name}.{field}", tensor, flat, check)

    def build(self, flat: Iterator[Any]) -> Any:
        return self.shell.fill([spec.build(flat) for spec in self.inner])


Spec: TypeAlias = ValueSpec | TensorSpec | WrapperSpec


def spec_of(value: Any, *, pin_offset: bool = False) -> Spec:
    """Describe `value`. Its storage offset matters only to operators that address storage."""
    if not isinstance(value, torch.Tensor):
        return ValueSpec(value, Snapshot.of(value))
    properties = _properties(value)
    if not pin_offset:
        properties.pop("storage offset", None)
    if not redispatches(type(value)):
        return TensorSpec(properties)
    shell, tensors = take_apart(value)
    return WrapperSpec(shell, properties, tuple(spec_of(t, pin_offset=pin_offset) for t in tensors))


def flat_values(value: Any) -> list[Any]:
    """The graph values that carry `value`."""
    if not redispatches(type(value)):
        return [value]
    return [flat for inner in take_apart(value)[1] for flat in flat_values(inner)]


def _properties(tensor: torch.Tensor) -> dict[str, Any]:
    properties = {
        "shape": list(tensor.shape),
        "dtype": tensor.dtype,
        "device": tensor.device,
        "layout": tensor.layout,
        "conjugate and negative bits": (tensor.is_conj(), tensor.is_neg()),
    }
    if tensor.layout == torch.strided:
        # Whether `reshape` or `contiguous` copies was decided by the strides. That of a
        # dimension with one element decides nothing.
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        properties["strides"] = [stride if size > 1 else 0 for size, stride in steps]
        properties["storage offset"] = tensor.storage_offset()
    return properties


def _compare(name: str, traced: dict[str, Any], tensor: torch.Tensor) -> None:
    given = _properties(tensor)
    for what, expected in traced.items():
        if given[what] != expected:
            raise mismatch(name, what, expected, given[what])


def _brief(value: object) -> str:
    return "<a tensor>" if isinstance(value, torch.Tensor) else repr(value)
