"""A result in flight passes the checks that any wrapper subclass should."""

import funcol
from subclass_core.testing import check_subclass


def check_results():
    def reduced(tensor):
        result = funcol.all_reduce(tensor, "avg", (0, 1))
        assert type(result) is funcol.AsyncCollectiveTensor
        return result

    return check_subclass(reduced, skip=("compile", "export"))


def test_check_subclass(run_legacy):
    assert all("views" in passed for passed in run_legacy(2, check_results))
