"""Seeing what a sharded program communicates."""

from dtensor.debug._counts import CommDebugMode

__all__ = ["CommDebugMode"]
