"""Transformers' models in shards: one call to load them, and their usual tools to train them."""

from typing import TYPE_CHECKING, Any

from dtensor.huggingface._loading import from_pretrained
from dtensor.huggingface._meshes import distribute_batch
from dtensor.huggingface._sharding import parallelize

if TYPE_CHECKING:
    from dtensor.huggingface._accelerator import Accelerator
    from dtensor.huggingface._trainer import Trainer

__all__ = ["Accelerator", "Trainer", "distribute_batch", "from_pretrained", "parallelize"]


def __getattr__(name: str) -> Any:
    """The two classes need Accelerate, and take seconds to import."""
    if name == "Accelerator":
        from dtensor.huggingface._accelerator import Accelerator

        return Accelerator
    if name == "Trainer":
        from dtensor.huggingface._trainer import Trainer

        return Trainer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
