import itertools

from sampling import covering

GRID = {case: set(enumerate(case)) for case in itertools.product("abcd", "xy", "123")}


def test_the_sampled_cases_have_each_value_of_each_parameter():
    kept = covering(GRID)
    assert len(kept) == 4
    assert [set(values) for values in zip(*kept, strict=True)] == [{*"abcd"}, {*"xy"}, {*"123"}]


def test_a_bound_keeps_cases_that_differ():
    assert covering(GRID, 2) == [("a", "x", "1"), ("b", "y", "2")]
