"""One record for each operator: all that is known of it, whichever layer reads it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, Literal, NamedTuple, final

import torch
from torch import Tensor

from dtensor._planning.schema import Schema, describe, functional_variant
from dtensor._torch import Operator, OperatorPacket

Handler = Callable[[Operator, Sequence[Any], dict[str, Any]], Any]
"""From an operator and its arguments, which are whole tensors, to its result."""

Key = Operator | OperatorPacket | torch.Tag | Callable[[Operator], bool]
"""An overload, all overloads, those with a tag, or those that a function accepts."""


class ValueCheck(NamedTuple):
    """Says that an operator raises for some values of `arguments`, so that all ranks must.

    A rule's local function must make that check before its first collective. An accelerator's
    kernel usually asserts later instead, so only the CPU's ranks agree, unless `on_any_device`.
    """

    arguments: str
    when: Callable[[Any], bool] = lambda call: True
    on_any_device: bool = False


@final
@dataclass(frozen=True, eq=False, slots=True)
class Record:
    """`rule` and `declare` take the fields that have a default as keywords."""

    op: Operator
    schema: Schema
    is_pointwise: bool
    """Its plans then hold for any float, as an optimizer's changing step sizes need."""

    handler: Handler | None = None
    """Takes the calls, where no signature can describe them."""
    detour: Callable[[Sequence[Any]], Callable[..., Any] | None] | None = None
    """From a call's arguments, by their layouts alone, to what takes each such call, if anything
    does. That gets the planned way, as a `Handler`, before a handler's arguments."""

    rule: Callable[[Any], Any] | None = None
    is_checked: bool = False
    """Whether the rule is a user's, and must be tried on values before it is believed."""
    blind_to: Literal["no size", "unsplit sizes", "all sizes"] = "unsplit sizes"
    """What the rule's choice never depends on. A plan then serves a family of calls."""
    local_view: Callable[..., Tensor] | None = None
    """For a view whose arguments are sizes: what makes the local view, given its shape."""
    kernel: Callable[..., Callable[..., Any] | None] | None = None
    """From a call's arguments to a quicker function that does the operator's local work."""
    binding: str | None = None
    """The overload whose arguments `torch.<name>` takes too, and reads in half the time. A
    pointwise operator that has only one need not say so."""
    trusts_strides: bool = False
    """Whether its kernel may take an operand to be dense, which a slice of a replica is not."""
    methods: tuple[str, ...] = ()
    """Those of Tensor that come down to it, besides the ones that have its name."""

    meta: Callable[..., Any] | None = None
    """A meta kernel, where PyTorch has none."""
    corrected: Callable[[Any, Any], Any] | None = None
    """From a call and its meta results to those of the device, where fake tensors are wrong too."""
    depends_on_device: bool = False
    """Whether its results' shapes or dtypes do, which a meta kernel ignores."""
    needs_one_dtype: bool = False
    """Whether it refuses operands of different dtypes, which its meta kernel may not."""

    accumulates: tuple[torch.dtype, ...] = ()
    """The dtypes whose values its kernel adds up in float32, to round only the total."""
    divisor: str | None = None
    """The argument that it divides by, in which a zero acts as an infinite factor does."""
    value_check: ValueCheck | None = None
    is_blank: bool = False
    """Whether it makes a tensor in the likeness of its operand, and takes no values from that."""
    overwrites: bool = False
    """Whether, in place, it writes to its first operand without reading it."""
    ignores: tuple[str, ...] = ()
    """Further arguments that may hold any values, since it does not read them."""
    updates: tuple[str, ...] = ()
    """Statistics that it writes to unless `training` is False, whatever its schema says."""

    keeps_label: bool = False
    """Whether it only copies or aliases, as autograd may do on some ranks and not on others."""
    labels_within: bool = False
    """Whether its handler sees to the labels, by itself or through the operators that it calls."""

    is_random: bool = False
    switch: str | None = None
    """If it is random: the argument that turns that off where it is 0 or False."""
    draws_whole: bool = False
    """Whether its rule has each rank draw all of one device's numbers, and so from one seed."""
    from_bits: Callable[..., Tensor] | None = None
    """For a distribution: from random 64-bit words, a dtype and its parameters to values."""
    draw_part: Callable[..., None] | None = None
    """For a kernel that is no fill: what gives a rank its part of the numbers."""

    def draws(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether this call of the operator draws random numbers."""
        if not self.is_random or self.switch is None:
            return self.is_random
        place = self.schema.names.index(self.switch)
        default = self.schema.defaults.get(self.switch)
        return bool(args[place] if place < len(args) else kwargs.get(self.switch, default))


DEFAULTS = {name: field.default for name, field in Record.__dataclass_fields__.items()}
OF_THE_RULE = ("rule", "is_checked", "blind_to", "local_view", "draws_whole")
"""The fields that a new rule replaces together."""

_INHERITED = {*OF_THE_RULE, "methods", "accumulates", "divisor", "value_check", "overwrites"}

declared: dict[Key, dict[str, Any]] = {}

# By identity, because an operator's `__hash__` is written in Python.
records: dict[int, Record] = {}


def record_of(op: Operator) -> Record:
    """The most specific declaration of each field counts.

    An in-place operator inherits, from its functional variant, what is said of its arithmetic.
    """
    if (found := records.get(id(op))) is not None:
        return found
    schema = describe(op)
    variant = functional_variant(op) if schema.is_inplace else None
    own = [op, op.overloadpacket, *op.tags]
    named = [] if variant is None else [variant, variant.overloadpacket]
    tags = [] if variant is None else variant.tags
    classes = [key for key in declared if isinstance(key, FunctionType) and key(op)]
    fields: dict[str, Any] = {}
    for key in reversed([*own[:2], *named, *own[2:], *tags, *classes]):
        applies = key in own or key in classes
        fields |= {n: v for n, v in declared.get(key, {}).items() if applies or n in _INHERITED}
    unsaid = [name for name in fields.get("updates", ()) if name not in schema.written]
    schema = replace(schema, written=(*schema.written, *unsaid))
    record = Record(op, schema, torch.Tag.pointwise in op.tags, **fields)
    return records.setdefault(id(op), record)
