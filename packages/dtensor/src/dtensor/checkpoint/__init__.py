"""Saving and loading sharded tensors, in PyTorch's checkpoint format and as safetensors."""

from dtensor.checkpoint._errors import CheckpointError
from dtensor.checkpoint._state import load, save

__all__ = ["CheckpointError", "load", "save"]
