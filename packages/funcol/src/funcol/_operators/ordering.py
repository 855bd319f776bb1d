"""Makes the compiler keep collectives as the program has them: each once, in order, in its pass.

The ranks compile different graphs, so any freedom that a pass has, it may use on one rank only.

| A pass could | It cannot, because |
|---|---|
| drop one whose result is unused | the operator has a side effect |
| merge or swap two | each takes the result of the one before it, as its `after` argument |
| run one on constants while tracing | the operator is tagged as not a function of its arguments |
| recompute one, or move it to the other pass | its node is marked for the partitioner |

PyTorch's effect tokens would do much of this, but they turn the disk cache off and fail under
activation checkpointing.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, final

import torch
from torch import Tensor
from torch.fx import Node

from funcol import _torch
from subclass_core import _internals

AFTER = "Tensor? after=None"
TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe)


def keep_in_order(op: Any, *, lib: torch.library.Library | None = None) -> None:
    """Make `torch.compile` treat a custom operator that communicates as it treats a collective.

    Args:
        op: An overload such as `torch.ops.mine.exchange.default`. It returns one new tensor, has
            the tag `nondeterministic_seeded`, and ignores its last argument, `Tensor? after=None`.
        lib: The library whose lifetime the registration shares.

    Raises:
        ValueError: The operator is not of that form.
    """
    schema = _internals.schema_of(op) if isinstance(op, _internals.Operator) else None
    if schema is None or not str(schema).endswith(f"{AFTER}) -> Tensor") or schema.is_mutable:
        raise ValueError(
            f"{schema or op!s} cannot be kept in order. Pass an overload that writes to no "
            f'argument, and whose schema ends in "{AFTER}) -> Tensor".'
        )
    if torch.Tag.nondeterministic_seeded not in op.tags:
        raise ValueError(
            f"A tracer would run {op} on constants while it compiles. "
            "Define it with tags=[torch.Tag.nondeterministic_seeded]."
        )
    torch.fx.node.has_side_effect(op)
    torch.library.register_torch_dispatch(op, _torch.FunctionalTensorMode, _record, lib=lib)


@contextlib.contextmanager
def drawing_once() -> Iterator[None]:
    """Keep the compiler from recomputing a random operator of the block, or what follows it."""
    graph = _torch.graph_being_compiled()
    before = 0 if graph is None else len(graph.nodes)
    yield
    if graph is not None:
        added = itertools.islice(graph.nodes, before, None)
        for node in itertools.dropwhile(lambda node: not _draws(node), added):
            if not isinstance(node.meta, _Marked):
                node.meta = _Marked(node.meta | _torch.marks_against_recomputing(None))


def _draws(node: Node) -> bool:
    is_seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_seeded and type(node.meta) is not _Pinned


class _Marked(dict[str, Any]):
    """A node's metadata, with the marks that PyTorch sets on whole regions after tracing them."""

    def __setitem__(self, key: str, value: Any) -> None:
        if key not in (_torch.PASS_MARK, _torch.RECOMPUTE_MARK) or key not in self:
            super().__setitem__(key, value)


@final
class _Pinned(_Marked):
    """That of a node which is kept in order."""


def _record(
    mode: Any, op: Any, types: Sequence[type], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    result = mode.__torch_dispatch__(op, types, args, kwargs)
    graph = _torch.graph_being_compiled()
    if graph is not None and result is not NotImplemented:
        node = next((node for node in reversed(graph.nodes) if node.target is op), None)
        if node is not None and type(node.meta) is not _Pinned:
            _pin(node)
        _torch.introduce_to_inductor(op)
    return result


def _pin(node: Node) -> None:
    tangents = _torch.tangents_of(node.graph)
    in_backward = bool(tangents) and _torch.is_of_backward_pass(node)
    marks = _torch.marks_against_recomputing(in_backward if tangents else None)
    node.meta = _Pinned(node.meta | marks)
    after = _previous(node)
    if after is None and in_backward:
        # A pass that sorts the backward graph drops all that no gradient leads to.
        after = next((t for t in tangents if isinstance(t.meta.get("val"), Tensor)), None)
    if after is not None:
        _torch.set_last_argument(node, "after", after)


def _previous(node: Node) -> Node | None:
    """The latest ordered node of the same pass."""
    other = node.prev
    while other.op != "root":
        if type(other.meta) is _Pinned and (
            other.meta.get(_torch.PASS_MARK) == node.meta.get(_torch.PASS_MARK)
        ):
            return other
        other = other.prev
    return None
