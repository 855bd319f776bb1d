import pytest
import torch

# What PyTorch says on a GPU whatever the program is.
GPU_NOTICES = [
    "Attempting to run cuBLAS, but there was no current CUDA context",  # From autograd's thread.
    "TensorFloat32 tensor cores for float32 matrix multiplication",  # A hint of Inductor's.
    "Specified kernel cache directory",  # With no home folder to keep compiled kernels in.
    "`torch.jit.script_method` is deprecated",  # Inductor's import.
]


def pytest_configure(config):
    for notice in GPU_NOTICES:
        config.addinivalue_line("filterwarnings", f"ignore:{notice}")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["real", "fake", "symbolic"])
def mode(request):
    return request.param


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch finds no GPU.")
    return request.param
