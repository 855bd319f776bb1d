"""Embeddings and output layers that are worth splitting by their vocabulary."""

import torch
from torch import nn

from dtensor.parallel._infer.graph import ModuleCall, after, reached
from dtensor.parallel._infer.pairs import Pairs
from dtensor.parallel._infer.products import features, weight_of
from dtensor.parallel._tensor.linear import output_dim

# A classifier, or a table of positions, is about as long as it is wide.
_TOKENS_A_FEATURE = 2
# Counting the tokens of a mask gives positions.
_RUNNING_COUNT = torch.ops.aten.cumsum.default


def vocabularies(pairs: Pairs, large: float) -> list[ModuleCall]:
    """The calls of the layers to split. `pairs` gets the reasons for other embeddings."""
    trace, paired = pairs.model.trace, {id(product.parameter) for product in pairs.shardings}
    counts = [node.outputs[0] for node in trace.nodes if node.op is _RUNNING_COUNT]
    from_arguments = reached(trace.arguments, after) - reached(counts, after)
    chosen = []
    for key, uses in trace.uses.items():
        users = [node.call for node in uses]
        if key in paired or not all(id(weight_of(call.module)) == key for call in users):
            continue
        if any(node.doubt for node in uses) or not all(x.input and x.output for x in users):
            continue
        tables = [call for call in users if isinstance(call.module, nn.Embedding)]
        heads = [call for call in users if call not in tables]
        tokens, width = features(tables[0].module) if tables else features(heads[0].module)[::-1]
        if any(call.output in pairs.model.feeding or not _gives(call, tokens) for call in heads):
            continue
        weight, reason = weight_of(users[0].module), None
        if tables and not all(output_dim(call.module) == 0 for call in heads):
            reason = "it is tied to a layer that stores it transposed"
        elif any(call.module.sparse or call.module.max_norm is not None for call in tables):
            reason = "an embedding with sparse gradients or max_norm is not sharded"
        elif tables and not heads and from_arguments.isdisjoint(call.input for call in tables):
            reason = "its rows are not chosen by tokens"
        elif weight is None or weight.nbytes < large or tokens < _TOKENS_A_FEATURE * width:
            reason = "it has too few rows to repay an all-reduce" if tables else None
        else:
            chosen += users
        if reason is not None:
            pairs.reasons[key] = reason
    return chosen


def _gives(call: ModuleCall, tokens: int) -> bool:
    return call.output is not None and call.output.shape[-1:] == (tokens,)
