"""Real ranks for tests of `torch.compile`. They stay up, so that PyTorch's compilers load once.

@compilers("aot_eager")
def test_something(on_ranks, compiler, backend):
    on_ranks(function_of_a_test_module, compiler, size=2, backend=backend)

The ranks take over the caller's device under test; see `oracle.py`.
"""

import contextlib
import importlib
import sys
import warnings
from pathlib import Path

import pytest
import torch

import funcol

sys.path.append(str(Path(__file__).parents[2] / "funcol" / "tests"))
from resident_ranks import ResidentJobs

COMPILERS = ("eager", "aot_eager", "inductor")
DEFAULT_BACKEND = "native" if funcol.native_funcol_enabled() else "legacy"
GPU_NOTICES = [
    "Attempting to run cuBLAS, but there was no current CUDA context",  # From autograd's thread.
    "TensorFloat32 tensor cores for float32 matrix multiplication",  # A hint of Inductor's.
    r"\s*Online softmax is disabled",  # So is this.
    "Specified kernel cache directory",  # With no home folder to keep compiled kernels in.
    "`torch.jit.script_method` is deprecated",  # Inductor's import.
]


def compilers(*usual, cuda=()):
    """Parametrize over compilers and back ends. All but `usual` on the default are exhaustive.

    The compilers in `cuda` also run there, on the default back end.
    """
    cases = [
        pytest.param(
            compiler,
            backend,
            "cpu",
            marks=()
            if compiler in usual and backend == DEFAULT_BACKEND
            else pytest.mark.exhaustive,
        )
        for compiler in COMPILERS
        for backend in ("native", "legacy")
    ]
    for name in cuda:
        needs = [pytest.mark.real_gpu("Triton, which Inductor needs")] * (name == "inductor")
        cases.append(pytest.param(name, DEFAULT_BACKEND, "cuda", marks=[pytest.mark.gpu, *needs]))
    each = pytest.mark.parametrize(("compiler", "backend", "device"), cases, indirect=["device"])
    return lambda test: pytest.mark.usefixtures("on_device")(each(test))


@contextlib.contextmanager
def resident_jobs():
    def run(fn, *args, size=2, backend=DEFAULT_BACKEND):
        """Every rank's `fn(*args)`, with nothing compiled yet and the seed 0."""
        return jobs.of_size(size).run(backend, _afresh, _oracle().device_type(), fn, *args)

    with contextlib.closing(ResidentJobs()) as jobs:
        yield run


def _oracle():
    """An import at the top would come before `conftest.py` has its assertions rewritten."""
    return importlib.import_module("oracle")


def _afresh(device, fn, *args):
    with warnings.catch_warnings(), _oracle().using(device):
        # PyTorch's compilers use deprecated parts of PyTorch, and read `.grad` of any input.
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="torch")
        warnings.filterwarnings("ignore", "The .grad attribute of a Tensor that is not a leaf")
        for notice in GPU_NOTICES:
            warnings.filterwarnings("ignore", notice)
        torch.set_num_threads(1)
        torch.compiler.reset()
        torch.manual_seed(0)
        return fn(*args)
