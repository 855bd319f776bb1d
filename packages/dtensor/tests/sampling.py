"""Which cases of a test that is marked `sampled` run by default. The rest are `exhaustive`."""

from collections import defaultdict

import pytest


def mark_other_cases(items):
    cases = defaultdict(list)
    for item in items:
        is_usual = not any(map(item.get_closest_marker, ("exhaustive", "gpu")))
        if is_usual and item.get_closest_marker("sampled"):
            cases[item.parent, item.originalname].append(item)
    for each in cases.values():
        values = {case: {(n, repr(x)) for n, x in case.callspec.params.items()} for case in each}
        kept = covering(values, *each[0].get_closest_marker("sampled").args)
        for item in each:
            if item not in kept:
                item.add_marker(pytest.mark.exhaustive)


def covering(values, most=None):
    """Few cases whose sets of `values` have all values between them; or the best `most`."""
    kept, missing = [], set().union(*values.values())
    while missing and len(kept) != most:
        kept.append(max(values, key=lambda case: len(values[case] & missing)))
        missing -= values[kept[-1]]
    return kept
