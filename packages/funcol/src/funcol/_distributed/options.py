"""The trailing arguments of a process group's methods, in any of the forms that they take."""

from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

_REDUCTIONS = (dist.ReduceOp, dist.ReduceOp.RedOpType)


class Options(NamedTuple):
    reduction: str = "sum"
    # What a premultiplied sum multiplies this rank's tensor by.
    factor: float | Tensor | None = None
    root: int = 0
    timeout: timedelta | None = None
    blocking: bool = False


def read_options(*values: Any) -> Options:
    """Read an options object, or the loose root, reduction and timeout that may replace it."""
    operation: Any = None
    root, timeout, blocking = 0, None, False
    for value in values:
        if isinstance(value, _REDUCTIONS):
            operation = value
        elif isinstance(value, int):
            root = value
        elif isinstance(value, timedelta):
            timeout = value
        elif value is not None:
            operation, root = getattr(value, "reduceOp", None), getattr(value, "rootRank", 0)
            timeout, blocking = value.timeout, not getattr(value, "asyncOp", True)
    # PyTorch's mark for the group's own timeout is negative.
    if timeout is not None and timeout.total_seconds() <= 0:
        timeout = None
    reduction = "sum" if operation is None else getattr(operation, "op", operation).name.lower()
    if reduction != "premul_sum":
        return Options(reduction, None, root, timeout, blocking)
    if not isinstance(operation, dist.ReduceOp):
        raise ValueError("PREMUL_SUM needs a factor. Pass ReduceOp.PREMUL_SUM(factor).")
    return Options("sum", operation.__getstate__()[1], root, timeout, blocking)  # type: ignore[index]
