"""Walking over a tensor in blocks of bounded size."""

import itertools
from collections.abc import Iterator, Sequence

Block = tuple[tuple[int, int], ...]
"""A (start, stop) range for each dimension."""

PIECE = 2**16
"""Elements drawn at a time on the CPU: enough to hide Python's cost, and within the cache."""


def blocks(shape: Sequence[int], limit: int) -> Iterator[Block]:
    """Blocks of at most `limit` elements, which follow one another in row-major order."""
    if 0 in shape:
        return iter(())
    ranges, room = [], limit
    for size in reversed(shape):
        step = max(room, 1)
        ranges.append([(start, min(start + step, size)) for start in range(0, size, step)])
        room //= size
    return itertools.product(*reversed(ranges))
