"""Tensor parallelism for modules, with no change to their code."""

from dtensor.parallel._linear import ColwiseParallel, RowwiseParallel
from dtensor.parallel._loss import loss_parallel
from dtensor.parallel._plans import parallelize_module
from dtensor.parallel._prepare import (
    PrepareModuleInput,
    PrepareModuleInputOutput,
    PrepareModuleOutput,
)
from dtensor.parallel._sequence import SequenceParallel
from dtensor.parallel._style import ParallelStyle

__all__ = [
    "ColwiseParallel",
    "ParallelStyle",
    "PrepareModuleInput",
    "PrepareModuleInputOutput",
    "PrepareModuleOutput",
    "RowwiseParallel",
    "SequenceParallel",
    "loss_parallel",
    "parallelize_module",
]
