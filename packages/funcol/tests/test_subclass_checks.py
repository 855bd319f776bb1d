"""A result in flight passes the checks that any wrapper subclass should."""

import warnings

import pytest

import funcol
from subclass_core.testing import CHECKS, check_subclass


def reduced(tensor):
    return funcol.all_reduce(tensor, "avg", (0, 1))


def check_results(wrap):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="torch")
        return check_subclass(wrap)


@pytest.mark.parametrize("wrap", [reduced, funcol.AsyncCollectiveTensor])
def test_check_subclass(run_legacy, wrap):
    assert run_legacy(2, check_results, wrap) == [CHECKS] * 2
