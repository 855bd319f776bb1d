"""Labels, which say which tensor a collective carries. A result's follows from its operands'.

Ranks may make a tensor at different lines, or make others of their own in between. So there are two
ways to tell a new tensor from the rest, and it is enough that one of them agrees.
"""

import struct
from collections.abc import Callable
from typing import NamedTuple

from funcol._extension import engine

Label = bytes
"""`Fields`, packed."""


class Fields(NamedTuple):
    by_order: int
    """A hash of the operators, and of how many of its kind came before each new tensor."""
    content: int
    """One of the values that count as equal and have gone into it, to their last bits."""
    by_place: int
    """One of the operators, and of the call stack at which each new tensor was made."""
    is_opaque: int
    """Whether it comes from a graph or the like, whose operators no other way would repeat."""
    latest: int
    """The number, on this rank, of the latest claim about a tensor that has gone into it."""


_PACKING = struct.Struct("=IIIIQ")
pack, unpack = _PACKING.pack, _PACKING.unpack

ANONYMOUS = pack(0, 0, 0, 0, 0)
OPAQUE = pack(0, 0, 0, 1, 0)

_HALF = 2**32


def fields_of(label: Label) -> Fields:
    return Fields(*unpack(label))


def derive_in_python(salt: int, *labels: Label) -> Label:
    hashes, is_opaque, latest = [salt % _HALF] * 3, 0, 0
    for given in map(fields_of, labels):
        products = [(hashes[at] * 5 + given[at] + 1) * 0x9E3779B1 % _HALF for at in range(3)]
        hashes = [product ^ (product >> 15) for product in products]
        is_opaque, latest = is_opaque | given.is_opaque, max(latest, given.latest)
    return pack(*hashes, is_opaque, latest)


derive: Callable[..., Label] = derive_in_python if engine is None else engine.derive
"""The label of what the operation `salt` makes of tensors with these labels."""
