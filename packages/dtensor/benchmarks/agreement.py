"""What it costs to check that the ranks agree: the main job and the training benchmark, on 2 ranks.

The same model runs with the check on and off in turn, in short turns, and the order alternates.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import blocks
import contenders
import torch
import torch.distributed as dist
import train
import transformers

import dtensor
import dtensor.parallel
import funcol

sys.path.insert(0, str(Path(__file__).parents[3] / "docs" / "examples"))
sys.path.insert(0, str(Path(__file__).parents[2] / "subclass_core" / "benchmarks"))
import generate as job
from measuring import report_figure

WARM_UP = 5


def ratios(work, rounds):
    found = []
    for number in range(-WARM_UP, rounds):
        seconds = {}
        for is_on in (True, False) if number % 2 else (False, True):
            with funcol.check_ranks(is_on):
                dist.barrier()
                start = time.perf_counter()
                work()
                seconds[is_on] = time.perf_counter() - start
        found.append(seconds[True] / seconds[False])
    return found[WARM_UP:]


def decoding(name):
    job.be_quiet()
    model = job.load_sharded(name)
    ids = torch.tensor([job.encode(transformers.AutoTokenizer.from_pretrained(name), job.PROMPT)])
    with torch.no_grad():
        cache = model(ids).past_key_values

    @torch.no_grad()
    def token():
        cache.crop(-1)
        model(ids[:, -1:], past_key_values=cache).logits.argmax().item()

    return token


def training():
    mesh = dtensor.init_device_mesh("cpu", (contenders.RANKS,))
    model = contenders.sharded(dtensor.parallel, mesh, False)
    x, grad = torch.randn(2, 2, 64, blocks.WIDTH)

    def step():
        model.zero_grad()
        train.one_pass(model, x, grad)

    return step


def measure(name, rounds):
    torch.set_num_threads(1)
    return {
        f"{Path(name).name}, decoding a token": ratios(decoding(name), rounds),
        "8 blocks, forward and backward": ratios(training(), rounds // 4),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=job.MODEL, help="Hub name, or a folder")
    parser.add_argument("--rounds", type=int, default=400)
    options = parser.parse_args()
    if options.rounds < 4:
        parser.error("--rounds must be at least 4")
    found = funcol.spawn(measure, contenders.RANKS, args=(options.model, options.rounds))[0]
    for work, each in found.items():
        unit = "times the time with the check off"
        report_figure("Agreement", work, statistics.median(each), unit, 1.03)


if __name__ == "__main__":
    main()
