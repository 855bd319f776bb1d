"""The split of a sequence that gives each rank as much causal attention to do as any other."""

from dtensor._errors import ShardingError
from dtensor._layout.placement import Shard

# The last rank has less than 1 / _SECTIONS more to do than the mean. More mean smaller products.
_SECTIONS = 16


def causal_shard(dim: int, length: int, ranks: int) -> Shard:
    """The placement of a sequence that balances causal attention between ranks.

    Under `Shard(dim)` the last rank's tokens read nearly all keys, and the first rank's few. This
    cuts the sequence into 16 sections and deals out each, so every rank has early and late tokens.
    The tensor keeps its order: only which rank holds a token changes.

    Args:
        dim: The tensor dimension that counts tokens.
        length: Its global size, which `ranks` need not divide.
        ranks: The size of the mesh dimension.

    Raises:
        ShardingError: `length` is negative, or `ranks` is not positive.

    Example:
        >>> from dtensor.parallel import causal_shard
        >>> causal_shard(1, 8192, 4)
        Shard(dim=1, period=512)
    """
    if not (isinstance(length, int) and isinstance(ranks, int) and length >= 0 and ranks > 0):
        raise ShardingError(
            f"causal_shard got length={length!r} and ranks={ranks!r}. Give the number of tokens in "
            "a sequence, and the size of the mesh dimension that splits it."
        )
    rounds, rest = divmod(length, ranks)
    if ranks == 1 or rounds < 2:
        return Shard(dim)
    count = min(rounds, _SECTIONS)
    periods = [(rounds + index) // count * ranks for index in range(count)]
    periods[-1] += rest
    return Shard(dim, period=tuple(periods))
