"""Data, tensor and sequence parallelism for modules, with no change to their code."""

from dtensor.parallel import _stored_names  # noqa: F401
from dtensor.parallel._context.balance import causal_shard
from dtensor.parallel._context.parts import context_parallel, context_parallel_unshard
from dtensor.parallel._experts.style import ExpertParallel
from dtensor.parallel._fsdp.module import FSDPModule, UnshardHandle, register_fsdp_forward_method
from dtensor.parallel._fsdp.policies import (
    CPUOffloadPolicy,
    DataParallelMeshDims,
    MixedPrecisionPolicy,
    OffloadPolicy,
)
from dtensor.parallel._fsdp.wrapping import fully_shard
from dtensor.parallel._infer.choosing import infer_plan
from dtensor.parallel._infer.plan import InferredPlan
from dtensor.parallel._tensor.linear import ColwiseParallel, RowwiseParallel
from dtensor.parallel._tensor.loss import loss_parallel
from dtensor.parallel._tensor.parameters import ShardParameters
from dtensor.parallel._tensor.plans import parallelize_module
from dtensor.parallel._tensor.prepare import (
    PrepareModuleInput,
    PrepareModuleInputOutput,
    PrepareModuleOutput,
)
from dtensor.parallel._tensor.sequence import SequenceParallel
from dtensor.parallel._tensor.style import ParallelStyle

__all__ = [
    "CPUOffloadPolicy",
    "ColwiseParallel",
    "DataParallelMeshDims",
    "ExpertParallel",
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
    "ShardParameters",
    "UnshardHandle",
    "causal_shard",
    "context_parallel",
    "context_parallel_unshard",
    "fully_shard",
    "infer_plan",
    "loss_parallel",
    "parallelize_module",
    "register_fsdp_forward_method",
]
