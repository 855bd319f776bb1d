"""For pytest: skips the CUDA cases that need more than the pretend GPU has, and can thin them."""

from collections import defaultdict

import pytest

_FEW = 2


def pytest_addoption(parser):
    parser.addoption(
        "--few-cases",
        action="store_true",
        help=f"run at most {_FEW} cases of each test, spread evenly over all of its cases",
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--few-cases"):
        return
    cases = defaultdict(list)
    for item in items:
        cases[item.path, item.originalname].append(item)
    kept = {each[len(each) * at // _FEW] for each in cases.values() for at in range(_FEW)}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_report_header():
    return "CUDA: pretend GPUs, which are host memory and CPU kernels"


def pytest_runtest_setup(item):
    need = item.get_closest_marker("real_gpu")
    if need is not None and item.get_closest_marker("gpu") is not None:
        pytest.skip(f"The pretend GPU lacks {need.args[0]}.")
