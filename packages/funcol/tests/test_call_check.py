"""Ranks that disagree all raise, and see each other's calls."""

import os
import re
from unittest import mock

import pytest
import torch

import funcol

GROUP = (0, 1, 2)


def reduce(shape=(4, 6), dtype=torch.float32, reduction="sum"):
    return lambda *group: funcol.all_reduce(torch.ones(shape, dtype=dtype), reduction, *group)


def broadcast(source):
    return lambda *group: funcol.broadcast(torch.ones(4, 6), source, *group)


def gather(rows, sizes=None):
    return lambda *group: funcol.all_gather_tensor(torch.ones(rows), 0, *group, sizes=sizes)


def scatter(sizes):
    return lambda *group: funcol.reduce_scatter_tensor(torch.ones(3), "sum", 0, *group, sizes=sizes)


def exchange(received):
    return lambda *group: funcol.all_to_all_single(torch.ones(3), received, [1, 1, 1], *group)


# The call of ranks 0 and 2, that of rank 1, and how the error shows the latter.
CASES = {
    "shape": (reduce(), reduce((6, 4)), "all_reduce(sum) float32[6, 4]"),
    "dtype": (reduce(), reduce(dtype=torch.int32), "all_reduce(sum) int32[4, 6]"),
    "reduction": (reduce(), reduce(reduction="max"), "all_reduce(max) float32[4, 6]"),
    "algorithm": (reduce(), reduce((10**6,)), "all_reduce(sum) float32[1000000]"),
    "empty": (reduce(), reduce((0,)), "all_reduce(sum) float32[0]"),
    "kind": (reduce(), broadcast(0), "broadcast(src=0) float32[4, 6]"),
    "source": (broadcast(0), broadcast(1), "broadcast(src=1) float32[4, 6]"),
    "rows": (gather(3), gather(2), "all_gather_tensor(dim=0, sizes=[2, 2, 2]) float32[2]"),
    "promise": (gather(3), gather(2, [3, 3, 3]), "whose length is 2 where sizes says 3"),
    "pieces": (scatter([1, 1, 1]), scatter([2, 1, 0]), "sizes=[2, 1, 0]"),
    "blocks": (exchange([1, 1, 1]), exchange([2, 1, 0]), "receives=[2, 1, 0]"),
    "own block": (exchange([1, 1, 1]), exchange([1, 2, 1]), "sends itself another number"),
}


def disagree(case, ask_for_checks):
    usual, odd, _ = CASES[case]
    group = (GROUP, "checked" if ask_for_checks else "")
    with (
        mock.patch.dict(os.environ, FUNCOL_CHECK_CALLS=str(int(ask_for_checks))),
        pytest.raises(funcol.CollectiveMismatchError) as caught,
    ):
        (odd if funcol.get_rank() == 1 else usual)(*group)
    return str(caught.value), funcol.all_reduce(torch.tensor(1), "sum", *group).item()


@pytest.mark.parametrize("backend", ["native", "legacy", "simulated"])
@pytest.mark.parametrize("case", CASES)
def test_every_rank_raises_and_the_group_still_works(run_on, backend, case):
    messages, totals = zip(*run_on(backend, 3, disagree, case, backend == "legacy"), strict=True)
    assert totals == (3, 3, 3)
    assert len(set(messages)) == 1
    title, *calls, advice = messages[0].splitlines()
    assert re.fullmatch(r"collective \d+ of group \[0, 1, 2\] differs between ranks.", title)
    for rank, line in zip(GROUP, calls, strict=True):
        assert re.fullmatch(rf"  rank {rank}: .* test_call_check.py:\d+", line)
    assert CASES[case][2] in calls[1]
    assert "same order" in advice


def choose_different_back_ends():
    with (
        funcol.use_backend(["native", "legacy"][funcol.get_rank()]),
        pytest.raises(funcol.BackendError) as caught,
    ):
        funcol.all_reduce(torch.ones(1), "sum", (0, 1), "different back ends")
    return str(caught.value)


def test_ranks_that_chose_different_back_ends(run_native):
    for message in run_native(2, choose_different_back_ends):
        assert "rank 0: native" in message
        assert "rank 1: legacy" in message
