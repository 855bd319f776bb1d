"""Arithmetic on sizes that may be symbolic. Nothing here adds a guard, and so a recompilation."""

import torch

from dtensor._torch.symbols import constant_of, follows_from_guards, with_symbols_at

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)

NOMINAL = 16
"""What each symbol counts as in a cost."""

_ORDINARY = frozenset([int])


def is_static(*sizes: int) -> bool:
    """Whether all of `sizes` are ordinary integers."""
    return _ORDINARY.issuperset(map(type, sizes))


def simplest(size: int) -> int:
    """`size`, as an ordinary integer if it can have only one value."""
    if type(size) is int:
        return size
    constant = constant_of(size)
    return size if constant is None else constant


def known(condition: bool) -> bool:
    """Whether `condition` holds for every value of its symbols."""
    return condition if type(condition) is bool else follows_from_guards(condition)


def smaller(a: int, b: int) -> int:
    if type(a) is int and type(b) is int:
        return a if a < b else b
    return simplest(a if known(a <= b) else b if known(b <= a) else torch.sym_min(a, b))


def larger(a: int, b: int) -> int:
    if type(a) is int and type(b) is int:
        return a if a > b else b
    return simplest(a if known(a >= b) else b if known(b >= a) else torch.sym_max(a, b))


def estimate(size: int) -> int:
    """What `size` counts as in a cost.

    The example value would not do: ranks compile at different calls, and a graph from the disk
    cache has seen yet another one, but all must come to the same plan.
    """
    size = simplest(size)
    return size if type(size) is int else max(with_symbols_at(size, NOMINAL), 2)
