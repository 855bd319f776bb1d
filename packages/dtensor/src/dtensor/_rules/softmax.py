"""Softmax and its logarithm."""

import torch

from dtensor._planning.call import Call
from dtensor._planning.signature import Signature
from dtensor._planning.table import rule
from dtensor._rules.dims import numbered

aten = torch.ops.aten


@rule([aten._softmax, aten._safe_softmax, aten._log_softmax])
@rule([aten._softmax_backward_data, aten._log_softmax_backward_data])
def _softmax(call: Call) -> Signature:
    dims = numbered(call.operands[0].ndim, whole=[call.dim()])
    return Signature([dims] * len(call.operands), [dims])
