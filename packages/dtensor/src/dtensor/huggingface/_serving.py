"""What `generate` needs of a tensor-parallel model: whole scores, and a cache in shards."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from dtensor._api.distribute import distribute_tensor
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import REPLICATE
from dtensor._tensor import DTensor
from dtensor.checkpoint._transformers import is_pretrained
from dtensor.parallel._tensor.inputs import placed_along

_TOKENS = 2  # The dimension of a cache that counts them.
_SEEN = "_lies_as_its_states"


def prepare_to_serve(model: nn.Module, mesh: DeviceMesh) -> None:
    model.register_forward_hook(functools.partial(_whole_scores, mesh))
    for module in filter(is_pretrained, model.modules()):
        module.register_forward_pre_hook(_find_static_caches, with_kwargs=True)


def _whole_scores(mesh: DeviceMesh, model: nn.Module, args: Any, output: Any) -> None:
    """A loss is cheaper on scores that stay split by their vocabulary. Sampling is not."""
    if torch.is_grad_enabled() or getattr(output, "loss", None) is not None:
        return
    if isinstance(scores := getattr(output, "logits", None), DTensor):
        output.logits = placed_along(scores, mesh, REPLICATE, True)


def _find_static_caches(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    if is_dynamo_compiling():
        return
    for cache in filter(lambda value: hasattr(value, "is_compileable"), kwargs.values()):
        if _SEEN not in vars(cache):
            vars(cache)[_SEEN] = True
            halves = "self_attention_cache", "cross_attention_cache"
            for part in (getattr(cache, name, cache) for name in halves):
                for layer in getattr(part, "layers", ()):
                    if hasattr(layer, "max_cache_len"):
                        layer.update = functools.partial(_first_update, layer)


def _first_update(layer: Any, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Transformers makes whole tensors, and each write to them would gather the heads."""
    del layer.update
    if not layer.is_initialized:
        layer.lazy_initialization(keys, values)
    for name, states in (("keys", keys), ("values", values)):
        if isinstance(states, DTensor) and not isinstance(whole := getattr(layer, name), DTensor):
            kept = [
                p if p.is_shard() and not p.is_shard(_TOKENS) else REPLICATE
                for p in states.placements
            ]
            part = distribute_tensor(whole, states.device_mesh, kept, src_data_rank=None)
            setattr(layer, name, part)
    return layer.update(keys, values, *args, **kwargs)
