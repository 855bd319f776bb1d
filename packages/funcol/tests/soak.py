"""Run many mixed collectives with random delays, and check every value and the memory in use."""

import argparse
import collections
import ctypes
import functools
import gc
import os
import random
import sys
import time
from pathlib import Path

import torch

import funcol
from funcol._internals import start_all_gather, start_all_reduce, start_reduce_scatter

KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "flight")
DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int16)
REDUCTIONS = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}
# Over 100,000 calls, a leak of 11 bytes a call passes the first, and of one object in 200 calls
# the second.
MOST_GROWTH = {"resident bytes": 2**20, "Python objects": 500}
# Inputs are windows on a table of whole numbers, whose sums are exact in every dtype.
TABLE_LENGTH = 2**20


def draw_case(dice, ranks):
    """Return a kind, dtype, reduction, number of rows, and what each rank has for each other."""
    longest = dice.choices([4, 300, 5_000, 50_000], [30, 50, 17, 3])[0]
    lengths = [[dice.randint(0, longest) for _ in range(ranks)] for _ in range(ranks)]
    kind, dtype, reduction = (dice.choice(list(each)) for each in (KINDS, DTYPES, REDUCTIONS))
    return kind, dtype, reduction, dice.randint(1, 3), lengths


def run_case(case, tables, dice):
    """Return the result, the same by plain arithmetic, and a flight if the result has yet to come.

    The values differ from run to run.
    """
    kind, dtype, reduction, rows, lengths = case
    rank, group, sizes = funcol.get_rank(), list(range(len(lengths))), lengths[0]

    def window(rows, length):
        start = dice.randint(0, TABLE_LENGTH - rows * length)
        return tables[dtype][start : start + rows * length].view(rows, length)

    if kind == "flight":
        inputs = [window(len(group), sizes[0]) for _ in group]
        own, tag = inputs[rank].clone(), "beside" * (sizes[-1] % 2)
        if rows == 1:
            whole = torch.stack([x[peer] for peer, x in enumerate(inputs)])
            return own, whole, start_all_gather(own[rank], own.view(-1), group, tag)
        total = functools.reduce(REDUCTIONS[reduction], inputs)
        if rows == 2:
            return own, total, start_all_reduce(own.view(-1), reduction, group, tag)
        flight = start_reduce_scatter(own.view(-1), own[rank], reduction, group, tag)
        return own[rank], total[rank], flight
    if kind == "all_gather":
        inputs = [window(rows, size) for size in sizes]
        return funcol.all_gather_tensor(inputs[rank], 1, group, sizes=sizes), torch.cat(inputs, 1)
    if kind == "all_to_all":
        inputs = [window(sum(sent), 1) for sent in lengths]
        pieces = [whole.split(sent)[rank] for whole, sent in zip(inputs, lengths, strict=True)]
        received = [len(piece) for piece in pieces]
        result = funcol.all_to_all_single(inputs[rank], received, lengths[rank], group)
        return result, torch.cat(pieces)
    inputs = [window(rows, sum(sizes)) for _ in group]
    if kind == "broadcast":
        source = sum(sizes) % len(group)  # Fixed for the case, like all that a cache is keyed by.
        return funcol.broadcast(inputs[rank], source, group), inputs[source]
    total = functools.reduce(REDUCTIONS[reduction], inputs)
    if kind == "all_reduce":
        return funcol.all_reduce(inputs[rank], reduction, group), total
    result = funcol.reduce_scatter_tensor(inputs[rank], reduction, 1, group, sizes=sizes)
    return result, total.split(sizes, 1)[rank]


def memory_in_use():
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "resident bytes": pages * os.sysconf("SC_PAGE_SIZE"),
        "Python objects": sys.getallocatedblocks(),
    }


def soak(count, seed):
    """Run on every rank. Return how much its memory grew, or raise at a wrong value."""
    shared, own = random.Random(seed), random.Random(f"{seed} {funcol.get_rank()}")
    values = torch.randint(-9, 10, (TABLE_LENGTH,), generator=torch.Generator().manual_seed(seed))
    tables = {dtype: values.to(dtype) for dtype in DTYPES}
    cases = [draw_case(shared, funcol.get_world_size()) for _ in range(min(count, 400))]

    def run(sequence):
        # Results are checked some calls later, so that one overwritten since then is noticed.
        held = collections.deque()
        for number, case in enumerate(sequence):
            if own.random() < 0.02:
                time.sleep(10 ** own.uniform(-5, -2.3))  # Peers spin, yield or fall asleep.
            held.append((number, case, *run_case(case, tables, shared)))
            while len(held) > own.randint(0, 30):
                check(*held.popleft())
        while held:
            check(*held.popleft())

    cores = os.sched_getaffinity(0)
    # Each reading follows the same calls, so that the bounded caches hold the same.
    run(cases * 2)
    before = memory_in_use()
    run(shared.choice(cases) for _ in range(count))
    run(cases)
    assert os.sched_getaffinity(0) == cores, "a wait that changed core left its thread pinned"
    return {name: after - before[name] for name, after in memory_in_use().items()}


def check(number, case, result, expected, flight=None):
    if flight:
        flight.wait()
    assert result.dtype == expected.dtype, f"wrong dtype in collective {number}: {case}"
    assert torch.equal(result, expected), f"wrong value in collective {number}: {case}"


def check_growth(growths):
    for rank, growth in enumerate(growths):
        for name, limit in MOST_GROWTH.items():
            assert growth[name] <= limit, f"rank {rank} grew by {growth[name]:,} {name}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    growths = funcol.spawn(soak, options.ranks, args=(options.count, options.seed))
    print(f"{options.count:,} collectives on {options.ranks} ranks gave no wrong value.")
    for rank, growth in enumerate(growths):
        print(f"rank {rank}:", ", ".join(f"{by:+,} {name}" for name, by in growth.items()))
    check_growth(growths)


if __name__ == "__main__":
    main()
