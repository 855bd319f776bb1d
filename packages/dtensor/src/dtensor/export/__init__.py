"""Tensor parallelism for programs that `torch.export` has captured."""

from dtensor.export._transform import tensor_parallel_transformation

__all__ = ["tensor_parallel_transformation"]
