"""Fixtures that run a function on every rank: `run(world_size, fn, *args)` returns the results."""

import contextlib
import functools
import os

import pytest
import torch
from gpus import Machine, build_emulation
from hypothesis import HealthCheck, settings
from resident_ranks import ResidentJobs

import funcol

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

# Streams that stand in for ranks wait for each other, so no two may share a hardware queue.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

# These tests choose the back end themselves.
for name in ("TORCH_DISABLE_NATIVE_FUNCOL", "_USE_NATIVE_C10D_FUNCTIONAL"):
    os.environ.pop(name, None)


@contextlib.contextmanager
def resident_jobs():
    def run(backend, size, fn, *args):
        if backend == "simulated":
            return funcol.simulate(fn, size, args=args)
        return jobs.of_size(size).run(backend, fn, *args)

    with contextlib.closing(ResidentJobs()) as jobs:
        yield run


@pytest.fixture(scope="session")
def run_on():
    with resident_jobs() as run:
        yield run


@pytest.fixture(scope="session", params=["native", "legacy", "simulated"])
def run(request, run_on):
    return functools.partial(run_on, request.param)


@pytest.fixture(scope="session", params=["native", "legacy"])
def run_processes(request, run_on):
    return functools.partial(run_on, request.param)


@pytest.fixture(scope="session")
def run_native(run_on):
    return functools.partial(run_on, "native")


@pytest.fixture(scope="session")
def run_legacy(run_on):
    return functools.partial(run_on, "legacy")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch finds no GPU.")
    return request.param


@pytest.fixture(scope="session")
def machine(device, tmp_path_factory):
    """A GPU, or its emulation."""
    if device == "cuda":
        return Machine(device)
    return Machine(device, build_emulation(tmp_path_factory.mktemp("emulation")))


@pytest.fixture(scope="session")
def run_on_gpus(machine):
    """Runs `fn(machine, *args)` on real ranks whose new groups use the CUDA kernel.

    No other test shares them: once a rank has such a group, its engine repeats no call by itself.
    """
    with resident_jobs() as run:
        yield lambda size, fn, *args: run("native", size, machine.run, fn, *args)
