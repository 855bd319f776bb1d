"""`capture`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dtensor._capture.captured import Captured


def capture(function: Callable[..., Any], *, max_programs: int = 32) -> "Captured":
    """A callable with the results of `function`, which runs none of its Python after a first call.

    The first call with a signature is traced as it runs. Later ones replay a flat program of local
    kernels and collectives, as long as all that the trace depended on is unchanged. Results may
    differ in their last bits. A call that no replay would get right, such as one that needs
    gradients, runs as it is, and a `CaptureWarning` says once why.

    Args:
        function: A function or a module, of plain tensors or DTensors.
        max_programs: How many programs a rank keeps. The one that was used longest ago goes first.

    Returns:
        The callable. Its `counts` has this rank's `traces`, `replays`, `eager_calls` and
        `programs`, and its `reset()` drops the programs.

    Raises:
        TypeError: `function` cannot be called.
        ValueError: `max_programs` is not a positive integer.

    Example:
        >>> import torch, dtensor
        >>> step = dtensor.capture(lambda x: x.neg().relu() + 1)
        >>> [step(torch.tensor([value])).item() for value in (-1.0, -2.0, 3.0)]
        [2.0, 3.0, 1.0]
        >>> step.counts
        Counts(traces=1, replays=2, eager_calls=0, programs=1)
    """
    if not callable(function):
        raise TypeError(f"capture needs a function or a module, but got {type(function).__name__}.")
    if type(max_programs) is not int or max_programs < 1:
        raise ValueError(f"max_programs is {max_programs!r}. Give an integer of 1 or more.")
    from dtensor._capture.captured import Captured  # Most programs need not import the tracer.

    return Captured(function, max_programs)
