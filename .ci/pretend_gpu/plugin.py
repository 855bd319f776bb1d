"""For pytest: skips the CUDA cases that need more than the pretend GPU has."""

import pytest


def pytest_report_header():
    return "CUDA: pretend GPUs, which are host memory and CPU kernels"


def pytest_runtest_setup(item):
    need = item.get_closest_marker("real_gpu")
    if need is not None and item.get_closest_marker("gpu") is not None:
        pytest.skip(f"The pretend GPU lacks {need.args[0]}.")
