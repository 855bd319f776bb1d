"""Seeing what a sharded program communicates."""

from dtensor.debug._counts import CommDebugMode
from dtensor.debug._replicas import check_replicas

__all__ = ["CommDebugMode", "check_replicas"]
