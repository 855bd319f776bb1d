"""What one rank's normal fill costs, as a ratio to a plain fill of the whole tensor."""

import contextlib
import statistics
import time

import torch

import dtensor
import funcol

SHAPE, REPEATS = (2048, 2048), 5


def seconds(tensor: torch.Tensor, context: contextlib.AbstractContextManager[None]) -> float:
    # Simulated ranks take turns, so a thread's own time leaves the others out.
    start = time.thread_time()
    with context:
        tensor.normal_()
    return time.thread_time() - start


def rank(whole: torch.Tensor) -> list[float]:
    mesh = dtensor.init_device_mesh("cpu", (funcol.get_world_size(),))
    sharded = dtensor.empty(SHAPE, device_mesh=mesh, placements=[dtensor.Shard(0)])
    ratios = []
    for _ in range(REPEATS):
        plain = seconds(whole, contextlib.nullcontext())
        contexts = (contextlib.nullcontext(), dtensor.counter_based_rng())
        ratios.append([seconds(sharded, context) / plain for context in contexts])
    return [statistics.median(column) for column in zip(*ratios, strict=True)]


if __name__ == "__main__":
    torch.set_num_threads(1)
    for ranks in (2, 8, 16):
        default, counter_based = funcol.simulate(rank, ranks, args=[torch.zeros(SHAPE)])[0]
        print(f"{ranks:2} ranks: default {default:.2f}, counter-based {counter_based:.2f}")
