"""Functions that Dynamo records as single calls. Importing this module loads Dynamo.

Dynamo would trace the backward pass of an `autograd.Function` for a gradient that lies like the
result, and so miss the communication that any other needs. Behind these calls AOTAutograd traces
it, with the gradient as it really lies. Dynamo is also spared all work on layouts.
"""

from collections.abc import Callable
from typing import Any

from torch.compiler import allow_in_graph

from dtensor import _tensor
from dtensor._api import distribute as _distribute
from dtensor._api import factories as _factories
from dtensor._api import local_map as _local_map
from dtensor.parallel._tensor import inputs as _edges
from dtensor.parallel._tensor import lookup as _lookup
from dtensor.parallel._tensor import style as _style
from subclass_core import skip_dynamo


def _node(fn: Callable[..., Any]) -> Callable[..., Any]:
    allow_in_graph(fn)
    return skip_dynamo(fn)  # Where it breaks the graph, it must not be compiled on its own.


@_node
def from_local(*args: Any, **kwargs: Any) -> Any:
    return _tensor.DTensor.from_local(*args, **kwargs)


@_node
def distribute_tensor(*args: Any, **kwargs: Any) -> Any:
    return _distribute.distribute_tensor(*args, **kwargs)


@_node
def placed_along(*args: Any) -> Any:
    return _style.placed_along(*args)


@_node
def placed_output(*args: Any) -> Any:
    return _style.placed_output(*args)


@_node
def whole_along(*args: Any) -> Any:
    return _edges.whole_along(*args)


@_node
def before_autocast(*args: Any) -> Any:
    return _edges.before_autocast(*args)


@_node
def sharing_its_gather(*args: Any) -> Any:
    return _edges.sharing_its_gather(*args)


@_node
def look_up(*args: Any) -> Any:
    return _lookup.look_up(*args)


@_node
def empty(*args: Any, **kwargs: Any) -> Any:
    return _factories.empty(*args, **kwargs)


@_node
def placed_input(*args: Any) -> Any:
    return _local_map.placed_input(*args)


@_node
def wrapped_output(*args: Any) -> Any:
    return _local_map.wrapped_output(*args)


@_node
def full(*args: Any, **kwargs: Any) -> Any:
    return _factories.full(*args, **kwargs)
