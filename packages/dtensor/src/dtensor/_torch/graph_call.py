"""What Dynamo records for a function marked `graph_node`. Importing this module loads Dynamo."""

from typing import Any

from torch.compiler import allow_in_graph

from dtensor._torch.dynamo import graph_nodes
from subclass_core import skip_dynamo


@skip_dynamo  # Where it breaks the graph, it must not be compiled on its own.
def graph_call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return graph_nodes[name](*args, **kwargs)


allow_in_graph(graph_call)
