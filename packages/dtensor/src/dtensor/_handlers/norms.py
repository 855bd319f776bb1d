"""RMS norm over split features on the CPU, where PyTorch takes it apart.

It adds `eps` to the mean in place, and a pending mean would then be reduced twice.
"""

from typing import Any

import torch
from torch import Tensor

from dtensor._handlers.composites import Onward, ahead_of_autograd
from dtensor._rules.reductions import summation_dtype
from dtensor._runtime.sharded import Sharded


@ahead_of_autograd(torch.ops.aten.rms_norm.default)
def _rms_norm(
    onward: Onward, x: Tensor, shape: list[int], weight: Any = None, eps: float | None = None
) -> Any:
    dims = list(range(x.ndim - len(shape), x.ndim))
    is_split = isinstance(x, Sharded) and any(s.dim in dims for _, s in x._layout.splits)
    if not (is_split and x.is_cpu and x.is_floating_point()):
        return onward(x, shape, weight, eps)
    fits = weight is None or (list(weight.shape), weight.dtype) == (shape, x.dtype)
    if not fits or list(x.shape[-len(shape) :]) != shape:
        return onward(x, shape, weight, eps)
    wide = x.to(summation_dtype(x.dtype))
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    normed = wide * (wide.square().mean(dims, keepdim=True) + eps).rsqrt()
    return (normed if weight is None else normed * weight).to(x.dtype)
