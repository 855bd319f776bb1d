"""`pre_dispatch`: keeps composite operators, such as `linear`, whole.

Autograd takes them apart before a dispatch mode sees them. So each call first goes past autograd,
which shows the operator and its arguments, and then runs as usual with its parts recorded. In the
end the whole replaces the parts, unless something else, such as a backward pass, uses one of them.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from proxy_trace._formulas import SYMBOLIC
from proxy_trace._graph.builder import GraphBuilder
from proxy_trace._graph.operators import made_blocking, tensors_in, traits_of
from proxy_trace._recording.gradients import GradientLog
from proxy_trace._torch import dispatch_keys, past_autograd, redispatches, with_dispatch_keys
from subclass_core._internals import Operator, without_torch_function


@dataclass
class _Span:
    op: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    parts: list[Node]
    results: list[Node]
    container: type | None
    """`list` or `tuple` for an operator with several results."""


class Composites:
    """The composite calls of one trace, and the nodes that each became."""

    def __init__(self, builder: GraphBuilder, log: GradientLog) -> None:
        self._builder, self._log = builder, log
        self._spans: list[_Span] = []
        self.skipped_keys: Any = None
        """While a call goes past autograd, the dispatch keys that it would have had."""

    def intercept(self, func: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        """Call a function of PyTorch so that its operators reach the recorder whole."""
        before, self.skipped_keys = self.skipped_keys, dispatch_keys()
        try:
            with past_autograd():
                return func(*args, **kwargs)
        finally:
            self.skipped_keys = before

    def resume(
        self,
        recorder: Any,
        op: Operator,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        decomposition: Callable[..., Any] | None,
    ) -> Any:
        """Run an intercepted operator from the top."""
        keys, self.skipped_keys = self.skipped_keys, None
        try:
            with with_dispatch_keys(*keys):
                composite = traits_of(op).is_composite_for(args)
                if composite and decomposition is not None:
                    result = decomposition(op, args, kwargs)
                    if result is not NotImplemented:
                        return result
                with recorder:
                    return self._run_span(op, args, kwargs) if composite else op(*args, **kwargs)
        finally:
            self.skipped_keys = keys

    def collapse(self) -> None:
        """Put each whole in place of its parts. Call it once the graph has its output."""
        graph = self._builder.graph
        # Last first, so that a whole is in the graph before its arguments are replaced.
        for span in reversed(self._spans):
            parts = set(span.parts)
            if not all(parts.issuperset(node.users) for node in parts.difference(span.results)):
                continue
            values = [node.meta["val"] for node in span.results]
            with graph.inserting_before(span.parts[0]):
                whole = self._builder.call(span.op, span.args, span.kwargs)
                outputs = [whole]
                if span.container is not None:
                    indices = range(len(values))
                    outputs = [self._builder.call(operator.getitem, (whole, i)) for i in indices]
                    whole.meta = {**span.results[0].meta, "val": span.container(values)}
            if span.parts[0] in self._log.untracked:
                self._log.untracked.add(whole)
            for old, new in zip(span.results, outputs, strict=True):
                new.meta = old.meta
                old.replace_all_uses_with(new)
            for node in reversed(span.parts):
                graph.erase_node(node)

    def _run_span(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        builder = self._builder
        if any(redispatches(type(t)) for t in tensors_in([args, list(kwargs.values())])):
            return op(*args, **kwargs)
        with without_torch_function():
            if (position := traits_of(op).non_blocking) is not None:
                args, kwargs = made_blocking(position, args, kwargs)
            node_args = tuple(map(builder.argument, args))
            node_kwargs = {name: builder.argument(value) for name, value in kwargs.items()}
        last = next(iter(reversed(builder.graph.nodes)), None)  # On 2.11, only an iterable.
        result = op(*args, **kwargs)
        parts = []
        for node in reversed(builder.graph.nodes):
            if node is last:
                break
            if _is_part(node):
                parts.append(node)
        several = isinstance(result, list | tuple)
        tensors = list(result) if several else [result]
        if parts and tensors and all(isinstance(tensor, torch.Tensor) for tensor in tensors):
            with without_torch_function():
                results = list(map(builder.node_of, tensors))
            if set(results) <= set(parts) and len(set(results)) == len(results):
                container = (list if isinstance(result, list) else tuple) if several else None
                span = _Span(op, node_args, node_kwargs, parts[::-1], results, container)
                self._spans.append(span)
        return result


def _is_part(node: Node) -> bool:
    """Sizes, constants and checks are not parts: other calls may share or need them."""
    is_call = isinstance(node.target, Operator) or node.target is operator.getitem
    return is_call and not isinstance(node.meta.get("val"), SYMBOLIC)
