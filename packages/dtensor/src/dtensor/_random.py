"""`torch.distributed.tensor._random`, as far as training libraries call it."""

from typing import Any

import torch


def manual_seed(seed: int, device_mesh: Any = None) -> None:
    """DTensors draw from PyTorch's own generators, so this is `torch.manual_seed`."""
    torch.manual_seed(seed)
