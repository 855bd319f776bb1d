"""A training step between two hosts of one rank each: `fully_shard` against FSDP2 over gloo.

The hosts are network namespaces, joined only to each other by a veth pair. `tc` limits it to the
rate at which a step's bytes take as long as its computation. It needs root and iproute2.
"""

import argparse
import contextlib
import json
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import llama_training as job
import torch
import torch.distributed as dist
from llama_training import Training, measuring

import funcol

TABLE, WIRE = "Two hosts", "wire"
COMPUTATION, COMMUNICATION = "computation", "communication"


class Computation(Training):
    """A rank's work with nothing to gather: both passes, and a step on its half of the weights."""

    def __init__(self):
        super().__init__(job.llama())
        self.halves = {p: p.data.chunk(job.RANKS)[dist.get_rank()] for p in self.model.parameters()}
        self.optimizer = torch.optim.AdamW(self.halves.values(), 1e-4)
        self.optimizer.register_step_pre_hook(self._deal_gradients)

    def _deal_gradients(self, *_):
        for parameter, half in self.halves.items():
            half.grad, parameter.grad = parameter.grad.chunk(job.RANKS)[dist.get_rank()], None


class Communication:
    """A step's collectives with nothing between them. The root is gathered once, a block twice."""

    def __init__(self, model):
        blocks = [sum(p.numel() for p in block.parameters()) for block in model.model.layers]
        root = sum(p.numel() for p in model.parameters()) - sum(blocks)
        self.gathered, self.reduced = [root, *blocks, *blocks], [root, *blocks]
        self.zeros = torch.zeros(max(self.reduced))
        self.bytes_sent = self.zeros.itemsize * sum(self.gathered + self.reduced) // job.RANKS

    def __call__(self):
        for length in self.gathered:
            funcol.all_gather_tensor(self.zeros[: length // job.RANKS], 0, range(job.RANKS))
        for length in self.reduced:
            funcol.reduce_scatter_tensor(self.zeros[:length], "sum", 0, range(job.RANKS))


def run_host(rank, folder, rounds):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), job.RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=job.RANKS)
    steps = {"ours": Training(job.ours()), "FSDP2": Training(job.fsdp2())}
    alone = {COMPUTATION: Computation(), COMMUNICATION: Communication(steps["ours"].model)}
    seconds = statistics.median(job.slowest_times({"": alone[COMPUTATION]}, 3)[""])
    rate = round(8 * alone[COMMUNICATION].bytes_sent / seconds)
    limit = ["tbf", "rate", f"{rate}bit", "burst", "256kb", "latency", "50ms"]
    subprocess.run(["tc", "qdisc", "add", "dev", WIRE, "root", *limit], check=True)
    times = job.slowest_times(steps | alone, rounds)
    job.assert_equal_losses(*(step.mean_losses() for step in steps.values()))
    (folder / f"{rank}.json").write_text(json.dumps([times, rate]))
    dist.destroy_process_group()


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


def make_hosts(stack):
    names = [f"shardwise-{secrets.token_hex(4)}" for _ in range(job.RANKS)]
    for name in names:
        ip("netns", "add", name)
        stack.callback(ip, "netns", "delete", name)
    ip("-n", names[0], "link", "add", WIRE, "type", "veth", "peer", WIRE, "netns", names[1])
    for number, name in enumerate(names, 1):
        ip("-n", name, "address", "add", f"192.0.2.{number}/24", "dev", WIRE)
        for interface in ("lo", WIRE):
            ip("-n", name, "link", "set", interface, "up")
    return names


def measure(rounds):
    with contextlib.ExitStack() as stack:
        try:
            names = make_hosts(stack)
        except (OSError, subprocess.CalledProcessError) as error:
            sys.exit(f"Cannot make network namespaces, which needs root and iproute2: {error}")
        folder, hosts = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for rank, name in enumerate(names):
            command = ["ip", "netns", "exec", name, sys.executable, __file__]
            command += [f"--rounds={rounds}", "--host", str(rank), folder]
            host = subprocess.Popen(command, env=os.environ | {"GLOO_SOCKET_IFNAME": WIRE})
            hosts.append(stack.enter_context(host))
            stack.callback(host.kill)
        for _ in hosts:  # In the order in which they end, since one that fails stalls the other.
            if os.wait()[1]:
                sys.exit("A host has failed.")
        return json.loads((folder / "0.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--host", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    if options.host:
        run_host(int(options.host[0]), Path(options.host[1]), options.rounds)
        return
    times, rate = measure(options.rounds)
    measuring.report(TABLE, job.WORK, "FSDP2", times["ours"], times["FSDP2"], 1.3)
    measuring.report_figure(TABLE, "The link, each way", rate / 1e9, "Gbit/s")
    for part in (COMPUTATION, COMMUNICATION):
        measuring.report_figure(TABLE, f"Its {part} alone", statistics.median(times[part]), "s")
    rounds = zip(times["ours"], times[COMPUTATION], times[COMMUNICATION], strict=True)
    ratio = statistics.median(step / max(parts) for step, *parts in rounds)
    measuring.report_figure(TABLE, "Our step", ratio, "times the longer of those", 1.3)


if __name__ == "__main__":
    main()
