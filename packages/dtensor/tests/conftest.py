"""Settings that make every run of the suite try the same cases."""

import gc
import importlib
import os

import pytest
import torch
from compiling import GPU_NOTICES, resident_jobs
from hypothesis import HealthCheck, settings
from sampling import mark_other_cases

import funcol

pytest.register_assert_rewrite(
    "oracle",
    "capturing",
    "captured_types",
    "own_batches",
    "checkpointing",
    "drawing",
    "explaining",
    "exporting",
)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

# Each simulated rank is a thread, which would start a pool of its own for tiny tensors.
torch.set_num_threads(1)
# cuDNN would round float32 to 10 bits, in a way that depends on the shapes.
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")


def pytest_configure(config):
    """Ignore what PyTorch says on a GPU whatever the program is."""
    for notice in GPU_NOTICES:
        config.addinivalue_line("filterwarnings", f"ignore:{notice}")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    mark_other_cases(items)
    # Under `--dist loadgroup`, only one worker starts real ranks and loads their compilers.
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            if "on_ranks" in item.fixturenames:
                item.add_marker(pytest.mark.xdist_group("ranks"))


def pytest_collection_finish():
    """Each garbage collection would go through all of PyTorch's and Transformers' objects."""
    gc.freeze()


def pytest_report_header():
    return f"funcol back end: {'native' if funcol.native_funcol_enabled() else 'legacy'}"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def on_ranks():
    """Runs a function on real ranks that stay up; see `compiling.py`."""
    # Inductor would start a pool of workers in each rank.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    with resident_jobs() as run:
        yield run


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch finds no GPU.")
    return request.param


@pytest.fixture
def on_device(device):
    """Makes `device` the oracle's, for modules that are marked `on_every_device`."""
    # An import at the top would come before the call that has its assertions rewritten.
    with importlib.import_module("oracle").using(device):
        yield device
