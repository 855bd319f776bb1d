"""How funcol's time grows with the message and the simulated ranks, and its memory with shapes.

A growth figure is the time at ten times the size, divided by the growth of the work: 1 is in
proportion. A larger message also falls out of the caches, so its work is measured, as the time
that PyTorch takes to add two tensors of that size into a third.
"""

import functools
import os
import statistics
import sys
from pathlib import Path

import torch

import funcol

sys.path.insert(0, str(Path(__file__).parents[2] / "subclass_core" / "benchmarks"))
from measuring import in_turns, report_figure

MIB = 2**20
PAIR = (0, 1)
LIMIT = 2
SHAPES = 100_000
# Each simulated collective, and by how much ten times the ranks multiply the data that it moves.
SIMULATED = {
    "all-reduce": (lambda x, group: funcol.all_reduce(x, "sum", group), 10),
    "all-gather": (lambda x, group: funcol.all_gather_tensor(x, 0, group), 100),
}


def median_ratio(times, larger, smaller):
    return statistics.median(a / b for a, b in zip(times[larger], times[smaller], strict=True))


def barrier():
    funcol.all_reduce(torch.zeros(()), "sum", PAIR)


def growth_with_bytes(size):
    contenders, calls = {}, {}
    for factor in (1, 10):
        x, y, total = torch.ones(3, factor * size // 4)
        contenders["funcol", factor] = functools.partial(funcol.all_reduce, x, "sum", PAIR)
        contenders["add", factor] = functools.partial(torch.add, x, y, out=total)
        if not torch.equal(contenders["funcol", factor](), contenders["add", factor]()):
            raise RuntimeError(f"The all-reduce of {x.nbytes} bytes is wrong.")
        calls["funcol", factor] = calls["add", factor] = 1 + 20 * MIB // x.nbytes
    times = in_turns(contenders, 5, calls, barrier)
    work = max(10, median_ratio(times, ("add", 10), ("add", 1)))
    return median_ratio(times, ("funcol", 10), ("funcol", 1)) / work


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def growth_with_shapes():
    """Bytes gained after the first tenth of the shapes, by which every cache is full."""
    for index in range(SHAPES):
        if index == SHAPES // 10:
            before = resident_bytes()
        shape = [1 + int(digit) for digit in f"{index:05}"]
        if funcol.all_reduce(torch.ones(shape), "sum", PAIR).shape != tuple(shape):
            raise RuntimeError(f"The all-reduce of shape {shape} is wrong.")
    return resident_bytes() - before


def on_real_ranks():
    return {size: growth_with_bytes(size * MIB) for size in (1, 16)}, growth_with_shapes()


def growth_with_ranks(collective, work, ranks):
    def program():
        x, group = torch.ones(1024), tuple(range(funcol.get_world_size()))
        for _ in range(10):
            result = collective(x, group)
        if result.sum() != x.sum() * len(group):
            raise RuntimeError(f"The result on {len(group)} simulated ranks is wrong.")

    jobs = {size: functools.partial(funcol.simulate, program, size) for size in (ranks, 10 * ranks)}
    return median_ratio(in_turns(jobs, 5, 1), 10 * ranks, ranks) / work


def main():
    torch.set_num_threads(1)
    unit = "times the growth of the work"
    by_size, gained = funcol.spawn(on_real_ranks, len(PAIR))[0]
    for size, growth in by_size.items():
        report_figure("Growth", f"all-reduce, {size} to {10 * size} MiB", growth, unit, LIMIT)
    for name, (collective, work) in SIMULATED.items():
        growth = growth_with_ranks(collective, work, 8)
        report_figure("Growth", f"{name}, 8 to 80 simulated ranks", growth, unit, LIMIT)
    work = f"memory gained from {SHAPES // 10:,} to {SHAPES:,} shapes in all-reduce"
    report_figure("Growth", work, gained / MIB, "MiB", 8)


if __name__ == "__main__":
    main()
