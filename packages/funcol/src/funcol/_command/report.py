"""What this machine would use, and why. The transport is found by trying it."""

import os
import warnings
from collections.abc import Iterator
from typing import cast

import torch

import funcol
from funcol import _extension
from funcol._backend import DISABLE, INSIST, current_backend, environment_flag
from funcol._transports.gpu.device import KernelError, load_kernel
from funcol._transports.gpu.routes import DeviceTransport
from funcol._transports.shared_memory import SharedMemoryTransport
from funcol._world.context import find_group

_SECONDS = 60


def lines() -> Iterator[str]:
    yield f"funcol {funcol.__version__}, torch {torch.__version__}"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", funcol.CollectiveWarning)  # The next line says as much.
        backend = current_backend()
    yield f"back end:         {backend} ({_why_this_backend()})"
    if _extension.why_missing:
        yield f"engine:           missing ({_extension.why_missing})"
        yield "instruction set:  none (PyTorch does the arithmetic)"
    else:
        yield f"engine:           {_extension.engine.__file__}"
        why = "set by FUNCOL_ISA, from" if os.environ.get("FUNCOL_ISA") else "the best of"
        supported = ", ".join(_extension.engine.instruction_sets())
        yield f"instruction set:  {_extension.instruction_set()} ({why} this CPU's {supported})"
    yield f"CUDA kernel:      {_describe_kernel()}"
    if backend == "legacy":
        yield "transport:        process group (legacy has no other)"
        return
    yield f"transport:        {funcol.spawn(_try_transport, 2, timeout=_SECONDS)[0]}"
    if torch.cuda.is_available():
        yield f"CUDA tensors:     {funcol.spawn(_try_gpus, 2, timeout=_SECONDS)[0]}"
    else:
        yield "CUDA tensors:     none (PyTorch finds no GPU)"
    yield "other devices:    process group"


def _describe_kernel() -> str:
    try:
        return f"built with {load_kernel().BUILD}"
    except KernelError as error:
        return f"missing ({error})"


def _try_gpus() -> str:
    gpus = min(2, torch.cuda.device_count())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", funcol.CollectiveWarning)  # The route says as much.
        funcol.all_reduce(torch.ones(1, device=f"cuda:{funcol.get_rank() % gpus}"), "sum", (0, 1))
    transport = cast(DeviceTransport, find_group((0, 1)).transport("native", on_cpu=False))
    return f"{transport.route}, between two trial ranks on {gpus} of this host's GPUs"


def _why_this_backend() -> str:
    for name in (DISABLE, INSIST):
        if environment_flag(name):
            return f"{name} is set"
    if _extension.why_missing:
        return "the engine did not load; install again on Linux with a C++17 compiler"
    return "the default, since the engine loaded"


def _try_transport() -> str:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", funcol.CollectiveWarning)
        funcol.all_reduce(torch.ones(1), "sum", (0, 1))
    if isinstance(find_group((0, 1)).transport("native", on_cpu=True), SharedMemoryTransport):
        return "shared memory (two trial ranks mapped one segment and reduced through it)"
    why = " ".join(str(warning.message) for warning in caught)
    return f"process group ({why or 'two trial ranks could not reach the same memory'})"
