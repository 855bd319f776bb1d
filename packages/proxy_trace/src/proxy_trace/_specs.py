"""Describes one leaf of a function's arguments or results, and the graph values that carry it.

A plain tensor or a Python value is one graph value; a wrapper is those of its inner tensors.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

from proxy_trace._checks import same_value
from proxy_trace._errors import TraceError
from proxy_trace._formulas import SYMBOLIC, Formula, evaluate, formula_of, symbols_in
from proxy_trace._objects import Snapshot, instances_within
from proxy_trace._sizes import Guard
from proxy_trace._torch import redispatches
from proxy_trace._wrappers import Shell, take_apart

_OFFSET = "storage offset"
_GEOMETRY = {"shape": ".size({})", "strides": ".stride({})", _OFFSET: ".storage_offset()"}


def mismatch(name: str, what: str, traced: object, given: object) -> TraceError:
    return TraceError(
        f"`{name}` had {what} {traced} when the function was traced, but now has {what} {given}. "
        "The graph holds only for what it was traced with: trace again with these arguments."
    )


@dataclass
class Check:
    """The comparison of one call with the example, and the sizes that it has met so far."""

    pin_offset: bool
    """The storage offset matters only to operators that address storage."""
    symbols: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    pending: list[tuple[str, str, list[Formula], list[Any]]] = field(default_factory=list)

    def compare(self, name: str, traced: dict[str, Any], tensor: torch.Tensor) -> None:
        given = _properties(tensor)
        for what, expected in traced.items():
            if what in _GEOMETRY and not all(type(entry) is int for entry in expected):
                self.match(name, what, expected, given[what])
            elif (self.pin_offset or what != _OFFSET) and given[what] != expected:
                raise mismatch(name, what, expected, given[what])

    def match(self, name: str, what: str, expected: list[Formula], given: list[Any]) -> None:
        """Give each new symbol its value. Formulas wait until all symbols have one."""
        if len(given) != len(expected):
            raise mismatch(name, "rank", len(expected), len(given))
        for dim, (formula, value) in enumerate(zip(expected, given, strict=True)):
            if isinstance(formula, str) and formula not in self.symbols:
                self.symbols[formula] = value
                self.origins[formula] = name + _GEOMETRY.get(what, "").format(dim)
        if self.pin_offset or what != _OFFSET:
            self.pending.append((name, what, expected, given))

    def finish(self, guards: Sequence[Guard]) -> None:
        for guard in guards:
            guard.check(self.symbols, self.origins)
        for name, what, formulas, given in self.pending:
            if not set().union(*map(symbols_in, formulas)) <= self.symbols.keys():
                continue  # It came from another trace, whose guards cover it.
            expected = [evaluate(formula, self.symbols) for formula in formulas]
            if given != expected:
                raise TraceError(
                    f"`{name}` has {what} {given}, but with these sizes the trace holds only for "
                    f"{what} {expected}. Trace again with these arguments."
                )


@dataclass(frozen=True)
class NumberSpec:
    """A symbolic number."""

    formula: Formula

    def flatten(self, name: str, value: Any, flat: list[Any], check: Check | None) -> None:
        if check:
            if not isinstance(value, (int, float, *SYMBOLIC)):
                raise mismatch(name, "type", "number", type(value).__name__)
            check.match(name, "the value", [self.formula], [value])
        flat.append(value)

    def build(self, flat: Iterator[Any]) -> Any:
        return next(flat)


@dataclass(frozen=True)
class ValueSpec:
    """A Python value, which the function may have used in any way."""

    value: Any
    snapshot: Snapshot

    def flatten(self, name: str, value: Any, flat: list[Any], check: Check | None) -> None:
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

    def flatten(self, name: str, value: Any, flat: list[Any], check: Check | None) -> None:
        if check:
            if not isinstance(value, torch.Tensor) or redispatches(type(value)):
                raise mismatch(name, "type", "Tensor", type(value).__name__)
            check.compare(name, self.properties, value)
        flat.append(value)

    def build(self, flat: Iterator[Any]) -> Any:
        return next(flat)


@dataclass(frozen=True)
class WrapperSpec:
    """A wrapper subclass, which the graph never sees."""

    shell: Shell
    properties: dict[str, Any]
    inner: tuple["Spec", ...]

    def flatten(self, name: str, value: Any, flat: list[Any], check: Check | None) -> None:
        if type(value) is not self.shell.cls:
            raise mismatch(name, "type", self.shell.cls.__name__, type(value).__name__)
        shell, tensors = take_apart(value)
        if shell.names != self.shell.names:
            raise mismatch(name, "the inner tensors", self.shell.names, shell.names)
        if check:
            check.compare(name, self.properties, value)
            if not same_value(shell.metadata, self.shell.metadata):
                raise mismatch(name, "the metadata", self.shell.metadata, shell.metadata)
        for part, spec, tensor in zip(shell.names, self.inner, tensors, strict=True):
            spec.flatten(f"{name}.{part}", tensor, flat, check)

    def build(self, flat: Iterator[Any]) -> Any:
        inner = [spec.build(flat) for spec in self.inner]
        return self.shell.with_numbers(flat).fill(inner)


@dataclass(frozen=True)
class SizeSpec:
    """A `torch.Size` among the results, whose entries the graph computes."""

    rank: int

    def flatten(self, name: str, value: Any, flat: list[Any], check: Check | None) -> None:
        flat += value

    def build(self, flat: Iterator[Any]) -> Any:
        return torch.Size([next(flat) for _ in range(self.rank)])


Spec: TypeAlias = SizeSpec | NumberSpec | ValueSpec | TensorSpec | WrapperSpec


def spec_of(value: Any) -> Spec:
    """Describe an argument."""
    if isinstance(value, SYMBOLIC):
        return NumberSpec(formula_of(value))
    if not isinstance(value, torch.Tensor):
        return ValueSpec(value, Snapshot.of(value))
    properties = _properties(value)
    for what in properties.keys() & _GEOMETRY:
        properties[what] = list(map(formula_of, properties[what]))
    if not redispatches(type(value)):
        return TensorSpec(properties)
    shell, tensors = take_apart(value)
    return WrapperSpec(shell.without_symbols()[0], properties, tuple(map(spec_of, tensors)))


def result_spec(value: Any, flat: list[Any]) -> Spec:
    """Describe a result, and add to `flat` the values that the graph must return for it."""
    if isinstance(value, torch.Size):
        flat += value
        return SizeSpec(len(value))
    if not redispatches(type(value)):
        flat.append(value)
        return TensorSpec({})
    shell, tensors = take_apart(value)
    inner = tuple(result_spec(tensor, flat) for tensor in tensors)
    shell, numbers = shell.without_symbols()
    if instances_within(shell.metadata, SYMBOLIC):
        raise TraceError(
            f"The function returns a {type(value).__name__} whose metadata holds a symbolic size "
            "inside an object, where a replay cannot fill it in. Keep sizes in plain tuples, "
            "return the inner tensors, or pass tracing_mode='fake'."
        )
    flat += numbers
    return WrapperSpec(shell, {}, inner)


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
        properties["strides"] = [0 if _is_trivial(size) else stride for size, stride in steps]
        properties[_OFFSET] = [tensor.storage_offset()]
    return properties


def _is_trivial(size: Any) -> bool:
    return isinstance(size, int) and size < 2


def symbols_of(spec: Spec) -> set[str]:
    """The symbols that get a value when an argument is compared with `spec`."""
    if isinstance(spec, ValueSpec | SizeSpec):
        return set()
    if isinstance(spec, NumberSpec):
        formulas = [spec.formula]
    else:
        formulas = [entry for what in _GEOMETRY for entry in spec.properties.get(what, ())]
    inner = spec.inner if isinstance(spec, WrapperSpec) else ()
    return {entry for entry in formulas if isinstance(entry, str)}.union(*map(symbols_of, inner))


def _brief(value: object) -> str:
    return "<a tensor>" if isinstance(value, torch.Tensor) else repr(value)
