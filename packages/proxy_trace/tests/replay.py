"""Compares a graph with the eager function, on values that the trace never saw."""

import torch
from torch.utils import _pytree as pytree

from proxy_trace import make_fx


def operators(module):
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    return [getattr(node.target, "overloadpacket", node.target).__name__ for node in calls]


def random_like(arguments, seed):
    torch.manual_seed(seed)
    return pytree.tree_map_only(
        torch.Tensor, lambda x: torch.randn_like(x).requires_grad_(x.requires_grad), arguments
    )


def assert_replays(function, *examples, **options):
    """Results and writes to the arguments agree, on a second call too. Returns the module."""
    module = make_fx(function, **options)(*examples)
    module.graph.lint()
    for seed in (1, 2):
        outcomes = []
        for run in (module, function):
            arguments = random_like(examples, seed)
            outcomes.append((run(*arguments), arguments))
        torch.testing.assert_close(*outcomes)
    return module
