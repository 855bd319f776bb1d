"""A training step on 2 ranks: `fully_shard`, FSDP2 and DDP over gloo, and one process.

Each round makes one step with each, in turn. All must have the same losses.
"""

import argparse

import llama_training as job
import torch
import torch.distributed as dist
from llama_training import Training, measuring
from torch.nn.parallel import DistributedDataParallel

import funcol

ALONE = "one process, two threads"
TARGETS = {"FSDP2": 1.4, "DDP": 1.05, ALONE: 0.9}


def measure(rounds):
    steps = {
        "ours": Training(job.ours()),
        "FSDP2": Training(job.fsdp2()),
        "DDP": Training(DistributedDataParallel(job.llama())),
    }
    alone = Training(job.llama(), is_alone=True) if dist.get_rank() == 0 else None

    def step_alone():
        if alone is not None:
            torch.set_num_threads(job.RANKS)
            alone()
            torch.set_num_threads(1)

    times = job.slowest_times(steps | {ALONE: step_alone}, rounds)
    losses = [step.mean_losses() for step in steps.values()]
    job.assert_equal_losses(*losses, *([torch.tensor(alone.losses)] if alone else []))
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    if (rounds := parser.parse_args().rounds) < 2:
        parser.error("--rounds must be at least 2")
    times = funcol.spawn(measure, job.RANKS, args=(rounds,))[0]
    for peer, target in TARGETS.items():
        measuring.report("Data parallelism", job.WORK, peer, times["ours"], times[peer], target)


if __name__ == "__main__":
    main()
