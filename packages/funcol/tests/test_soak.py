"""The short form of `nox -s soak`."""

import pytest
from soak import check_growth, soak


@pytest.mark.parametrize("size", [2, 3])
def test_mixed_collectives_give_no_wrong_value_and_no_growth(run_native, size):
    check_growth(run_native(size, soak, 1500, size))
