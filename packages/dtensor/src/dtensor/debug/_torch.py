"""The private PyTorch names that only `explain` uses, with the reason. Written against 2.13."""

from typing import Any

import torch
import torch.distributed as dist

from subclass_core._internals import FakeTensor, FakeTensorMode, accumulation_hooks, has_storage

# What `item()` dispatches (2.0+).
READ_VALUE = torch.ops.aten._local_scalar_dense.default

# Its fake kernel takes only bfloat16, though the real ones take float32 and float16 too (2.8+).
GROUPED_MM = torch.ops.aten._grouped_mm.default

# The frame around every optimizer's `step`, in which `self` is the optimizer (2.0+).
OPTIMIZER_STEP = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


def dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensors whose storages hold `tensor`. That of a wrapper subclass has no memory (2.2+)."""
    tensor = getattr(tensor, "_local_tensor", tensor)  # To flatten a DTensor may communicate.
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for x in inner if isinstance(x, torch.Tensor) for part in dense_parts(x)]
    return [tensor] if has_storage(tensor) and not torch.nn.parameter.is_lazy(tensor) else []


def device_type_of(tensor: torch.Tensor) -> str:
    """A fake tensor's `device` takes a trip through the dispatcher (2.0+)."""
    return (tensor.fake_device if isinstance(tensor, FakeTensor) else tensor.device).type


def faking() -> Any:
    """A mode that makes new tensors fake, in place of any fake mode that is on (2.0+)."""
    mode: Any = FakeTensorMode(allow_non_fake_inputs=True)
    mode.only_counts = True  # It records no graph, so calls may take their eager way.
    return mode


def copy_accumulation_hooks(source: torch.Tensor, target: torch.Tensor) -> None:
    """Give `target` what `register_post_accumulate_grad_hook` has put on `source`."""
    for hook in (accumulation_hooks(source) or {}).values():
        target.register_post_accumulate_grad_hook(hook)


def ranks_of_boxed_group(group: Any) -> tuple[int, ...]:
    """The ranks of the process group that a `c10d` operator was given (2.0+)."""
    return tuple(dist.get_process_group_ranks(dist.ProcessGroup.unbox(group)))
