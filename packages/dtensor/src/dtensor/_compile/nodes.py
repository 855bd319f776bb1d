"""Functions that Dynamo records as single calls. Importing this module loads Dynamo.

Dynamo would trace the backward pass of an `autograd.Function` for a gradient that lies like the
result, and so miss the communication that any other needs. Behind these calls AOTAutograd traces
it, with the gradient as it really lies. Dynamo is also spared all work on layouts.
"""

from typing import Any

from torch.compiler import allow_in_graph

from dtensor import _distribute, _factories, _local, _tensor
from dtensor.parallel import _style
from subclass_core import skip_dynamo


@allow_in_graph
@skip_dynamo
def from_local(*args: Any, **kwargs: Any) -> Any:
    return _tensor.DTensor.from_local(*args, **kwargs)


@allow_in_graph
@skip_dynamo
def distribute_tensor(*args: Any, **kwargs: Any) -> Any:
    return _distribute.distribute_tensor(*args, **kwargs)


@allow_in_graph
@skip_dynamo
def placed_along(*args: Any) -> Any:
    return _style.placed_along(*args)


@allow_in_graph
@skip_dynamo
def placed_output(*args: Any) -> Any:
    return _style.placed_output(*args)


@allow_in_graph
@skip_dynamo
def empty(*args: Any, **kwargs: Any) -> Any:
    return _factories.empty(*args, **kwargs)


@allow_in_graph
@skip_dynamo
def placed_input(*args: Any) -> Any:
    return _local.placed_input(*args)


@allow_in_graph
@skip_dynamo
def wrapped_output(*args: Any) -> Any:
    return _local.wrapped_output(*args)


@allow_in_graph
@skip_dynamo
def full(*args: Any, **kwargs: Any) -> Any:
    return _factories.full(*args, **kwargs)
