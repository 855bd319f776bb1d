"""Lets the tests of the CUDA path run on either device.

For "cpu", the binding is built over `engine/cuda/tests/host_runtime.cpp`, which runs the kernel's
body in threads, and CPU tensors are sent the way of CUDA ones. All Python above it is the same.
"""

import contextlib
import functools
import importlib.util
import os
import subprocess
import sysconfig
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

import funcol
from funcol._transports.gpu import device as devices
from funcol._transports.gpu import routes
from funcol._world.context import find_group
from funcol._world.process import ProcessWorld

ENGINE = Path(__file__).parent.parent / "engine"


def build_emulation(folder):
    sources = [
        ENGINE / "cuda" / name for name in ("binding.cpp", "job.cpp", "tests/host_runtime.cpp")
    ]
    includes = [f"-I{path}" for path in (ENGINE, ENGINE / "cuda", sysconfig.get_path("include"))]
    flags = ["-std=c++17", "-O1", "-fno-strict-aliasing", "-ffp-contract=off", "-shared", "-fPIC"]
    path = str(folder / "_cuda.so")
    command = [os.environ.get("CXX", "c++"), *flags, "-pthread", *includes, *sources, "-o", path]
    subprocess.run(command, check=True, timeout=240)
    return path


@functools.cache
def _emulated_module(path):
    spec = importlib.util.spec_from_file_location("funcol._cuda", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Machine(NamedTuple):
    device: str
    emulation: str = ""

    @property
    def kernel(self):
        return _emulated_module(self.emulation) if self.emulation else devices.load_kernel()

    def synchronize(self):
        if self.device == "cuda":
            torch.cuda.synchronize()

    @contextlib.contextmanager
    def entered(self):
        """On a rank: groups that are first used within this take the way of CUDA tensors."""
        if self.device == "cuda":
            choose_gpu()
            yield
            return
        connect = ProcessWorld.connect
        with (
            mock.patch.object(ProcessWorld, "connect", lambda *args: connect(*args[:3], False)),
            mock.patch.object(devices, "find_gpu", EmulatedGpu),
            mock.patch.object(devices, "load_kernel", return_value=self.kernel),
            mock.patch.object(routes, "is_staged", _is_gloo),
        ):
            yield

    def run(self, fn, *args):
        with self.entered():
            return fn(self, *args)


class EmulatedGpu:
    def __init__(self, device):
        self.device, self.identity = device, "the only GPU"

    def can_reach(self, identities):
        return True

    def current(self):
        return contextlib.nullcontext()

    def stream(self):
        return 0

    def is_capturing(self):
        return False

    def new_link(self, rank, group_size):
        return devices.load_kernel().Link(0, rank, group_size)


def _is_gloo(group, device):
    """A gloo group stands in for NCCL once it has been called so."""
    return group.group_desc != "NCCL"


def choose_gpu():
    torch.cuda.set_device(funcol.get_rank() % torch.cuda.device_count())


def route_of(machine, *group):
    return find_group(*group).transport("native", machine.device == "cpu").route


@contextlib.contextmanager
def without_waiting():
    """Within this, whatever would make the host wait for a GPU raises."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def on_device(device, fn, *args):
    """Call `fn` with its tensors on the device, and bring those of its result back."""
    if device == "cuda":
        choose_gpu()
    return _moved(fn(*_moved(args, device)), "cpu")


def _moved(value, device):
    if isinstance(value, list | tuple):
        return type(value)(_moved(item, device) for item in value)
    if not isinstance(value, torch.Tensor) or value.device.type == device:
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device).copy_(
        value
    )
