"""A signature fitted to the shapes of one call."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import final

from dtensor._errors import ShardingError
from dtensor._layout.layout import Layout
from dtensor._layout.sizes import simplest
from dtensor._planning.call import Call
from dtensor._planning.signature import Dims, Factor, Signature, Window, parse, parse_dims

Axis = tuple[Factor, ...] | Window
"""The factors of one dimension, outermost first; none if it must be whole."""


@final
@dataclass(frozen=True)
class Factors:
    """The factors of each dimension of each operand and result, and their sizes."""

    inputs: list[list[Axis]]
    outputs: list[list[Axis]]
    sizes: dict[Factor, int]
    whole: set[Factor]


def factors_of(axis: Axis) -> tuple[Factor, ...]:
    return (axis.factor,) if isinstance(axis, Window) else axis


def fit(signature: Signature, call: Call) -> Factors | None:
    """Fit `signature` to `call`; None if a tensor has another number of dimensions."""
    given, returned = _entries(signature, call)
    tensors = call.operands + [r if isinstance(r, Layout) else None for r in call.results]
    axes = []
    for dims, tensor in zip(given + returned, tensors, strict=True):
        expanded = [] if tensor is None else _expand(dims, tensor.ndim)
        if expanded is None:
            return None
        axes.append(expanded)
    shapes = [() if tensor is None else [*map(simplest, tensor.shape)] for tensor in tensors]
    sizes, whole = dict(signature.sizes), set(signature.whole)

    for _, _, factor, size in _plain(axes, shapes):
        if factor not in sizes or (sizes[factor] == 1 and factor not in signature.sizes):
            sizes[factor] = size
    for tensor_axes, shape in zip(axes, shapes, strict=True):
        named = [factor for axis in tensor_axes for factor in factors_of(axis)]
        if len(set(named)) < len(named):
            whole.update(factor for factor in named if named.count(factor) > 1)
        for dim, axis in enumerate(tensor_axes):
            if isinstance(axis, tuple) and len(axis) > 1 and not _solve(axis, shape[dim], sizes):
                if shape[dim] != 1:
                    return None
                tensor_axes[dim] = ()
    for index, dim, factor, size in _plain(axes, shapes):
        if size != sizes[factor]:
            if size == 1 and index < len(given):
                axes[index][dim] = ()
            else:
                whole.add(factor)
    whole.update(factor for factor, size in sizes.items() if size == 0)
    return Factors(axes[: len(given)], axes[len(given) :], sizes, whole)


def _entries(signature: Signature, call: Call) -> tuple[list[Dims], list[Dims]]:
    inputs, outputs = signature.inputs, signature.outputs
    if isinstance(inputs, str):
        listed, outputs = parse(inputs)
        inputs = dict(zip(call.schema.tensors, listed, strict=False))
    if isinstance(inputs, Mapping):
        inputs = [inputs[slot.name] for slot in call.slots if slot.name in inputs]
    if len(inputs) != len(call.operands) or (call.results and not outputs):
        raise ShardingError(
            f"The sharding rule of {call.op} does not describe all its tensors. Give it an entry "
            f"for each of {', '.join(slot.name for slot in call.slots)}, and for the result."
        )
    last = len(outputs) - 1
    return list(inputs), [outputs[min(index, last)] for index in range(len(call.results))]


def _expand(dims: Dims, ndim: int) -> list[Axis] | None:
    terms = parse_dims(dims) if isinstance(dims, str) else dims
    axes: list[Axis] = []
    for term in terms:
        if term is ...:
            axes += [(f".{distance}",) for distance in range(ndim - len(terms) + 1, 0, -1)]
        else:
            axes.append(() if term is None else (term,) if isinstance(term, str | int) else term)
    return axes if len(axes) == ndim else None


def _plain(
    axes: list[list[Axis]], shapes: Sequence[Sequence[int]]
) -> Iterator[tuple[int, int, Factor, int]]:
    """The (tensor, dimension, factor, size) of each dimension that is one factor."""
    for index, tensor_axes in enumerate(axes):
        for dim, axis in enumerate(tensor_axes):
            if isinstance(axis, tuple) and len(axis) == 1:
                yield index, dim, axis[0], shapes[index][dim]


def _solve(compound: tuple[Factor, ...], size: int, sizes: dict[Factor, int]) -> bool:
    """Work out the one unknown factor of `compound`, and tell whether their product is `size`."""
    unknown = [factor for factor in compound if factor not in sizes]
    known = math.prod(sizes[factor] for factor in compound if factor in sizes)
    if len(unknown) == 1 and known != 0 and size % known == 0:
        sizes[unknown[0]] = simplest(size // known)
        return True
    return not unknown and bool(known == size)
