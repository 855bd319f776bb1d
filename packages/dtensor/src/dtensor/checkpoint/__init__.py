"""Saving and loading sharded tensors, in PyTorch's checkpoint format and as safetensors."""

from dtensor._errors import CheckpointError
from dtensor.checkpoint._model_loading import load_safetensors
from dtensor.checkpoint._model_saving import save_safetensors
from dtensor.checkpoint._state import async_save, load, save

__all__ = ["CheckpointError", "async_save", "load", "load_safetensors", "save", "save_safetensors"]
