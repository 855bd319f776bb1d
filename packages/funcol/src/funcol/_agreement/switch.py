"""The switch for all that `_agreement` checks."""

import contextlib
from contextlib import AbstractContextManager

from funcol._agreement.ledger import Ledger, here


def check_ranks(enabled: bool) -> AbstractContextManager[object]:
    """Turn off, or on again, the check that ranks agree on replicated values and on their tensors.

    It takes effect at once. Every rank must switch at the same point of the program.

    Args:
        enabled: Whether to check, as is done by default.

    Returns:
        A context manager that restores the earlier choice on exit. A bare call keeps the new one.

    Raises:
        TypeError: `enabled` is not a bool.

    Example:
        >>> import torch, funcol
        >>> with funcol.check_ranks(False):
        ...     funcol.simulate(lambda: funcol.all_reduce(torch.ones(()), "sum", [0, 1]).item(), 2)
        [2.0, 2.0]
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"check_ranks got {enabled!r}. Pass True or False.")
    # A simulated rank has a choice of its own. Any other thread chooses for the process.
    owner = vars(here).get("ledger", Ledger)
    restore = contextlib.ExitStack()
    restore.callback(setattr, owner, "is_on", owner.is_on)
    owner.is_on = enabled
    return restore
