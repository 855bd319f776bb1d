"""PyTorch's switch for losses over sharded classes, which the rules here do not need."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def loss_parallel() -> Iterator[None]:
    """A context that changes nothing, for code that was written for PyTorch's.

    Inside it or not, `cross_entropy` over sharded classes gathers neither the logits nor their
    gradient.
    """
    yield
