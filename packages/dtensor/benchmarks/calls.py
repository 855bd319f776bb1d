"""A cached call on 8 x 8 tensors, on 2 ranks: ours against PyTorch's DTensor.

No call communicates. "With grad" means that the operands require gradients, so that autograd
records the call; "without" is under `torch.no_grad()`.
"""

import argparse
import statistics
import sys
from pathlib import Path

import torch
import torch.distributed.tensor as theirs
import torch.nn.functional as F

import dtensor as ours
import funcol

sys.path.insert(0, str(Path(__file__).parents[2] / "subclass_core" / "benchmarks"))
from measuring import in_turns, report

RANKS, PEER = 2, "PyTorch's DTensor"


def calls_of(library, grad):
    mesh = library.init_device_mesh("cpu", (RANKS,))
    rows, whole = [library.Shard(0)], [library.Replicate()]
    values = torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(0))
    x, y, w = (
        library.distribute_tensor(value.clone(), mesh, placements).requires_grad_(grad)
        for value, placements in zip(values, (rows, rows, whole), strict=True)
    )
    local = x.to_local().detach().requires_grad_(grad)
    return {
        "add": lambda: x + y,
        "mm": lambda: torch.mm(x, w),
        "view": lambda: x.view(8, 2, 4),
        # What `linear` comes to for the peer, without the cost of passing our kernel for it.
        "linear": (lambda: F.linear(x, w)) if library is ours else (lambda: torch.mm(x, w.t())),
        "sum": lambda: x.sum(1),
        "cat": lambda: torch.cat((x, y), 1),
        "silu": lambda: F.silu(x),
        "from_local": lambda: library.DTensor.from_local(local, mesh, rows),
        "local redistribute": lambda: w.redistribute(mesh, rows),
    }


def measure(rounds, count):
    torch.set_num_threads(1)
    times = {}
    for grad in (False, True):
        own, other = calls_of(ours, grad), calls_of(theirs, grad)
        with torch.set_grad_enabled(grad):
            for name in own:
                pair = {"ours": own[name], PEER: other[name]}
                in_turns(pair, 1, 10)
                found = in_turns(pair, rounds, count, torch.distributed.barrier)
                times[f"{name}, {'with' if grad else 'without'} grad"] = found
                result, expected = own[name](), other[name]()
                assert result.requires_grad == expected.requires_grad == grad, name
                torch.testing.assert_close(result.full_tensor(), expected.full_tensor())
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--calls", type=int, default=100, help="calls in a round")
    options = parser.parse_args()
    if options.rounds < 2 or options.calls < 1:
        parser.error("--rounds must be at least 2, and --calls at least 1")
    times = funcol.spawn(measure, RANKS, args=(options.rounds, options.calls))[0]

    def means(side):
        rounds = zip(*(found[side] for found in times.values()), strict=True)
        return [statistics.geometric_mean(seconds) for seconds in rounds]

    work = f"A cached call, geometric mean of the next {len(times)}"
    report("Operators", work, PEER, means("ours"), means(PEER), 2.2)
    for work, found in times.items():
        report("Operators", work, PEER, found["ours"], found[PEER])


if __name__ == "__main__":
    main()
