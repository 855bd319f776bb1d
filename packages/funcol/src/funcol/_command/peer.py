"""The benchmark's collectives, as `torch.distributed` has them."""

from collections.abc import Callable

import torch.distributed as dist
from torch import Tensor

# Torch 2.13 has new names for two, and warns of the old ones.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def peer_call(name: str, x: Tensor, group: dist.ProcessGroup) -> Callable[[], Tensor]:
    """Return the peer at its fastest: in place, or into one tensor that it uses again."""
    lengths = {"all_gather": len(x) * group.size(), "reduce_scatter": len(x) // group.size()}
    result = x.new_empty(lengths[name]) if name in lengths else x.clone()
    collectives: dict[str, Callable[[], object]] = {
        "all_reduce": lambda: dist.all_reduce(result, group=group),
        "all_gather": lambda: _all_gather(result, x, group=group),
        "reduce_scatter": lambda: _reduce_scatter(result, x, group=group),
        "all_to_all": lambda: dist.all_to_all_single(result, x, group=group),
        "broadcast": lambda: dist.broadcast(result, 0, group=group),
    }
    collective = collectives[name]

    def call() -> Tensor:
        collective()
        return result

    return call
