"""What the tracer needs to know about an operator, worked out once."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from subclass_core._internals import Operator, is_composite, schema_of

aten = torch.ops.aten

_PACKING = "_pack_padded_sequence.default"  # It lacks the tag of a shape that follows data.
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
    composite_on_cuda: bool
    """A few operators have a kernel on one device only, as `rms_norm`'s has on CUDA."""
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
    is_view: bool
    written: tuple[tuple[int, str], ...]
    """The position and name of each argument that it writes to."""
    non_blocking: int | None
    """The position of its argument of that name."""

    def is_composite_for(self, args: tuple[Any, ...]) -> bool:
        if self.composite != self.composite_on_cuda and any(t.is_cuda for t in tensors_in(args)):
            return self.composite_on_cuda
        return self.composite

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
        composite=is_composite(op, on_cuda=False),
        composite_on_cuda=is_composite(op, on_cuda=True),
        repeatable=built_in and torch.Tag.nondeterministic_seeded not in tags,
        reads_data=reads_data,
        query=op.namespace == "profiler" or (returns_no_tensor and not reads_data),
        dynamic_shape=torch.Tag.dynamic_output_shape in tags or op.__name__ == _PACKING,
        addresses_storage=op.overloadpacket in _ADDRESSES_STORAGE,
        reshapes=torch.Tag.inplace_view in tags,
        is_view=built_in and op.is_view,
        written=tuple(
            (position, parameter.name)
            for position, parameter in enumerate(schema.arguments)
            if parameter.alias_info is not None and parameter.alias_info.is_write
        ),
        non_blocking=next(
            (i for i, parameter in enumerate(schema.arguments) if parameter.name == "non_blocking"),
            None,
        ),
    )


def draws_numbers(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this call is random. Attention is marked so even where it has no dropout."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    names = [parameter.name for parameter in schema_of(op).arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    return "dropout_p" not in names or bool(given.get("dropout_p"))


def made_blocking(
    position: int, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of a copy, with `non_blocking` off if it goes to or from the CPU.

    The function may go on to wait for that copy, which takes no operator. A replay would not wait.
    """
    devices = {tensor.device.type for tensor in tensors_in(args)}
    devices |= {arg.type for arg in (*args, *kwargs.values()) if isinstance(arg, torch.device)}
    if "cpu" not in devices or len(devices) == 1:
        return args, kwargs
    if position < len(args):
        return (*args[:position], False, *args[position + 1 :]), kwargs
    return args, {name: value for name, value in kwargs.items() if name != "non_blocking"}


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
