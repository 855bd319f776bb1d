"""Whether time grows faster than the work, and whether memory grows with the number of shapes.

A figure of 1 means that ten times the parameters, or ranks, take ten times as long.
"""

import contextlib
import gc
import itertools
import resource
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import dtensor.checkpoint
import funcol
from dtensor import DTensor, Shard, distribute_tensor, init_device_mesh
from dtensor._caches import forget_all
from dtensor._moves.moves import mover
from dtensor.debug import pretended_mesh
from dtensor.parallel import ColwiseParallel, RowwiseParallel, fully_shard, parallelize_module

sys.path.insert(0, str(Path(__file__).parents[2] / "subclass_core" / "benchmarks"))
from measuring import report_figure

TABLE, LIMIT, ROUNDS = "Growth", 1.5, 2


class Clock(dict):
    @contextlib.contextmanager
    def timing(self, work):
        # Simulated ranks take turns, so a thread's own time leaves the others out.
        start = time.thread_time()
        yield
        self[work] = time.thread_time() - start


def model_of(blocks, width=4):
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(4, width), nn.Linear(width, 4)) for _ in range(blocks))
    )


def plan_for(blocks):
    """With a key for each layer, as `infer_plan` may give."""
    styles = (ColwiseParallel, RowwiseParallel)
    return {f"{block}.{place}": styles[place]() for block in range(blocks) for place in (0, 1)}


def with_parameters(count):
    def rank(folder):
        mesh, clock, blocks = init_device_mesh("cpu", (2,)), Clock(), count // 4
        model, single, nested = (model_of(blocks) for _ in range(3))
        plan = plan_for(blocks)
        with clock.timing("parallelize_module"):
            parallelize_module(model, mesh, plan)
        with clock.timing("fully_shard as one unit"):
            fully_shard(single, mesh=mesh)
        with clock.timing("fully_shard by blocks"):
            for module in (*nested, nested):
                fully_shard(module, mesh=mesh)
        with clock.timing("A forward and backward pass under fully_shard"):
            nested(torch.ones(2, 4)).sum().backward()
        with clock.timing("clip_grad_norm_"):
            nn.utils.clip_grad_norm_(nested.parameters(), 1.0)
        optimizer = torch.optim.AdamW(nested.parameters())
        with clock.timing("An optimizer step"):
            optimizer.step()
        with clock.timing("state_dict"):
            state = nested.state_dict()
        with clock.timing("Saving a checkpoint"):
            dtensor.checkpoint.save(state, folder)
        with clock.timing("Loading a checkpoint"):
            dtensor.checkpoint.load(state, folder)
        return clock

    with tempfile.TemporaryDirectory() as folder:
        return funcol.simulate(rank, 2, args=[folder])[0]


def with_ranks(count):
    """One rank's preparations. Its part stays as large, and it has ten times the peers."""
    clock = Clock()
    forget_all()
    with pretended_mesh("cpu", (count,)) as mesh, torch.device("meta"):
        model, plan, other = model_of(4, 2 * count), plan_for(4), model_of(4, 2 * count)
        with clock.timing("parallelize_module and fully_shard"):
            parallelize_module(model, mesh, plan, src_data_rank=None)
            fully_shard(other, mesh=mesh)
        whole = torch.empty(6 * count - 3, 4 * count)
        with clock.timing("Planning operators"):
            x = distribute_tensor(whole, mesh, [Shard(0, unit=3)], src_data_rank=None)
            (x + x).view(-1, count, 4).sum(1).t()
        with clock.timing("Planning an all-gather and an all-to-all"):
            for target in (x._layout.replicated(), x._layout.placed([Shard(1)])):
                mover(x._layout, target, 0)
    return clock


def growth(measure, usual, noun):
    measure(usual)
    rounds = []
    for _ in range(ROUNDS):
        gc.collect()
        gc.freeze()  # One pass of the collector over PyTorch's objects would outweigh the work.
        rounds.append((measure(usual), measure(10 * usual)))
    for work in rounds[0][0]:
        small, large = (min(clock[work] for clock in side) for side in zip(*rounds, strict=True))
        work = f"{work}, from {usual} to {10 * usual:,} {noun}"
        report_figure(TABLE, work, large / small / 10, "times the work's growth", LIMIT)


def peak_megabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def distinct_shapes():
    with pretended_mesh("cpu", (2,)) as mesh:
        for count, shape in enumerate(itertools.product(range(2, 12), repeat=5)):
            if count == 20_000:
                filled = peak_megabytes()
            x = DTensor.from_local(torch.empty(shape, dtype=torch.uint8), mesh, [Shard(0)])
            if count % 4 == 0:  # Still many times what a cache holds.
                y = x + x if count % 8 else x.transpose(1, 2)
                assert y.to_local().numel() == x.numel() // 2, f"a wrong part for {shape}"
    work = "Peak memory, from the 20,000th distinct shape to the 100,000th"
    report_figure(TABLE, work, peak_megabytes() - filled, "MB more", 10)


if __name__ == "__main__":
    torch.set_num_threads(1)
    gc.freeze()
    distinct_shapes()
    growth(with_parameters, 40, "parameters")
    growth(with_ranks, 64, "ranks")
