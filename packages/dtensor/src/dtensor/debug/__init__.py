"""Seeing what a sharded program communicates and holds."""

from dtensor._api.pretend import pretended_mesh
from dtensor.debug._counts import CommDebugMode
from dtensor.debug._explain import explain
from dtensor.debug._replicas import check_replicas
from dtensor.debug._report import Collective, Explanation, Peak
from dtensor.debug._visualize import visualize_sharding

__all__ = [
    "Collective",
    "CommDebugMode",
    "Explanation",
    "Peak",
    "check_replicas",
    "explain",
    "pretended_mesh",
    "visualize_sharding",
]
