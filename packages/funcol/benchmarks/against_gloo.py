"""Time funcol's two back ends beside PyTorch's functional collectives over gloo.

The contenders take turns within each round, so that a busy machine slows them alike. A time is the
median over rounds of the slowest rank's, and includes the wait and the result's allocation.
"""

import argparse
import functools
import statistics
import time
import warnings

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as pytorch

import funcol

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
    "broadcast": (0,),
}
SECONDS_A_TURN = 0.02


def seconds_a_call(call, wait, repeats):
    dist.barrier()
    wait(call())  # The ranks leave a barrier further apart than they leave this.
    start = time.perf_counter()
    for _ in range(repeats):
        wait(call())
    seconds = torch.tensor((time.perf_counter() - start) / repeats, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def compare(name, tensor, rounds):
    """Return each contender's time in each round."""
    turns, results = {}, []
    for contender, (module, backend) in CONTENDERS.items():
        call = functools.partial(
            getattr(module, name), tensor, *COLLECTIVES[name], dist.group.WORLD
        )
        wait = funcol.wait_tensor if module is funcol else pytorch.AsyncCollectiveTensor.wait
        with funcol.use_backend(backend):
            results.append(wait(call()))
            repeats = 1 + int(SECONDS_A_TURN / seconds_a_call(call, wait, 3))
        turns[contender] = functools.partial(seconds_a_call, call, wait, repeats)
    if not all(torch.equal(result, results[0]) for result in results):
        raise RuntimeError(f"The contenders' results of {name} differ.")

    times = {contender: [] for contender in CONTENDERS}
    for _ in range(rounds):
        for contender, (_, backend) in CONTENDERS.items():
            with funcol.use_backend(backend):
                times[contender].append(turns[contender]())
    return times


def measure(kibibytes, rounds):
    # Some versions of PyTorch prefer other names for the same functions.
    warnings.filterwarnings("ignore", ".*is deprecated", FutureWarning)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    table = {}
    for size in kibibytes:
        # Whole numbers sum exactly in any order. PyTorch needs a length that splits evenly.
        tensor = torch.randint(100, (size * 256 // ranks * ranks,), dtype=torch.float32)
        table[size] = {name: compare(name, tensor, rounds) for name in COLLECTIVES}
    return table


def report(table):
    print("| Input | Collective | Native, µs | Legacy, µs | PyTorch, µs | PyTorch / native |")
    print("|---|---|--:|--:|--:|--:|")
    for size, rows in table.items():
        medians = []
        for name, times in rows.items():
            ratios = [a / b for a, b in zip(times["pytorch"], times["native"], strict=True)]
            medians.append(statistics.median(ratios))
            cells = " | ".join(f"{statistics.median(each) * 1e6:,.1f}" for each in times.values())
            spread = f"{medians[-1]:.1f} ({min(ratios):.1f} to {max(ratios):.1f})"
            print(f"| {size} KiB | {name} | {cells} | {spread} |")
        print(f"| {size} KiB | geometric mean | | | | {statistics.geometric_mean(medians):.1f} |")


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is too small. Pass 1 or more.")
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=positive, default=2)
    parser.add_argument("--rounds", type=positive, default=7)
    parser.add_argument(
        "--kib", type=positive, nargs="+", default=[4, 64, 1024, 16384], help="input sizes"
    )
    options = parser.parse_args()
    print(f"{options.ranks} ranks of one thread, float32, torch {torch.__version__}\n")
    report(funcol.spawn(measure, options.ranks, args=(options.kib, options.rounds))[0])


if __name__ == "__main__":
    main()
