"""Attention under `context_parallel`, whose operands are the ranks' parts of a sequence."""

from collections.abc import Callable
from typing import Any, final

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dtensor._conversion import boundary
from dtensor._conversion.data_mesh import restricted
from dtensor._conversion.own import is_own
from dtensor._errors import ShardingError
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.meshes import common_mesh, dims_in, seen_from
from dtensor._layout.placement import REPLICATE, Placement, Shard
from dtensor._layout.split import local_length
from dtensor._planning.schema import describe
from dtensor._tensor import DTensor
from dtensor._torch import FLEX_ATTENTION
from dtensor._torch.dynamo import graph_node
from dtensor.parallel._context.balance import causal_shard

USE_DTENSORS = "Or pass the tokens as a DTensor, placed by causal_shard, which needs no context."

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
# A mode is off while a function that it was asked about runs. These may call attention: a backward
# pass does so for a checkpoint.
_AROUND_ATTENTION = (
    *(Tensor.backward, torch.autograd.backward, torch.autograd.grad),
    functional.multi_head_attention_forward,
)


@final
class Joining(TorchFunctionMode):
    """Gives attention the DTensors of which its operands are parts, and returns a part."""

    def __init__(self, mesh: DeviceMesh, length: int | None) -> None:
        super().__init__()
        self.mesh, self.length = mesh, length

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            return _attend(self.mesh, self.length, *args, **kwargs)
        is_module = func is functional.multi_head_attention_forward
        is_local = func is FLEX_ATTENTION or (is_module and kwargs.get("need_weights", True))
        if is_local and not is_global(args[0], self.mesh):
            raise ShardingError(
                "Under context_parallel, flex_attention and attention with need_weights=True "
                "would see only this rank's tokens. Use scaled_dot_product_attention, or "
                f"need_weights=False. {USE_DTENSORS}"
            )
        if func not in _AROUND_ATTENTION:
            return func(*args, **kwargs)
        with self:
            return torch.overrides.redispatch_function(func, types, args, kwargs)


def is_global(tensor: Tensor, mesh: DeviceMesh) -> bool:
    return isinstance(tensor, DTensor) and (mesh.size() == 1 or not is_own(tensor, mesh))


@graph_node
def _attend(mesh: DeviceMesh, length: int | None, /, *args: Any, **kwargs: Any) -> Any:
    given = describe(_ATTENTION).named(args, kwargs)
    query, mask, names = given["query"], given["attn_mask"], ["query", "key", "value"]
    if any(is_global(given[name], mesh) for name in names):
        return _ATTENTION(**given)
    if mask is not None and mask.ndim > 1 and mask.size(-2) not in (1, length):
        names.append("attn_mask")
    given |= {name: _whole(name, given[name], mesh, length) for name in names}
    if mask is not None and mask.size(-1) not in (1, length):
        raise ShardingError(
            f"Under context_parallel, a mask of shape {list(mask.shape)} says nothing of other "
            f"ranks' keys. Give it a column for each of the {length}. {USE_DTENSORS}"
        )
    output, like = _ATTENTION(**given), given["query"]._layout
    target = output._layout.placed(like.placements, like.order, like.mesh)
    part = boundary.copy_to_local(output, target)
    if not isinstance(query, DTensor):
        return part
    shape = (*query.shape[:-1], output.size(-1))
    placements = _apart_from(query, query.ndim - 2)
    return DTensor.from_local(
        part, query.device_mesh, placements, shape=shape, order=query.split_order
    )


def _whole(name: str, part: Tensor, mesh: DeviceMesh, length: int | None) -> DTensor:
    shard = causal_shard(part.ndim - 2, length or 0, mesh.size())
    own = local_length(shard, length or 0, mesh.size(), mesh.get_local_rank())
    if length is None or part.size(-2) != own:
        held = "no buffer says how many it has" if length is None else f"it has {own}"
        raise ShardingError(
            f"Under context_parallel, attention's {name} has {part.size(-2)} of this rank's "
            f"tokens, and {held}. Make the tokens the first of the buffers. {USE_DTENSORS}"
        )
    return joined(part, mesh, shard, length)


def _apart_from(tensor: DTensor, dim: int) -> list[Placement]:
    """Its splits of other dimensions."""
    return [REPLICATE if p.is_partial() or p.is_shard(dim) else p for p in tensor.placements]


def joined(part: Tensor, mesh: DeviceMesh, shard: Shard, length: int) -> DTensor:
    """The DTensor of the ranks' parts, which tensor parallelism may have split too."""
    shape = (*part.shape[: shard.dim], length, *part.shape[shard.dim + 1 :])
    along = Layout.of(mesh, [shard], shape, part.dtype)
    if not isinstance(part, DTensor):
        return DTensor.from_local(part, mesh, [shard], shape=shape)
    part = part.redistribute(placements=_apart_from(part, shard.dim), order=part.split_order)
    root = common_mesh([part.device_mesh, mesh])
    across, ((at, _),) = seen_from(root, part._layout), seen_from(root, along).splits
    placements = [shard if m == at else p for m, p in enumerate(across.placements)]
    layout = Layout.of(root, placements, shape, part.dtype, order=across.order)
    layout = restricted(layout, sorted({at, *(dims_in(part.device_mesh, root) or ())}))
    return DTensor.from_local(
        part.to_local(), layout.mesh, layout.placements, shape=shape, order=layout.order
    )
