"""Tensor parallelism for modules, with no change to their code."""

from dtensor.parallel._linear import ColwiseParallel, RowwiseParallel
from dtensor.parallel._plans import parallelize_module
from dtensor.parallel._style import ParallelStyle

__all__ = ["ColwiseParallel", "ParallelStyle", "RowwiseParallel", "parallelize_module"]
