"""Turning ranges of positions into an index, with no list for the host to send."""

import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from dtensor._layout.positions import indices

# A gap and a length for each run of a pattern, and how often that repeats.
STRETCHES = st.tuples(
    st.lists(st.tuples(st.integers(0, 3), st.integers(1, 3)), min_size=1, max_size=20),
    st.integers(1, 5),
)


def runs_of(stretches):
    steps = [step for pattern, repeats in stretches for pair in pattern * repeats for step in pair]
    bounds = list(itertools.accumulate(steps))
    return tuple(zip(bounds[::2], bounds[1::2], strict=True))


@given(st.lists(STRETCHES, min_size=1, max_size=3), st.sampled_from([1, -1]), st.integers(1, 3))
def test_an_index_holds_every_position_of_its_runs_in_their_order(stretches, direction, ranks):
    ordered = runs_of(stretches)[::direction]
    runs = tuple(run for rank in range(ranks) for run in ordered[rank::ranks])
    expected = [position for run in runs for position in range(*run)]
    assert indices(runs, torch.device("cpu")).tolist() == expected


class Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args, kwargs):
        self.count += 1
        return op(*args, **kwargs)


def test_the_number_of_kernels_does_not_grow_with_the_periods():
    def kernels(repeats):
        with Counting() as mode:
            indices(runs_of([([(0, 1)], 1), ([(2, 3), (1, 2)], repeats)]), torch.device("cpu"))
        return mode.count

    assert kernels(5) == kernels(5000)
