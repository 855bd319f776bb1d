"""The private PyTorch names that only `explain` uses, with the reason. Written against 2.13."""

from typing import Any

import torch
import torch.distributed as dist

from subclass_core._internals import FakeTensorMode, accumulation_hooks

# What `item()` dispatches, and `device` of a fake tensor (2.0+).
READ_VALUE, READ_DEVICE = torch.ops.aten._local_scalar_dense.default, torch.ops.prim.device.default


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
