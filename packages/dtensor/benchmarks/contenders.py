"""The forms of a model that the benchmarks compare, their timing, and the report on them."""

import sys
import time
from pathlib import Path

import blocks
import torch
import torch.distributed as dist
import torch.distributed.tensor.parallel as theirs
from torch.distributed.device_mesh import init_device_mesh as their_mesh

import dtensor
import dtensor.parallel as ours

sys.path.insert(0, str(Path(__file__).parents[2] / "subclass_core" / "benchmarks"))
import measuring

RANKS = 2
THEIRS, ALONE = "PyTorch's tensor parallelism", "one process, one thread"


def plan(colwise, rowwise, **options):
    """The usual tensor-parallel plan, from one library's two style classes."""
    columns = {f"blocks.*.{name}": colwise(**options) for name in ("q", "k", "v", "gate", "up")}
    return columns | {f"blocks.*.{name}": rowwise() for name in ("o", "down")}


def sharded(library, mesh, rotary, **options):
    styles = plan(library.ColwiseParallel, library.RowwiseParallel, **options)
    return library.parallelize_module(blocks.build(rotary), mesh, styles)


def models(rotary):
    """This rank's models, by name. The first rank is also the one process."""
    mesh = dtensor.init_device_mesh("cpu", (RANKS,))
    found = {
        "ours": sharded(ours, mesh, rotary),
        "ours, local": sharded(ours, mesh, rotary, use_local_output=True),
        THEIRS: sharded(theirs, their_mesh("cpu", (RANKS,)), rotary),
    }
    if dist.get_rank() == 0:
        found[ALONE] = blocks.build(rotary)
    return found


def step_times(step, names, batches, warm_up, shared):
    """By name, the seconds of `step(name, batch)` for each batch but the first `warm_up`.

    It returns a loss, which must be the same for all names. All ranks make the steps whose names
    are in `shared`, and those end with the slowest rank.
    """
    times = {name: [] for name in names}
    for batch in batches:
        losses = []
        for name in names:
            if name in shared:
                dist.barrier()
            start = time.perf_counter()
            losses.append(step(name, batch))
            if name in shared:
                dist.barrier()
            times[name].append(time.perf_counter() - start)
        torch.testing.assert_close(losses, losses[-1:] * len(losses), rtol=1e-4, atol=0)
    return {name: each[warm_up:] for name, each in times.items()}


def report(times, work, targets):
    """A row for each peer in `targets`, and one for our styles when they pass local tensors."""
    for peer, target in targets.items():
        measuring.report("Models", work, peer, times["ours"], times[peer], target)
    report_other(times, f"{work}, `use_local_output=True`", "ours, local")


def report_other(times, work, name):
    """A row for another form of the model, against one process."""
    measuring.report("Models", work, ALONE, times[name], times[ALONE])
