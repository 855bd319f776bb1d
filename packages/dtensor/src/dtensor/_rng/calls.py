"""Which calls draw random numbers."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from dtensor._planning.schema import describe
from dtensor._torch import Operator

# Arguments that turn an operator's randomness off where they are 0 or False.
_SWITCHES = ("dropout_p", "dropout", "training")


@functools.cache
def may_draw(op: Operator) -> bool:
    """Attention's backward operators and its choice of kernel carry the tag, but never draw."""
    name = op.name()
    silent = op.namespace == "aten" and ("backward" in name or "sdp_choice" in name)
    return not silent and (
        torch.Tag.nondeterministic_seeded in op.tags or "generator" in describe(op).names
    )


@functools.cache
def switch_of(op: Operator) -> tuple[int, str, Any] | None:
    """The position, name and default of the argument that turns the randomness of `op` off."""
    schema = describe(op)
    for position, name in enumerate(schema.names if op.namespace == "aten" else ()):
        if name in _SWITCHES:
            return position, name, schema.defaults.get(name)
    return None


def draws(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if not may_draw(op):
        return False
    if (switch := switch_of(op)) is None:
        return True
    position, name, default = switch
    return bool(args[position] if position < len(args) else kwargs.get(name, default))
