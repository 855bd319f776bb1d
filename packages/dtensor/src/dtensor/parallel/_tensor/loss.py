"""PyTorch's switch for losses over sharded classes. Here it only says how the loss lies."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from dtensor._capture.switches import SWITCHES
from dtensor._conversion import boundary
from dtensor._conversion.transforms import layout_of
from dtensor._handlers.composites import Onward, ahead_of_autograd
from dtensor._torch.dynamo import graph_node

aten = torch.ops.aten


class _Entered(threading.local):
    count, in_graph = 0, False


_entered = _Entered()
SWITCHES.append(lambda: _entered.count > 0)


@contextlib.contextmanager
def loss_parallel() -> Iterator[None]:
    """A context in which `cross_entropy` and `nll_loss` give a finished loss, and no `Partial` one.

    So `to_local()` of it is the loss, as in PyTorch. Inside it or not, a loss over sharded classes
    gathers neither the logits nor their gradient.
    """
    # Dynamo would set an attribute only after its graph, so the graph sets one of its own.
    is_compiled = is_dynamo_compiling()
    _enter(is_compiled)
    try:
        yield
    finally:
        _leave(is_compiled)


@graph_node
def _enter(is_compiled: bool) -> None:
    _entered.count += not is_compiled
    _entered.in_graph = is_compiled


@graph_node
def _leave(is_compiled: bool) -> None:
    _entered.count -= not is_compiled
    _entered.in_graph = False


@ahead_of_autograd(aten.cross_entropy_loss.default, aten.nll_loss_nd.default)
def _loss(onward: Onward, *args: Any, **kwargs: Any) -> Any:
    layout = layout_of(loss := onward(*args, **kwargs))
    is_wanted = layout is not None and (_entered.count or _entered.in_graph)
    return boundary.redistribute(loss, layout.reduced()) if is_wanted else loss
