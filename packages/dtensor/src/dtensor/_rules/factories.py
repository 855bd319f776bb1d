"""New tensors modelled on a DTensor. They are split as it is, and never read it."""

import re
from typing import Any

import torch

from dtensor._layout.placement import REDUCTIONS
from dtensor._layout.strides import dense_strides
from dtensor._planning.call import Call
from dtensor._planning.declaring import declare, rule
from dtensor._planning.signature import Signature
from dtensor._rules.dims import numbered

aten = torch.ops.aten

declare(lambda op: re.match(r"aten\.(new_|\w+_like\.)", str(op)), is_blank=True)
rule(
    [aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like], "... -> ...", unread="self"
)


@rule([aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty_strided])
def _new(call: Call) -> Signature:
    old, new = call["self"].shape, call.results[0].shape
    if old == new:
        same_dtype = call["self"].dtype == call.results[0].dtype
        if call.op.overloadpacket is aten.new_empty_strided and same_dtype:
            # Autograd copies a gradient into such a tensor to change its strides. That needs no
            # reduction if both are `Partial`, and unset values may count as terms.
            options = {"linear": "self", "commutes": REDUCTIONS, "anchor": "self"}
            return Signature("... -> ...", arguments=_local_geometry(call), **options)  # type: ignore[arg-type]
        return Signature("... -> ...", unread="self", arguments=_local_geometry(call))
    if call.get("stride") is None and len(old) == len(new):
        # Such a tensor is written to next, as by latent attention or `index_select`'s gradient.
        changed = [dim for dim in range(len(old)) if old[dim] != new[dim]]
        if len(changed) == 1 and not any(p.is_shard(changed[0]) for p in call["self"].placements):
            dims = numbered(len(old), whole=changed)
            return Signature([dims], [dims], unread="self", arguments=_local_geometry(call))
    return Signature([[None] * len(old)], [[None] * len(new)], unread="self")


def _local_geometry(call: Call) -> Any:
    if call.get("stride") is None:
        return lambda share: {"size": share.shape}
    return lambda share: {"size": share.shape, "stride": dense_strides(share.shape, call["stride"])}
