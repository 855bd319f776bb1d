"""What the tracer needs to know about an operator, worked out once."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from proxy_trace._torch import Operator, is_composite, schema_of

aten = torch.ops.aten

_BUILT_IN = ("aten", "prim", "prims")
_ADDRESSES_STORAGE = (
    aten.as_strided,
    aten.as_strided_,
    aten.as_strided_copy,
    aten.as_strided_scatter,
)


@dataclass(frozen=True)
class Traits:
    """The properties of one operator."""

    composite: bool
    repeatable: bool
    """Equal arguments give equal results. Not assumed of a custom operator."""
    reads_data: bool
    """A number among its results may depend on the elements of a tensor."""
    query: bool
    """It only reports metadata, which the checks on the inputs already pin."""
    dynamic_shape: bool
    addresses_storage: bool
    reshapes: bool
    """It changes the metadata of its first argument in place."""
    written: tuple[tuple[int, str], ...]
    """The position and name of each argument that it writes to."""

    def written_tensors(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        values = [args[i] if i < len(args) else kwargs.get(name) for i, name in self.written]
        return tensors_in(values)


@functools.cache
def traits_of(op: Operator) -> Traits:
    schema, tags = schema_of(op), op.tags
    built_in = op.namespace in _BUILT_IN
    reads_data = torch.Tag.data_dependent_output in tags or not built_in
    returns_no_tensor = bool(schema.returns) and all(
        "Tensor" not in str(result.type) for result in schema.returns
    )
    return Traits(
        composite=is_composite(op),
        repeatable=built_in and torch.Tag.nondeterministic_seeded not in tags,
        reads_data=reads_data,
        query=op.namespace == "profiler" or (returns_no_tensor and not reads_data),
        dynamic_shape=torch.Tag.dynamic_output_shape in tags,
        addresses_storage=op.overloadpacket in _ADDRESSES_STORAGE,
        reshapes=torch.Tag.inplace_view in tags,
        written=tuple(
            (position, parameter.name)
            for position, parameter in enumerate(schema.arguments)
            if parameter.alias_info is not None and parameter.alias_info.is_write
        ),
    )


def shape_follows_data(op: Operator, args: tuple[Any, ...]) -> bool:
    """Whether this call of a `dynamic_shape` operator is one; indexing by integers is not."""
    if op is aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    return True


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors in an operator's arguments or results."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []
