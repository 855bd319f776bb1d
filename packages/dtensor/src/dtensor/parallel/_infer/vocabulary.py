"""Embeddings and output layers that are worth splitting by their vocabulary."""

import collections
import operator
from collections.abc import Iterable

import torch
from torch import nn

from dtensor.parallel._infer.graph import LayerCall, Trace, reached
from dtensor.parallel._infer.pairs import features, weight_of
from dtensor.parallel._tensor.linear import output_dim

# A classifier, or a table of positions, is about as long as it is wide.
_TOKENS_A_FEATURE = 2
# Counting the tokens of a mask gives positions.
_RUNNING_COUNT = torch.ops.aten.cumsum.default
_USERS = operator.attrgetter("users")


def vocabularies(
    trace: Trace, calls: Iterable[LayerCall], large: float
) -> tuple[list[LayerCall], dict[int, str]]:
    """Those of `calls` to split, and why other embeddings are not, by the `id` of their weights."""
    uses = collections.defaultdict(list)
    for call in calls:
        uses[id(weight_of(call.layer))].append(call)
    counts = [node for node in trace.nodes if node.target is _RUNNING_COUNT]
    from_arguments = reached(trace.arguments, _USERS) - reached(counts, _USERS)
    before_a_layer = reached([call.input for call in trace.calls], lambda x: x.all_input_nodes)
    chosen, reasons = [], {}
    for key, users in uses.items():
        if (weight := weight_of(users[0].layer)) is None:
            continue
        tables = [call for call in users if isinstance(call.layer, nn.Embedding)]
        heads = [call for call in users if call not in tables]
        tokens, width = weight.shape if tables else features(heads[0].layer)[::-1]
        if any(call.output in before_a_layer or not _is_head(call, tokens) for call in heads):
            continue
        if tables and not all(output_dim(call.layer) == 0 for call in heads):
            reasons[key] = "it is tied to a layer that stores it transposed"
        elif any(call.layer.sparse or call.layer.max_norm is not None for call in tables):
            reasons[key] = "an embedding with sparse gradients or max_norm is not sharded"
        elif tables and not heads and from_arguments.isdisjoint(call.input for call in tables):
            reasons[key] = "its rows are not chosen by tokens"
        elif weight.nbytes < large or tokens < _TOKENS_A_FEATURE * width:
            if tables:
                reasons[key] = "it has too few rows to repay an all-reduce"
        else:
            chosen += users
    return chosen, reasons


def _is_head(call: LayerCall, tokens: int) -> bool:
    return tuple(call.output.meta["val"].shape[-1:]) == (tokens,)
