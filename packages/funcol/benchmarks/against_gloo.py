"""Time funcol beside PyTorch's functional collectives over gloo.

The contenders take turns within each round, so that a busy machine slows them alike. A time is the
median over rounds of the slowest rank's, and includes the wait and the result's allocation.
With no arguments it measures the targets: three sizes on 2 ranks, and 8 ranks on 2 cores.
"""

import argparse
import functools
import os
import statistics
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as pytorch

import funcol

sys.path.insert(0, str(Path(__file__).parents[2] / "subclass_core" / "benchmarks"))
from measuring import report

# Each contender's module, and the back end of funcol during its turn.
CONTENDERS = {
    "native": (funcol, "native"),
    "legacy": (funcol, "legacy"),
    "pytorch": (pytorch, "native"),
}
# Each collective's arguments between the tensor and the group.
COLLECTIVES = {
    "all_reduce": ("sum",),
    "all_gather_tensor": (0,),
    "reduce_scatter_tensor": ("sum", 0),
    "all_to_all_single": (None, None),
}
SECONDS_A_TURN = 0.02
# How many times PyTorch's speed the native back end must reach, by ranks and KiB of input.
CROWDED = (8, 4)
TARGETS = {(2, 4): 50, (2, 1024): 10, (2, 16384): 5, CROWDED: 5}


def seconds_a_call(call, wait, repeats):
    dist.barrier()
    wait(call())  # The ranks leave a barrier further apart than they leave this.
    start = time.perf_counter()
    for _ in range(repeats):
        wait(call())
    seconds = torch.tensor((time.perf_counter() - start) / repeats, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def compare(name, tensor, contenders, rounds):
    """Return each contender's time in each round."""
    turns, results = {}, []
    for contender in contenders:
        module, backend = CONTENDERS[contender]
        call = functools.partial(
            getattr(module, name), tensor, *COLLECTIVES[name], dist.group.WORLD
        )
        wait = funcol.wait_tensor if module is funcol else pytorch.AsyncCollectiveTensor.wait
        with funcol.use_backend(backend):
            results.append(wait(call()))
            repeats = 1 + int(SECONDS_A_TURN / seconds_a_call(call, wait, 2))
        turns[contender] = functools.partial(seconds_a_call, call, wait, repeats)
    if not all(torch.equal(result, results[0]) for result in results):
        raise RuntimeError(f"The contenders' results of {name} differ.")

    times = {contender: [] for contender in contenders}
    for _ in range(rounds):
        for contender in contenders:
            with funcol.use_backend(CONTENDERS[contender][1]):
                times[contender].append(turns[contender]())
    return times


def measure(names, kibibytes, contenders, rounds):
    # Some versions of PyTorch prefer other names for the same functions.
    warnings.filterwarnings("ignore", ".*is deprecated", FutureWarning)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    table = {}
    for size in kibibytes:
        # Whole numbers sum exactly in any order. PyTorch needs a length that splits evenly.
        tensor = torch.randint(100, (size * 256 // ranks * ranks,), dtype=torch.float32)
        table[size] = {name: compare(name, tensor, contenders, rounds) for name in names}
    return table


def tabulate(ranks, names, kibibytes, contenders, rounds):
    """Print a table. Return both sides' geometric mean over the collectives, by size and round."""
    table = funcol.spawn(measure, ranks, args=(names, kibibytes, contenders, rounds))[0]
    cores = len(os.sched_getaffinity(0))
    print(f"{ranks} ranks of one thread on {cores} cores, float32, torch {torch.__version__}\n")
    columns = " | ".join(f"{contender}, µs" for contender in contenders)
    print(f"| Input | Collective | {columns} | pytorch / native (quartiles) |")
    print("|---|---|" + "--:|" * (len(contenders) + 1))
    means = {}
    for size, rows in table.items():
        for name, times in rows.items():
            ratios = [a / b for a, b in zip(times["pytorch"], times["native"], strict=True)]
            low, median, high = statistics.quantiles(ratios, method="inclusive")
            cells = " | ".join(f"{statistics.median(each) * 1e6:,.1f}" for each in times.values())
            print(f"| {size} KiB | {name} | {cells} | {median:.1f} ({low:.1f} to {high:.1f}) |")
        means[ranks, size] = [
            [
                statistics.geometric_mean(row[side][at] for row in rows.values())
                for at in range(rounds)
            ]
            for side in ("native", "pytorch")
        ]
    print()
    return means


def at_least(smallest):
    def integer(text):
        if int(text) < smallest:
            raise argparse.ArgumentTypeError(f"{text} is too small. Pass {smallest} or more.")
        return int(text)

    return integer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=at_least(1), help="measure only this number of ranks")
    parser.add_argument("--rounds", type=at_least(2), default=5)
    parser.add_argument("--kib", type=at_least(1), nargs="+", help="input sizes")
    parser.add_argument("--legacy", action="store_true", help="time the legacy back end too")
    options = parser.parse_args()
    contenders = [name for name in CONTENDERS if name != "legacy" or options.legacy]
    sizes = options.kib or [size for ranks, size in TARGETS if ranks == 2]
    means = tabulate(options.ranks or 2, list(COLLECTIVES), sizes, contenders, options.rounds)
    if not (options.ranks or options.kib):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # The ranks inherit it.
        means |= tabulate(CROWDED[0], ["all_reduce"], CROWDED[1:], contenders, options.rounds)

    for (ranks, size), (ours, theirs) in means.items():
        amount = f"{size} KiB" if size % 1024 else f"{size // 1024} MiB"
        work = f"mean of {len(COLLECTIVES)} collectives of {amount} on {ranks} ranks"
        if (ranks, size) == CROWDED and not options.ranks:
            work = f"all-reduce of {amount} on {ranks} ranks that share 2 cores"
        report("Collectives", work, "PyTorch over gloo", ours, theirs, TARGETS.get((ranks, size)))


if __name__ == "__main__":
    main()
