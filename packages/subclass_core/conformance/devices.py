"""What a sweep does differently on a GPU."""

import os

import torch


class BrokenDevice(Exception):
    """A kernel failed on the GPU, and so will every later one of this process."""


def prepare(device):
    """Call it before the workers start."""
    if device == "cuda":
        # cuDNN rounds to TF32 for some shapes and not for others. `op_db` freezes PyTorch's flag.
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"


def synchronize(device):
    """Raise what a kernel has left behind, so that no later case is blamed for it."""
    if device == "cuda":
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            raise BrokenDevice(str(error).partition("\n")[0]) from error


def seed_generators(device, seed):
    torch.default_generator.manual_seed(seed)
    if device == "cuda":
        torch.cuda.manual_seed(seed)


def generator_state(device):
    state = torch.get_rng_state()
    return torch.cat([state, torch.cuda.get_rng_state()]) if device == "cuda" else state
