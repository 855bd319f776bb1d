"""Runs all the programs on the ranks of `torchrun`."""

import os
import sys

import torch

import dtensor
import dtensor.checkpoint
from diverging import ON_PROCESSES, PROGRAMS


def main(folder, hosts):
    """Each program starts a job of its own, since a job remembers how its ranks have differed."""
    dist = torch.distributed
    store, rank, size = next(dist.rendezvous("env://"))
    os.environ["FUNCOL_HOST"] = str(rank % int(hosts))
    for function in (*PROGRAMS, *ON_PROCESSES):
        own = dist.PrefixStore(function.__name__, store)
        dist.init_process_group("gloo", store=own, rank=rank, world_size=size)
        function(dtensor.init_device_mesh("cpu", (2,)))
        dist.barrier()
        dist.destroy_process_group()
        with open(f"{folder}/{rank}", "a") as passed:
            print(function.__name__, file=passed)


if __name__ == "__main__":
    main(*sys.argv[1:])
