"""Data, tensor and sequence parallelism for modules, with no change to their code."""

from dtensor.parallel._data.module import FSDPModule, UnshardHandle, register_fsdp_forward_method
from dtensor.parallel._data.policies import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy
from dtensor.parallel._data.wrapping import fully_shard
from dtensor.parallel._infer.choosing import infer_plan
from dtensor.parallel._infer.plan import InferredPlan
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
    "CPUOffloadPolicy",
    "ColwiseParallel",
    "FSDPModule",
    "InferredPlan",
    "MixedPrecisionPolicy",
    "OffloadPolicy",
    "ParallelStyle",
    "PrepareModuleInput",
    "PrepareModuleInputOutput",
    "PrepareModuleOutput",
    "RowwiseParallel",
    "SequenceParallel",
    "UnshardHandle",
    "fully_shard",
    "infer_plan",
    "loss_parallel",
    "parallelize_module",
    "register_fsdp_forward_method",
]
