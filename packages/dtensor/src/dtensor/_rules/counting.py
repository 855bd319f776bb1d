"""Counting values in bins, as the routers of a mixture of experts and their losses do."""

from typing import Any

import torch
from torch import Tensor

from dtensor._planning.call import Call
from dtensor._planning.declaring import rule
from dtensor._planning.signature import Signature
from dtensor._rules.dims import numbered

aten = torch.ops.aten


def _bins(tensor: Tensor, bins: int = 100, *_: Any, **__: Any) -> Tensor:
    return tensor.new_empty(bins)


@rule(aten.histc.default, meta=_bins)
def _histogram(call: Call) -> Signature | None:
    # With no range the bins depend on all values, and half precision cannot count far.
    if not call["min"] < call["max"] or call["self"].dtype.itemsize < 4:
        return None
    return Signature([numbered(call["self"].ndim)], ["_"])
