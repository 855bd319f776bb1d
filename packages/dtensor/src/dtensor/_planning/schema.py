"""What an operator's schema says about its arguments, and which operator it is a variant of."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dtensor._torch import Operator, schema_of


@dataclass(frozen=True)
class Schema:
    names: tuple[str, ...]
    positional: tuple[str, ...]
    defaults: dict[str, Any]
    tensors: tuple[str, ...]
    """The arguments that can hold tensors, apart from `out=` ones."""
    written: tuple[str, ...]
    outs: tuple[str, ...]
    returned: tuple[str | None, ...]
    """For each result, the written argument that it is, if any."""
    is_view: bool

    @property
    def is_inplace(self) -> bool:
        return bool(self.names) and self.returned == (self.names[0],)

    def named(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments by name, with the defaults of those that it leaves out."""
        return self.defaults | dict(zip(self.names, args, strict=False)) | kwargs


@functools.cache
def describe(op: Operator) -> Schema:
    schema = schema_of(op)
    written = [a for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write]
    by_alias = {frozenset(a.alias_info.before_set): a.name for a in written if a.alias_info}
    returned = tuple(
        by_alias.get(frozenset(result.alias_info.before_set)) if result.alias_info else None
        for result in schema.returns
    )
    outs = tuple(a.name for a in written if a.is_out and op.namespace == "aten")
    return Schema(
        names=tuple(a.name for a in schema.arguments),
        positional=tuple(a.name for a in schema.arguments if not a.kwarg_only),
        defaults={a.name: a.default_value for a in schema.arguments if a.has_default_value()},
        tensors=tuple(
            a.name for a in schema.arguments if "Tensor" in str(a.type) and a.name not in outs
        ),
        written=tuple(a.name for a in written),
        outs=outs,
        returned=returned,
        is_view=not written and any(result.alias_info is not None for result in schema.returns),
    )


@functools.cache
def is_sole(op: Operator) -> bool:
    """Whether it is ATen's, and the only one of its name that takes tensors and writes to none."""
    packet = op.overloadpacket
    schemas = {each: describe(each) for each in (getattr(packet, n) for n in packet.overloads())}
    rivals = [each for each, schema in schemas.items() if schema.tensors and not schema.written]
    return op.namespace == "aten" and rivals == [op]


def overloads(names: str, *, outs: bool = False) -> list[Operator]:
    """Those with no `out=`, or those with one, of the ATen operators that this PyTorch has."""
    packets = filter(None, (getattr(torch.ops.aten, name, None) for name in names.split()))
    ops = [getattr(packet, overload) for packet in packets for overload in packet.overloads()]
    return [op for op in ops if bool(describe(op).outs) == outs]


@functools.cache
def functional_variant(op: Operator) -> Operator | None:
    """The operator that returns what the in-place or `out=` operator `op` writes."""
    schema, name = describe(op), schema_of(op).name.partition("::")[2]
    if not schema.outs:
        if not schema.is_inplace:
            return None
        name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    for overload in packet.overloads() if packet is not None else ():
        candidate: Operator = getattr(packet, overload)
        if (
            candidate is not op
            and not describe(candidate).outs
            and _parameters(candidate) == _parameters(op)
        ):
            return candidate
    return None


def _parameters(op: Operator) -> list[tuple[str, str]]:
    outs = describe(op).outs
    return [(a.name, str(a.type)) for a in schema_of(op).arguments if a.name not in outs]
