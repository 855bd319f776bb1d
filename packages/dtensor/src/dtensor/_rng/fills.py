"""Filling a DTensor from a distribution. Most other random operators are made of this."""

from torch import Generator, Tensor

from dtensor._moves.moves import move
from dtensor._moves.pieces import copy_into
from dtensor._moves.runs import run_of
from dtensor._rng.distributions import Distribution
from dtensor._rng.generators import (
    Condition,
    adopt,
)
from dtensor._rng.mode import is_counter_based
from dtensor._rng.operators import drawn, fill_part
from dtensor._runtime.sharded import Sharded


def prepare(tensor: Sharded, given: Generator | None, condition: Condition | None = None) -> bool:
    """Bring the ranks' generators into one state. Returns whether the draw is counter-based."""
    return is_counter_based(adopt(tensor._layout.mesh, given, tensor._local_tensor, condition))


def fill(
    tensor: Sharded, distribution: Distribution, condition: Condition | None = None
) -> Sharded:
    if not run_of(tensor._local_tensor).is_recorded:
        return draw(tensor, distribution, prepare(tensor, distribution.generator, condition))
    local = tensor._current()
    copy_into(local, drawn(local, tensor._layout, distribution, condition))
    return _filled(tensor, local)


def draw(tensor: Sharded, distribution: Distribution, counter_based: bool) -> Sharded:
    """`fill`, after `prepare`."""
    local = tensor._current()
    fill_part(local, tensor._layout, distribution, counter_based)
    return _filled(tensor, local)


def _filled(tensor: Sharded, local: Tensor) -> Sharded:
    layout = tensor._layout
    if any(placement.is_partial() for placement in layout.placements):
        copy_into(local, move(local, layout.reduced(), layout))
    tensor._note_write()
    return tensor
